"""The matrix as GitHub's Markdown. The answers come first, so that a summary that is cut keeps them."""

import re
from collections.abc import Iterable, Iterator

from pytest_vllm_repro.matrix.answers import MatrixReport, Section
from pytest_vllm_repro.matrix.matrix import Cell, State
from pytest_vllm_repro.matrix.render import wording
from pytest_vllm_repro.support.text import one_line

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "|": "&#124;", "@": "@&#8288;"}
_MARKUP = re.compile(
    r"[&<>|\\`*~\[\]$#]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # inside a word, an underscore is only that
    r"|@(?=\w)|(?<!:):(?=//|[\w+-]+:)|(?<=www)\."  # mentions, bare links and emoji
    r"|^[-+=]",  # list items and rules
    re.IGNORECASE,
)
_NUMBERED = re.compile(r"^(\d+)(?=[.)](?: |$))")


def render_markdown(report: MatrixReport) -> str:
    lines = ["# vLLM matrix", "", wording.summary(report.matrix) + ".", "", "## Which build to run", ""]
    for section in report.sections:
        lines.append(f"- **{escape(section.table.hardware)}**: {escape(wording.choice_text(section.choice))}")
        for listing in wording.choice_listings(section.choice):
            lines.append(f"  - {escape(listing.heading)}:")
            lines += (f"    - {escape(entry)}" for entry in listing.shortened())
    lines.append("")
    if report.changes is not None:
        lines += [f"## {wording.changes_heading(report)}", ""]
        lines += [*(f"- {escape(wording.change_text(change))}" for change in report.changes), ""]
    for section in report.sections:
        lines += _section(section)
    lines += (f"- `{word}`: {meaning}" for word, meaning in wording.legend(report))
    return "\n".join(lines) + "\n"


def escape(text: str) -> str:
    escaped = _MARKUP.sub(lambda found: _ENTITIES.get(found[0], "\\" + found[0]), one_line(text))
    return _NUMBERED.sub(r"\1\\", escaped)


def _section(section: Section) -> Iterator[str]:
    table = section.table
    yield from (f"## {escape(table.hardware)}", "")
    if devices := wording.hardware_text(table.devices):
        yield from (escape(devices), "")
    yield _row(["Case", *(escape(column.label) for column in table.builds)])
    yield _row(["---"] * (len(table.builds) + 1))
    for row, cells in table.cells.items():
        yield _row([escape(row.id), *(_cell(cells.get(column)) for column in table.builds)])
    yield ""
    for row, history in section.histories.items():
        yield f"- {escape(row.id)}: {escape(wording.spans_text(history))}"
        yield from (
            f"  - Workaround {escape(wording.workaround_text(found))}" for found in history.workarounds
        )
    if section.histories:
        # Without something between them, this list and the legend would be one.
        yield from ("", "---", "")


def _row(fields: Iterable[str]) -> str:
    return f"| {' | '.join(fields)} |"


def _cell(cell: Cell | None) -> str:
    text = wording.cell_text(cell).replace("*", "\\*")
    return f"**{text}**" if cell and cell.state in (State.REPRODUCED, State.FAILED) else text
