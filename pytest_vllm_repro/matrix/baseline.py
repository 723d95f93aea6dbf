"""What changed since a baseline."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_vllm_repro.matrix.columns import Column
from pytest_vllm_repro.matrix.matrix import Cell, HardwareTable, Matrix, Row


class Change(NamedTuple):
    row: Row
    hardware: str
    old_build: str | None
    new_build: str | None
    old: Cell | None
    new: Cell | None

    @property
    def regression(self) -> bool:
        """Whether a clean cell no longer is, even if it is now only skipped, blocked or missing."""
        return _verdict(self.old) == "clean" and _verdict(self.new) != "clean"


def _verdict(cell: Cell | None) -> str | None:
    return cell.verdict if cell else None


def compare(baseline: Matrix, current: Matrix) -> list[Change]:
    """Return every cell whose verdict differs, regressions first."""
    old = {table.hardware: table for table in baseline.tables}
    new = {table.hardware: table for table in current.tables}
    changes = [
        change
        for hardware in old | new
        for change in _changes(old.get(hardware) or _empty(hardware), new.get(hardware) or _empty(hardware))
    ]
    return sorted(changes, key=lambda change: (not change.regression, change.old is None))


def _empty(hardware: str) -> HardwareTable:
    return HardwareTable(hardware, {}, [], {}, {})


def _changes(old: HardwareTable, new: HardwareTable) -> Iterator[Change]:
    successors = _successors(old, new)
    for row in old.cells | new.cells:
        before, after = old.cells.get(row, {}), new.cells.get(row, {})
        compared = set()
        for column, cell in before.items():
            successor = successors.get(column)
            now = after.get(successor) if successor else None
            compared.add(successor)
            if _verdict(now) != cell.verdict:
                yield Change(row, old.hardware, column.label, successor and successor.label, cell, now)
        for column, cell in after.items():
            if column not in compared:
                yield Change(row, old.hardware, None, column.label, None, cell)


def _successors(old: HardwareTable, new: HardwareTable) -> dict[Column, Column]:
    """Map each build of the baseline to the build that it is compared with.

    That is itself; or what its name or spec means now (`nightly`, a path); or, for the baseline's newest
    build, the newest build that the baseline lacks, as in an upgrade.
    """
    by_id = {(build.id or build.spec, build.version): column for column, build in new.builds.items()}
    by_name = {(build.name, build.spec): column for column, build in new.builds.items()}
    by_label = {column.label: column for column in new.builds}
    by_spec = {build.spec: column for column, build in new.builds.items()}
    successors = {}
    for column, build in old.builds.items():
        same = by_id.get((build.id or build.spec, build.version)) or by_name.get((build.name, build.spec))
        if found := same or by_label.get(column.label) or by_spec.get(build.spec):
            successors[column] = found
    unmatched = set(new.builds) - set(successors.values())
    if old.builds and unmatched:
        successors.setdefault(max(old.builds), max(unmatched))
    return successors
