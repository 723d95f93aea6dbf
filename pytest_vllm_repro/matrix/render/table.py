"""The matrix for a terminal."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len
from rich.style import Style

from pytest_vllm_repro.matrix.answers import MatrixReport, Section
from pytest_vllm_repro.matrix.matrix import HardwareTable, State
from pytest_vllm_repro.matrix.render import wording
from pytest_vllm_repro.support.text import inert, one_line

_STYLES = {
    State.REPRODUCED: Style(color="red", bold=True),
    State.FAILED: Style(color="magenta"),
    State.FIXED: Style(color="green", bold=True),
    State.CLEAN: Style(color="green"),
    State.UNPROVEN: Style(color="cyan"),
    State.BLOCKED: Style(color="yellow"),
    State.SKIPPED: Style(dim=True),
    State.NOT_RUN: Style(dim=True),
}
_GAP = "  "


def render_table(report: MatrixReport, *, width: int | None = None, colour: bool = False) -> str:
    """Return the table as text. With a `width`, builds that do not fit continue in another block."""
    lines = [wording.summary(report.matrix), ""]
    for section in report.sections:
        table = section.table
        lines.append(
            ": ".join(filter(None, (one_line(table.hardware), wording.hardware_text(table.devices))))
        )
        lines += _grid(table, width, colour)
        lines += _answers(section)
    lines += [f"{word:<10}  {meaning}" for word, meaning in wording.legend(report)]
    if report.changes is not None:
        lines += ["", *changes_lines(report)]
    return inert("\n".join(lines) + "\n")


def changes_lines(report: MatrixReport) -> list[str]:
    return [wording.changes_heading(report), *(f"  {wording.change_text(c)}" for c in report.changes or ())]


def _grid(table: HardwareTable, width: int | None, colour: bool) -> Iterator[str]:
    rows = [
        (one_line(row.id), [wording.cell_text(cells.get(column)) for column in table.builds])
        for row, cells in table.cells.items()
    ]
    return grid(["", *(column.label for column in table.builds)], rows, width, colour)


def grid(
    headings: Sequence[str], rows: Sequence[tuple[str, Sequence[str]]], width: int | None, colour: bool
) -> Iterator[str]:
    """Lay out rows, each a name and its cells. A cell's first word gives its colour."""
    texts = [headings, *([name, *cells] for name, cells in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]
    texts.insert(1, ["-" * cell_width for cell_width in widths])
    for block in _blocks(widths, width):
        for row in texts:
            fields = (_field(row[place], widths[place], colour and place > 0) for place in block)
            yield _GAP.join(fields).rstrip()
        yield ""


def _blocks(widths: Sequence[int], room: int | None) -> Iterator[list[int]]:
    block = [0]
    for place in range(1, len(widths)):
        if (
            room
            and len(block) > 1
            and sum(widths[index] + len(_GAP) for index in block) + widths[place] > room
        ):
            yield block
            block = [0]
        block.append(place)
    yield block


def _field(text: str, width: int, colour: bool) -> str:
    style = next((style for state, style in _STYLES.items() if colour and text.startswith(state)), Style())
    return style.render(text) + " " * (width - cell_len(text))


def _answers(section: Section) -> Iterator[str]:
    for row, history in section.histories.items():
        yield f"{one_line(row.id)}: {wording.spans_text(history)}"
        yield from (f"  Workaround {wording.workaround_text(found)}" for found in history.workarounds)
    if section.histories:
        yield ""
    yield wording.choice_text(section.choice)
    for listing in wording.choice_listings(section.choice):
        yield f"  {listing.heading}:"
        yield from (f"    {entry}" for entry in listing.shortened())
    yield ""
