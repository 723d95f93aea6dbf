"""The matrix as one page that needs no other file."""

import base64
import hashlib
import json
from pathlib import Path

import jinja2
from markupsafe import Markup

from pytest_vllm_repro.matrix.answers import MatrixReport
from pytest_vllm_repro.matrix.render import wording
from pytest_vllm_repro.matrix.render.page_data import page_data
from pytest_vllm_repro.support.text import one_line

_ASSETS = Path(__file__).with_name("page")
_SCRIPTS = ("model.js", "server.js", "search.js", "answer.js", "grid.js", "detail.js", "controls.js")
_STYLES = ("page.css", "grid.css")


def render_html(
    report: MatrixReport, *, title: str, folder: Path | None = None, private_paths: bool = False
) -> str:
    """Return the page. Given the `folder` that it will lie in, it also links to whole logs."""
    script, style = _join(_SCRIPTS), _join(_STYLES)
    data = json.dumps(page_data(report, folder, private_paths), separators=(",", ":"))
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["line"] = one_line
    return environment.get_template("page.html").render(
        title=title,
        report=report,
        wording=wording,
        script=Markup(script),
        style=Markup(style),
        script_hash=_hash(script),
        style_hash=_hash(style),
        # Without a `<`, nothing in the data can end its element or open a comment.
        data=Markup(data.replace("<", "\\u003c")),
    )


def _join(names: tuple[str, ...]) -> str:
    return "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in names)


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
