"""Writes a case file. Every value becomes a literal and every remark a comment, so no text becomes code."""

import keyword
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.results.text import one_line
from pytest_vllm_repro.search.reduce_setup import FAMILIES, Request, Setup
from pytest_vllm_repro.verdict.bug import Bug
from pytest_vllm_repro.verdict.symptoms import HttpError, Symptom

_WIDTH = 110
_INDENT = "    "
_PLAIN_REQUEST = Request(1, "/v1/completions", {"model": None, "prompt": "Hello", "max_tokens": 8})
_SHORTHANDS = {"/v1/completions": ("complete", "prompt"), "/v1/chat/completions": ("chat", "messages")}


@dataclass(frozen=True)
class _Code:
    """Source text of our own making."""

    text: str


@dataclass(frozen=True)
class _Call:
    function: str
    arguments: Sequence[object] = ()
    keywords: Mapping[str, object] | None = None


def case_source(bug: Bug, setup: Setup, needs: Requirement, summary: str, remarks: Sequence[str] = ()) -> str:
    """`summary` is our own wording; `remarks` may hold anything."""
    names = {"Bug", *(type(symptom).__name__ for symptom in bug.symptoms)}
    imports = [*sorted(names), *(["models"] if isinstance(setup.model, GeneratedModel) else [])]
    fixtures = "vllm_serve, vllm_cluster" if setup.nodes else "vllm_serve"
    comments = [
        line
        for remark in remarks
        for line in textwrap.wrap(
            one_line(remark, 600), _WIDTH, initial_indent="# ", subsequent_indent="#   "
        )
    ]
    lines = [
        f'"""{summary}"""',
        *(["", *comments] if comments else []),
        "",
        "import pytest",
        "",
        f"from pytest_vllm_repro import {', '.join(imports)}",
        "",
        _statement("BUG = ", _bug(bug)),
        "",
        "",
        _statement("@", _marker(needs, setup)),
        "@pytest.mark.bug(BUG)",
        f"def test_{re.sub(r'[^a-z0-9]+', '_', bug.id.lower())}({fixtures}):",
        _statement("engine = ", _serve(setup), _INDENT),
    ]
    for request in setup.requests or [_PLAIN_REQUEST]:
        lines.append(_statement("reply = ", _send(request), _INDENT))
        lines.append(f"{_INDENT}assert reply.status_code {_acceptable(bug.symptoms, bool(setup.requests))}")
    return "\n".join(lines) + "\n"


def _bug(bug: Bug) -> _Call:
    symptoms = [_symptom(symptom) for symptom in bug.symptoms]
    keywords: dict[str, object] = {"id": bug.id, "title": bug.title, "url": bug.url}
    keywords["symptom"] = symptoms[0] if len(symptoms) == 1 else symptoms
    if bug.affects:
        keywords["affects"] = bug.affects[0] if len(bug.affects) == 1 else list(bug.affects)
    if bug.flaky:
        keywords["flaky"] = True
    return _Call("Bug", keywords=keywords)


def _symptom(symptom: Symptom) -> _Call:
    given = {name: value for name, value in asdict(symptom).items() if value is not None}
    if (
        isinstance(pattern := given.get("match"), str)
        and "\\" in pattern
        and re.fullmatch(r"[ !#-~]*[ !#-\[\]-~]", pattern)
    ):
        given["match"] = _Code(f'r"{pattern}"')
    positional = [given.pop(name) for name in ("exception", "status") if name in given]
    return _Call(type(symptom).__name__, positional, given)


def _marker(needs: Requirement, setup: Setup) -> _Call:
    needs = replace(needs, count=setup.devices) if needs.count else needs
    given = {field.name: value for field in fields(needs) if (value := getattr(needs, field.name))}
    return _Call("pytest.mark.gpu", keywords={"count": needs.count, **given})


def _serve(setup: Setup) -> _Call:
    keywords: dict[str, object] = dict(setup.flags)
    if setup.nodes:
        keywords["cluster"] = _Call("vllm_cluster", keywords={"nodes": setup.nodes})
    if setup.env:
        keywords["env"] = setup.env
    words = [word for words in setup.arguments for word in words]
    return _Call("vllm_serve", [_model(setup.model), *words], keywords)


def _model(model: GeneratedModel | str) -> object:
    if isinstance(model, str):
        return model
    for family in FAMILIES.values():
        config, usual = (each.config.get("text_config", each.config) for each in (model, family()))
        if config["model_type"] == usual["model_type"]:
            changes = {
                name: value for name, value in config.items() if name not in usual or usual[name] != value
            }
            if family(**changes) == model:
                return _Call(f"models.{family.__name__}", keywords=changes)
    return _Call("models.GeneratedModel", [model.config])


def _send(request: Request) -> _Call:
    body = request.body
    if isinstance(body, dict) and body.get("model", "absent") is None:
        method, first = _SHORTHANDS.get(request.path, ("", ""))
        if method and first in body and not request.extras:
            others = {name: value for name, value in body.items() if name not in ("model", first)}
            return _Call(f"engine.{method}", [body[first]], others)
        body = {**body, "model": _Code("engine.model")}
    return _Call(
        "engine.post", [request.path], {**({} if body is None else {"json": body}), **request.extras}
    )


def _acceptable(symptoms: Sequence[Symptom], may_be_refused: bool) -> str:
    refusals = [each.status for each in symptoms if isinstance(each, HttpError) and each.status < 500]
    if refusals:
        return f"not in {_flat(refusals)}"
    return "< 500" if may_be_refused else "== 200"


def _statement(head: str, value: object, indent: str = "") -> str:
    return indent + head + _format(value, indent, len(head))


def _format(value: object, indent: str, used: int) -> str:
    flat = _flat(value)
    brackets = _brackets(value)
    inner = indent + _INDENT
    if len(indent) + used + len(flat) < _WIDTH:
        return flat
    if brackets is None:
        if not flat.startswith(('"', 'r"')):
            return flat
        # Cutting after a space never splits an escape.
        quote, text = flat[: flat.index('"') + 1], flat[flat.index('"') + 1 : -1]
        pieces = re.findall(r".{1,90}$|.{1,90} |\S+ ?", text)
        return "(\n" + "".join(f'{inner}{quote}{piece}"\n' for piece in pieces) + f"{indent})"
    opening, items, closing = brackets
    body = "".join(f"{inner}{label}{_format(item, inner, len(label))},\n" for label, item in items)
    return f"{opening}\n{body}{indent}{closing}"


def _flat(value: object) -> str:
    if isinstance(value, _Code):
        return value.text
    if isinstance(value, list) and len(value) > 8 and all(repr(item) == repr(value[0]) for item in value):
        return f"{_flat(value[:1])} * {len(value)}"
    if brackets := _brackets(value):
        opening, items, closing = brackets
        return opening + ", ".join(label + _flat(item) for label, item in items) + closing
    if isinstance(value, str):
        text = repr(value)
        return f'"{text[1:-1]}"' if '"' not in value else text
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if value is None or isinstance(value, int | float):
        return repr(value)
    raise TypeError(f"{value!r} is not plain data")


def _brackets(value: object) -> tuple[str, list[tuple[str, Any]], str] | None:
    """The opening, the labelled items and the closing of a call, a dict or a list."""
    if isinstance(value, Mapping):
        return "{", [(f"{_flat(name)}: ", item) for name, item in value.items()], "}"
    if isinstance(value, list | tuple):
        return "[", [("", item) for item in value], "]"
    if not isinstance(value, _Call):
        return None
    keywords = value.keywords or {}
    odd = {name: item for name, item in keywords.items() if not _is_keyword_name(name)}
    items: list[tuple[str, Any]] = [("", item) for item in value.arguments]
    items += [(f"{name}=", item) for name, item in keywords.items() if name not in odd]
    return f"{value.function}(", items + ([("**", odd)] if odd else []), ")"


def _is_keyword_name(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and name != "__debug__"
