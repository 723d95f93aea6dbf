"""Which build to run, and what a move to it changes. `page/answer.js` sorts a move in the same way."""

import re
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from pytest_vllm_repro.matrix.cases import claimed_ranges, claims
from pytest_vllm_repro.matrix.columns import Column
from pytest_vllm_repro.matrix.impact import Impact
from pytest_vllm_repro.matrix.matrix import Cell, HardwareTable, Matrix, Row
from pytest_vllm_repro.matrix.pooling import FAILING, FAIR
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.text import one_line


class Effect(StrEnum):
    FIXES = "fixes"
    BRINGS = "brings"
    KEEPS = "keeps"
    HAS = "has"
    """It fails on the target, and nothing is known of it on the build that the reader runs."""
    MAY_FIX = "may_fix"
    """It is clean on the target, and only its `affects` says that the reader's build has it."""
    UNTESTED = "untested"


class Entry(NamedTuple):
    row: Row
    old: Cell | None
    new: Cell | None
    is_claimed: bool
    """Whether `affects` includes the target."""
    impact: Impact


@dataclass
class Move:
    table: HardwareTable
    start: Column | None
    target: Column | None
    """None if no build from `start` on had a fair trial on this hardware."""
    effects: dict[Effect, list[Entry]]
    is_best: bool
    rows: list[Row]
    """Those that can run on this hardware and reach the reader's server, worst first."""
    claiming_start: int = 0
    """How many of them claim `start`."""
    is_chosen: bool = False
    """Whether the reader named the target."""

    def tried(self, column: Column | None) -> list[Cell]:
        cells = (self.table.cells[row].get(column) for row in self.rows) if column else ()
        return [cell for cell in cells if cell and cell.verdict in FAIR]

    @property
    def start_never_ran(self) -> bool:
        cells = (own.get(self.start) for own in self.table.cells.values() if self.start)
        return not any(cell and cell.verdict in FAIR for cell in cells)

    @property
    def is_thin(self) -> bool:
        """Whether too few cases ran on the target to recommend it."""
        return 2 * len(self.tried(self.target)) < len(self.rows)


class Weight(NamedTuple):
    against: int
    """Rows that fail, and untested ones that are likely to."""
    failing: int
    untested: int


def weigh_builds(matrix: Matrix, table: HardwareTable) -> dict[Column, Weight]:
    """Weigh each build that had a fair trial. Rows that never had one on this hardware favour none."""
    suspected: Counter[Column] = Counter()
    failing: Counter[Column] = Counter()
    untested: Counter[Column] = Counter()
    measured: set[Column] = set()
    for row, cells in table.cells.items():
        tried = {column: cell for column, cell in cells.items() if cell.verdict in FAIR}
        measured.update(tried)
        ranges = claimed_ranges(matrix.pool.bugs.get(row.id))
        for column, build in table.builds.items() if tried else ():
            if cell := tried.get(column):
                failing[column] += _fails(cell)
                untested[column] += cell.stale
            elif column not in cells or cells[column].verdict != "skipped":
                claimed = claims(ranges, build)
                suspected[column] += _fails_nearby(tried, column) if claimed is None else claimed
                untested[column] += 1
    return {
        column: Weight(failing[column] + suspected[column], failing[column], untested[column])
        for column in measured
    }


def best_build(weights: dict[Column, Weight], start: Column | None = None) -> Column | None:
    """Return the build with the least against it. Going back from `start` needs a failure seen there."""
    failing_now = weights[start].failing if start in weights else 0
    choices = [
        build for build in weights if not start or build >= start or weights[build].failing < failing_now
    ]

    def rank(column: Column) -> tuple[int, ...]:
        against, failing, untested = weights[column]
        return against, failing, bool(start and column < start), untested, column != start, -column.order

    return min(choices, key=rank, default=None)


def plan_moves(
    matrix: Matrix, start: str | None, target: str | None, hardware: str | None, used: set[str] | None = None
) -> list[Move]:
    """Return a move for each hardware whose label begins with `hardware`, for a server with `used`."""
    ends = [None if name is None else _column_named(matrix, name) for name in (start, target)]
    wanted = _words(hardware or "")
    tables = [table for table in matrix.tables if _words(table.hardware)[: len(wanted)] == wanted]
    if not tables:
        labels = "; ".join(one_line(table.hardware) for table in matrix.tables)
        raise BadInput(f"no result is from the hardware {hardware!r}. Name one of: {labels}.")
    moves = [plan_move(matrix, table, ends[0], ends[1], used) for table in tables]
    return sorted(moves, key=lambda move: (move.is_thin, -len(move.tried(move.target))))


def _words(label: str) -> list[str]:
    return re.findall(r"\w+", label.lower())


def _column_named(matrix: Matrix, name: str) -> Column:
    by_name = {build.spec: column for table in matrix.tables for column, build in table.builds.items()}
    by_name |= {column.label: column for column in matrix.columns}
    if found := by_name.get(name) or by_name.get(name.removeprefix("v")):
        return found
    labels = ", ".join(column.label for column in matrix.columns)
    raise BadInput(f"no result is from the build {name!r}. Run the cases on it, or name one of: {labels}.")


def plan_move(
    matrix: Matrix, table: HardwareTable, start: Column | None, chosen: Column | None, used: set[str] | None
) -> Move:
    """Sort the cases by what the move does to them. Without a `chosen` target, it is to the best build."""
    best = best_build(weigh_builds(matrix, table), start)
    target = chosen or best
    rows = [row for row in table.cells if matrix.reaches(row, used)]
    rows.sort(key=lambda row: matrix.impacts[row].rank)

    def is_claimed(row: Row, column: Column | None) -> bool:
        return bool(column and claims(claimed_ranges(matrix.pool.bugs.get(row.id)), matrix.builds[column]))

    claiming = sum(is_claimed(row, start) for row in rows)
    move = Move(
        table, start, target, {effect: [] for effect in Effect}, target == best, rows, claiming, bool(chosen)
    )
    for row in rows if target else ():
        assert target
        old, new = table.cells[row].get(start) if start else None, table.cells[row].get(target)
        if effect := _effect(table, old, new, target, is_claimed(row, start)):
            move.effects[effect].append(Entry(row, old, new, is_claimed(row, target), matrix.impacts[row]))
    return move


def _effect(
    table: HardwareTable, old: Cell | None, new: Cell | None, target: Column, claims_old: bool
) -> Effect | None:
    if new is None or new.verdict not in FAIR:
        return Effect.UNTESTED
    if old is None or old.verdict not in FAIR:
        return Effect.HAS if _fails(new) else Effect.MAY_FIX if claims_old else None
    if _fails(new):
        return Effect.KEEPS if _fails(old) else Effect.BRINGS
    if not _fails(old):
        return None
    # Another trigger of the same bug may be clean on every build.
    same_test = table.outcomes[old.lead.result.test].get(target)
    return Effect.FIXES if same_test and same_test.result.verdict == "clean" else Effect.UNTESTED


def _fails(cell: Cell) -> bool:
    return cell.verdict in FAILING


def _fails_nearby(tried: dict[Column, Cell], column: Column) -> bool:
    """Return whether the case fails on the nearest tested build before or after this one."""
    before = [cell for tested, cell in tried.items() if tested < column]
    after = [cell for tested, cell in tried.items() if tested > column]
    return any(map(_fails, before[-1:] + after[:1]))
