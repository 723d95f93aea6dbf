"""What people ask of a matrix: when was this bug there, which build can I run, and what has changed?"""

from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_vllm_repro.matrix.baseline import Change, compare
from pytest_vllm_repro.matrix.columns import Column
from pytest_vllm_repro.matrix.matrix import HardwareTable, Matrix, PooledOutcome, Row, State
from pytest_vllm_repro.matrix.moves import best_build, weigh_builds
from pytest_vllm_repro.matrix.pooling import FAILING, FAIR, Test


@dataclass
class Span:
    first_bad: Column
    last_bad: Column
    first_fixed: Column | None = None
    doubtful: bool = False
    stale: bool = False
    may_be_older: bool = False
    """The build before the first bad one is not known to be clean."""


@dataclass
class Workaround:
    """How a workaround did on the builds on which the bug reproduced."""

    test: Test
    advice: str | None
    simulated: bool
    held: list[Column] = field(default_factory=list)
    broke: list[Column] = field(default_factory=list)
    stale: bool = False


@dataclass
class History:
    row: Row
    tried: bool
    spans: list[Span]
    """More than one if the bug came back."""
    workarounds: list[Workaround]
    simulated: bool


def history(matrix: Matrix, table: HardwareTable, row: Row) -> History:
    spans: list[Span] = []
    bad = []
    before = dict(zip(list(table.builds)[1:], table.builds, strict=False))
    for column, cell in table.cells[row].items():
        span = spans[-1] if spans and spans[-1].first_fixed is None else None
        if cell.state is State.REPRODUCED:
            bad.append(column)
            if span:
                span.last_bad = column
            else:
                earlier = table.cells[row].get(before.get(column, column))
                is_new = earlier is not None and earlier.verdict == "clean"
                spans.append(Span(column, column, stale=cell.stale, may_be_older=not is_new))
        elif cell.state is State.FIXED and span:
            span.first_fixed, span.doubtful = column, cell.doubtful
            span.stale |= cell.stale
    workarounds = [
        _workaround(
            Workaround(test, matrix.pool.advice.get(test.name), table.simulated),
            table.outcomes.get(test, {}),
            bad,
        )
        for test in matrix.rows[row]
        if test.role == "workaround" and bad
    ]
    tried = any(cell.verdict in FAIR for cell in table.cells[row].values())
    return History(row, tried, spans, workarounds, table.simulated)


def _workaround(found: Workaround, outcomes: dict[Column, PooledOutcome], bad: list[Column]) -> Workaround:
    for column in bad:
        outcome = outcomes.get(column)
        if outcome and outcome.result.verdict in FAIR:
            (found.held if outcome.state is State.CLEAN else found.broke).append(column)
            found.stale |= outcome.stale
    return found


class Gap(NamedTuple):
    test: Test
    outcome: PooledOutcome | None
    """None if the test never ran on this build."""


@dataclass
class BuildSummary:
    """How one build did on one hardware."""

    column: Column
    clean: int
    unproven: int
    """How many of the clean tests are triggers that never reproduced on an earlier build here."""
    doubtful: int
    obstacles: list[Gap]
    """Tests that apply and are not known to be clean."""
    untested: list[Gap]
    """Tests that were skipped, or that this hardware has never run."""

    @property
    def has_failed(self) -> bool:
        return any(gap.outcome and gap.outcome.result.verdict in FAILING for gap in self.obstacles)


@dataclass
class BuildChoice:
    safe: BuildSummary | None
    nearest: BuildSummary | None
    """The best of the other builds. Beside a safe build, only a newer one that merely lacks runs counts."""
    simulated: bool


def choose_build(matrix: Matrix, table: HardwareTable) -> BuildChoice:
    """Name the newest build that is clean in every test which was not skipped there, and the next best."""
    applying = {
        test
        for test, outcomes in table.outcomes.items()
        if any(outcome.state is not State.SKIPPED for outcome in outcomes.values())
    }
    measured = {
        column: _standing(matrix, table, column, applying)
        for column in table.builds
        if any(_is_fair(table.outcomes[test].get(column)) for test in applying)
    }
    safe = max((column for column, standing in measured.items() if not standing.obstacles), default=None)
    others = [
        column for column in measured if not safe or (column > safe and not measured[column].has_failed)
    ]
    weights = {column: weight for column, weight in weigh_builds(matrix, table).items() if column in others}
    nearest = best_build(weights) or max(others, default=None)
    return BuildChoice(safe and measured[safe], nearest and measured[nearest], table.simulated)


def _is_fair(outcome: PooledOutcome | None) -> bool:
    return outcome is not None and outcome.result.verdict in FAIR


def _standing(matrix: Matrix, table: HardwareTable, column: Column, applying: set[Test]) -> BuildSummary:
    standing = BuildSummary(column, clean=0, unproven=0, doubtful=0, obstacles=[], untested=[])
    for tests in matrix.rows.values():
        for test in tests:
            outcome = table.outcomes.get(test, {}).get(column)
            if test not in applying or (outcome and outcome.state is State.SKIPPED):
                standing.untested.append(Gap(test, outcome))
            elif outcome and outcome.result.verdict == "clean" and not outcome.stale:
                standing.clean += 1
                standing.unproven += outcome.state is State.UNPROVEN
                standing.doubtful += outcome.doubtful
            else:
                standing.obstacles.append(Gap(test, outcome))
    standing.obstacles.sort(key=lambda gap: not _is_fair(gap.outcome))
    return standing


@dataclass
class Section:
    table: HardwareTable
    choice: BuildChoice
    histories: dict[Row, History]
    """Of the bugs whose triggers have a result on this hardware."""


@dataclass
class MatrixReport:
    matrix: Matrix
    sections: list[Section]
    changes: list[Change] | None
    """None without a baseline."""

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes or () if change.regression]


def make_report(matrix: Matrix, baseline: Matrix | None = None) -> MatrixReport:
    sections = []
    for table in matrix.tables:
        bugs = (row for row, cells in table.cells.items() if cells and row.kind == "bug")
        histories = {row: history(matrix, table, row) for row in bugs}
        sections.append(Section(table, choose_build(matrix, table), histories))
    return MatrixReport(matrix, sections, compare(baseline, matrix) if baseline else None)
