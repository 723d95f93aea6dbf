"""Case by build by hardware."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Literal, NamedTuple

from pytest_vllm_repro.catalogue.features import Needs, needs_by_case
from pytest_vllm_repro.catalogue.pytest_runs import Catalogue
from pytest_vllm_repro.matrix.cases import (
    describe_cases,
    is_for_other_hardware,
    name_masks,
    only_of,
    symptoms_of,
)
from pytest_vllm_repro.matrix.columns import Column, MatrixBuild, columns_of
from pytest_vllm_repro.matrix.impact import Impact, impact_of
from pytest_vllm_repro.matrix.pooling import (
    FAIR,
    Devices,
    PooledResult,
    ResultPool,
    Test,
    pool_records,
)
from pytest_vllm_repro.records.record import VerdictName, is_simulated_label
from pytest_vllm_repro.records.store import Stored
from pytest_vllm_repro.verdict.judge import PRECEDENCE, precedence

# A fix is in doubt while an unfixed bug would have been missed more often than this.
_DOUBT = 0.05


class State(StrEnum):
    REPRODUCED = "reproduced"
    FAILED = "failed"
    FIXED = "fixed"
    CLEAN = "clean"
    UNPROVEN = "unproven"
    BLOCKED = "blocked"
    SKIPPED = "skipped"
    NOT_RUN = "not run"


_STATE_OF: dict[str, State] = {verdict: State(verdict) for verdict in PRECEDENCE}


class Row(NamedTuple):
    kind: Literal["bug", "plain"]
    id: str


@dataclass(slots=True)
class PooledOutcome:
    """What stands for one test on one build and hardware."""

    result: PooledResult
    state: State
    stale: bool
    """The test's source has changed since."""
    miss_chance: float = 0
    """For a fix: how often these trials would all miss at the hit rate of earlier builds."""

    @property
    def doubtful(self) -> bool:
        """Whether it is a fix of a flaky bug, with too few trials to rule out luck."""
        return self.miss_chance > _DOUBT


@dataclass(slots=True)
class Cell:
    state: State
    verdict: VerdictName
    hits: int
    trials: int
    runs: int
    stale: bool
    doubtful: bool
    lead: PooledOutcome
    """The outcome that decided the cell."""


@dataclass
class HardwareTable:
    """One kind of hardware."""

    hardware: str
    builds: dict[Column, MatrixBuild]
    """Oldest first."""
    devices: list[Devices]
    outcomes: dict[Test, dict[Column, PooledOutcome]]
    cells: dict[Row, dict[Column, Cell]]
    """Each row's cells are oldest first. What never ran has no cell, and what cannot run here no row."""

    @property
    def simulated(self) -> bool:
        return is_simulated_label(self.hardware)

    def outcomes_of(self, tests: Iterable[Test], column: Column) -> list[PooledOutcome]:
        return [found for test in tests if (found := self.outcomes.get(test, {}).get(column))]


@dataclass
class Matrix:
    rows: dict[Row, list[Test]]
    tables: list[HardwareTable]
    pool: ResultPool
    needs: dict[str, Needs] = field(default_factory=dict)
    """By bug. They are known only from the cases' source."""
    on_any_card: set[Row] = field(default_factory=set)
    """The bugs with a trigger that needs no particular hardware."""

    def reaches(self, row: Row, used: set[str] | None) -> bool:
        """Return whether the row can concern a server with these features. None stands for any server."""
        return used is None or row.id not in self.needs or self.needs[row.id].features <= used

    @cached_property
    def impacts(self) -> dict[Row, Impact]:
        phases: dict[str | None, set[str | None]] = defaultdict(set)
        for result in self.pool.results:
            if result.verdict == "reproduced":
                phases[result.test.case].add(result.sample.phase)
        return {row: impact_of(symptoms_of(self.pool.bugs.get(row.id)), phases[row.id]) for row in self.rows}

    @property
    def columns(self) -> list[Column]:
        return sorted(self.builds)

    @cached_property
    def builds(self) -> dict[Column, MatrixBuild]:
        """For each column, its build on one of the kinds of hardware."""
        return {column: build for table in self.tables for column, build in table.builds.items()}


def build_matrix(stored: Iterable[Stored], known: Catalogue | None = None) -> Matrix:
    """Build the matrix. With `known`, it shows those tests as they are today."""
    pool = pool_records(only_of(known, stored) if known else stored)
    needs = describe_cases(pool, known) if known else {}
    name_masks(pool)
    results_on: dict[str, list[PooledResult]] = defaultdict(list)
    for result in pool.results:
        results_on[result.hardware].append(result)
    columns = columns_of({name: {result.build for result in found} for name, found in results_on.items()})
    rows = _rows({*needs, *(result.test for result in pool.results)})
    tables = []
    for hardware in sorted(results_on, key=lambda label: (is_simulated_label(label), label == "cpu", label)):
        column_of = {build: column for (name, build), column in columns.items() if name == hardware}
        table = _table(hardware, results_on[hardware], column_of, rows, pool)
        for row, tests in rows.items():
            if not table.cells[row] and is_for_other_hardware(tests, needs, hardware):
                del table.cells[row]
        tables.append(table)
    anywhere = {
        Row("bug", test.case or "")
        for test, wanted in needs.items()
        if test.role == "trigger" and wanted.cpu and wanted.count and not (wanted.capability or wanted.vendor)
    }
    return Matrix(rows, tables, pool, needs_by_case(known) if known else {}, anywhere)


def _rows(tests: set[Test]) -> dict[Row, list[Test]]:
    rows: dict[Row, list[Test]] = defaultdict(list)
    for test in sorted(tests, key=lambda test: (test.role != "trigger", test.role, test.name)):
        row = Row("bug", test.case) if test.case and test.role != "plain" else Row("plain", test.name)
        rows[row].append(test)
    return dict(sorted(rows.items()))


def _table(
    hardware: str,
    results: Sequence[PooledResult],
    column_of: dict[MatrixBuild, Column],
    rows: dict[Row, list[Test]],
    pool: ResultPool,
) -> HardwareTable:
    results_of: dict[Test, list[PooledResult]] = defaultdict(list)
    for result in sorted(results, key=lambda result: column_of[result.build].order):
        results_of[result.test].append(result)
    outcomes = {test: _outcomes(test, found, column_of, pool) for test, found in results_of.items()}
    cells = {
        row: _cells(outcomes.get(test, {}) for test in tests if test.role in ("trigger", "plain"))
        for row, tests in rows.items()
    }
    builds = dict(sorted((column, build) for build, column in column_of.items()))
    devices = sorted({result.sample.devices for result in results}, key=str)
    return HardwareTable(hardware, builds, devices, outcomes, cells)


def _outcomes(
    test: Test, results: Sequence[PooledResult], column_of: dict[MatrixBuild, Column], pool: ResultPool
) -> dict[Column, PooledOutcome]:
    """Return the outcomes of one test, whose `results` are oldest first."""
    digest, bug = pool.digests[test.name], pool.bugs.get(test.case or "")
    # A bug that is known to be flaky starts with one miss, so that a lucky hit does not pass for certainty.
    proof: dict[str, _Proof] = defaultdict(lambda: _Proof(trials=1 if bug and bug["flaky"] else 0))
    outcomes: dict[Column, PooledOutcome] = {}
    for result in results:
        column = column_of[result.build]
        outcome = PooledOutcome(result, _STATE_OF[result.verdict], result.digest != digest)
        if test.role == "trigger":
            # A hit proves only the version of the trigger that made it.
            proof[result.digest].judge(outcome, column)
        rival = outcomes.get(column)
        if rival is None or _relevance(outcome) > _relevance(rival):
            outcomes[column] = outcome
    return outcomes


def _relevance(outcome: PooledOutcome) -> tuple[bool, bool, float]:
    return outcome.result.verdict in FAIR, not outcome.stale, outcome.result.sample.time


@dataclass(slots=True)
class _Proof:
    """The hits of a trigger on the builds so far."""

    first_place: int | None = None
    hits: int = 0
    trials: int = 0

    def judge(self, outcome: PooledOutcome, column: Column) -> None:
        result = outcome.result
        if result.verdict == "reproduced":
            if self.first_place is None:
                self.first_place = column.place
            self.hits += max(result.hits, 1)
            self.trials += max(result.trials, 1)
        elif result.verdict == "clean":
            if self.first_place is not None and self.first_place < column.place:
                outcome.state = State.FIXED
                outcome.miss_chance = (1 - self.hits / self.trials) ** max(result.trials, 1)
            else:
                outcome.state = State.UNPROVEN


def _cells(tests: Iterable[dict[Column, PooledOutcome]]) -> dict[Column, Cell]:
    outcomes_on: dict[Column, list[PooledOutcome]] = defaultdict(list)
    for outcomes in tests:
        for column, outcome in outcomes.items():
            outcomes_on[column].append(outcome)
    return {column: _cell(outcomes_on[column]) for column in sorted(outcomes_on)}


def _cell(outcomes: Sequence[PooledOutcome]) -> Cell:
    lead = outcomes[0] if len(outcomes) == 1 else max(outcomes, key=_weight)
    hits = trials = runs = 0
    for outcome in outcomes:
        if outcome.state is lead.state and outcome.stale == lead.stale:
            hits += outcome.result.hits
            trials += outcome.result.trials
            runs += outcome.result.runs
    return Cell(lead.state, lead.result.verdict, hits, trials, runs, lead.stale, lead.doubtful, lead)


def _weight(outcome: PooledOutcome) -> tuple[int, bool, bool, float]:
    fixed = outcome.state is State.FIXED
    return -precedence(outcome.result.verdict), not outcome.stale, fixed, -outcome.miss_chance
