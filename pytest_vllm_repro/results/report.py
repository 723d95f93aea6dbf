"""Everything that a renderer shows."""

from dataclasses import dataclass

from pytest_vllm_repro.results.answers import Choice, History, choose_build, history
from pytest_vllm_repro.results.baseline import Change, compare
from pytest_vllm_repro.results.matrix import Board, Matrix, Row


@dataclass
class Section:
    board: Board
    choice: Choice
    histories: dict[Row, History]
    """Of the bugs whose triggers have a result on this hardware."""


@dataclass
class Report:
    matrix: Matrix
    sections: list[Section]
    changes: list[Change] | None
    """None without a baseline."""

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes or () if change.regression]


def make_report(matrix: Matrix, baseline: Matrix | None = None) -> Report:
    sections = []
    for board in matrix.boards:
        bugs = (row for row, cells in board.cells.items() if cells and row.kind == "bug")
        histories = {row: history(matrix, board, row) for row in bugs}
        sections.append(Section(board, choose_build(matrix, board), histories))
    return Report(matrix, sections, compare(baseline, matrix) if baseline else None)
