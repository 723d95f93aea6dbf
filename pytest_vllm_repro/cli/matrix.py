"""`vllm-repro matrix`"""

import gc
import os
import shutil
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from pytest_vllm_repro.catalogue.features import features_of_command, left_out_note, needs_by_case
from pytest_vllm_repro.catalogue.pytest_runs import Catalogue, catalogue
from pytest_vllm_repro.cli import options as shared
from pytest_vllm_repro.matrix.anonymous import without_paths
from pytest_vllm_repro.matrix.answers import MatrixReport, make_report
from pytest_vllm_repro.matrix.matrix import Matrix, build_matrix
from pytest_vllm_repro.matrix.moves import plan_moves
from pytest_vllm_repro.matrix.render.data import render_json
from pytest_vllm_repro.matrix.render.markdown import render_markdown
from pytest_vllm_repro.matrix.render.moves import moves_json, moves_text
from pytest_vllm_repro.matrix.render.spreadsheet import render_csv
from pytest_vllm_repro.matrix.render.table import changes_lines, render_table
from pytest_vllm_repro.records.store import RESULTS_FILE, read_records
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.paths import replace_file
from pytest_vllm_repro.support.text import inert, one_line


class Format(StrEnum):
    table = "table"
    markdown = "markdown"
    html = "html"
    json = "json"
    csv = "csv"


_BY_SUFFIX = {".md": Format.markdown, ".html": Format.html, ".json": Format.json, ".csv": Format.csv}


def matrix(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[DIR]...", help="Result folders.", show_default="vllm-results"),
    ] = None,
    chosen_format: Annotated[
        Format | None, typer.Option("--format", show_default="by the ending of FILE, or table")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here instead of printing.")
    ] = None,
    baseline: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="List what changed since, and exit 1 if a cell is no longer clean."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    title: Annotated[str, typer.Option(help="The heading of the HTML page.")] = "vLLM matrix",
    hide_paths: Annotated[
        bool, typer.Option("--hide-paths", help="Shorten the machines' file paths, for publishing.")
    ] = False,
    cases: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Show only the tests here, as they are today.")
    ] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="BUILD", help="Say what a move from this build changes.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option("--to", metavar="BUILD", help="Where to move.", show_default="the best build"),
    ] = None,
    hardware: Annotated[
        str | None, typer.Option(metavar="NAME", help="Answer --from for this hardware only, such as h100.")
    ] = None,
    serving: shared.Serving = None,
) -> None:
    """Merge results into a matrix of case by build by hardware."""
    form = _choose_format(chosen_format, as_json, output)
    asks_move = (start, target, hardware, serving) != (None,) * 4
    if asks_move and (baseline or form not in (Format.table, Format.json)):
        raise BadInput(
            "--from, --to, --hardware and --serving give text or JSON. Leave out --baseline and --format."
        )
    used = None if serving is None else features_of_command(serving)
    known = catalogue(cases) if cases else None
    gc.disable()  # Results form no cycles, and searching a growing heap for some takes a third of the time.
    try:
        current = _load(folders or [Path("vllm-results")], hide_paths, known)
        report = make_report(current, _load(baseline, hide_paths, known) if baseline else None)
        if asks_move:
            if used is not None:
                current.needs = current.needs or needs_by_case(catalogue())
                _tell(left_out_note(current.needs, used))
            moves = plan_moves(current, start, target, hardware, used)
            text = moves_json(moves) if form is Format.json else moves_text(moves)
        else:
            text = _render(report, form, output, title, hide_paths)
    finally:
        gc.enable()
    if output:
        _write(output, text)
    else:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        sys.stdout.flush()
    if baseline and (output or form not in (Format.table, Format.markdown)):
        _tell("\n".join(changes_lines(report)))
    if report.regressions:
        raise typer.Exit(1)


def _choose_format(chosen: Format | None, as_json: bool, output: Path | None) -> Format:
    if as_json and chosen not in (None, Format.json):
        raise BadInput(f"--json contradicts --format {chosen}. Give one of them.")
    if output and output.name == RESULTS_FILE:
        raise BadInput(f"-o {output} would overwrite results. Choose another name.")
    if as_json:
        return Format.json
    return chosen or _BY_SUFFIX.get(output.suffix.lower() if output else "", Format.table)


def _load(paths: list[Path], hide_paths: bool, known: Catalogue | None) -> Matrix:
    stored = read_records(paths, lambda problem: _tell(f"warning: {one_line(problem)}"))
    loaded = build_matrix(map(without_paths, stored) if hide_paths else stored, known)
    if not loaded.tables:
        whose = " of those cases" if known else ""
        raise BadInput(
            f"no results{whose} in {', '.join(map(str, paths))}: expected DIR/<run id>/{RESULTS_FILE}. "
            "Name a folder that pytest wrote with --vllm-results."
        )
    return loaded


def _render(report: MatrixReport, form: Format, output: Path | None, title: str, hide_paths: bool) -> str:
    if form is Format.html:
        from pytest_vllm_repro.matrix.render.html import render_html  # only this format needs jinja2

        folder = output.absolute().parent if output else None
        return render_html(report, title=title, folder=folder, private_paths=hide_paths)
    if form is Format.table and not output and sys.stdout.isatty():
        colour = not os.environ.get("NO_COLOR")
        return render_table(report, width=shutil.get_terminal_size().columns, colour=colour)
    renderers = {Format.markdown: render_markdown, Format.json: render_json, Format.csv: render_csv}
    return renderers[form](report) if form in renderers else render_table(report)


def _write(path: Path, text: str) -> None:
    """Write the output. A page that is being served is replaced whole or not at all."""
    data = text.encode(errors="backslashreplace")
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # such as /dev/stdout
        else:
            replace_file(path.resolve(), data)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}. Choose another file with -o.") from error


def _tell(text: str) -> None:
    print(inert(text), file=sys.stderr)
