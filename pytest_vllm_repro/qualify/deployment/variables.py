"""Compose's `${NAME}`, and the three formats of a file of variables: Compose's, Docker's and systemd's."""

import re
from collections import ChainMap
from collections.abc import Mapping

from pytest_vllm_repro.qualify.deployment.service import Context
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, unknown, unset
from pytest_vllm_repro.support.errors import BadInput

_VARIABLE = re.compile(
    r"\$(?:\$|(?P<bare>[A-Za-z_]\w*)|\{(?P<name>[A-Za-z_]\w*)(?P<operator>:?[-+?]|(?=\}))|\{)"
)
_BRACE = re.compile(r"[{}]")
_COMPOSE_ENTRY = re.compile(
    r"""(?:export[ \t]+)?(?P<name>[\w.\[\]-]+)[ \t]*(?:$|[=:][ \t]*+"""
    r"""(?:"(?P<double>(?:[^"\\]|\\.)*+)"|'(?P<single>(?:[^'\\]|\\.)*+)'|(?!["'])(?P<bare>[^\n]*)))""",
    re.MULTILINE | re.DOTALL,
)
_BLANK = re.compile(r"(?:\s+|#.*)*+")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "$": "$$"}
_SYSTEMD_ENTRY = re.compile(
    r"""^[ \t]*(?:[#;][^\n]*|(?P<name>[^=\n]*)=[ \t]*"""
    r"""(?P<quoted>(?:(?:'[^']*'|"(?:[^"\\]|\\.)*+")[ \t]*)*+)(?P<bare>(?:[^\\\n]|\\.)*+))""",
    re.MULTILINE | re.DOTALL,
)


def interpolate(text: str, variables: Mapping[str, str], context: Context) -> str:
    """Fill in `$NAME`, `${NAME:-default}` and their kin. A name with no value or default is unknown."""
    result, position = "", 0
    while found := _VARIABLE.search(text, position):
        result, position = result + text[position : found.start()], found.end()
        if name := found["bare"]:
            result += variables.get(name, unset(name))
        elif found[0] == "$$":
            result += "$"
        else:
            end = _closing_brace(text, position)
            with context.nested():
                result += _braced(found, text[position:end], variables, context)
            position = end + 1
        context.spend(0.1 + len(result) / 5000, size=len(result))
    return result + text[position:]


def _closing_brace(text: str, position: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, position):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.start()
    return len(text)


def _braced(found: re.Match[str], word: str, variables: Mapping[str, str], context: Context) -> str:
    if not (name := found["name"]):
        return unknown("Compose does not understand a `${...}` in it. Write `$$` for the container's `$`")
    value, operator = variables.get(name), found["operator"] or "?"
    if value and is_unknown(value):
        return value
    is_given = bool(value) if operator.startswith(":") else value is not None
    if operator.endswith("+"):
        return interpolate(word, variables, context) if is_given else ""
    if is_given:
        return value or ""
    return unset(name) if operator.endswith("?") else interpolate(word, variables, context)


def compose_variables(text: str, name: object, outer: Mapping[str, str], context: Context) -> dict[str, str]:
    """Read a `.env` file or an `env_file`. A reference looks in `outer`, and then in the lines above."""
    values: dict[str, str] = {}
    visible, position = ChainMap(dict(outer), values), 0
    while (blank := _BLANK.match(text, position)) and blank.end() < len(text):
        context.spend(0.2)
        if not (entry := _COMPOSE_ENTRY.match(text, blank.end())):
            line = text.count("\n", 0, blank.end()) + 1
            raise BadInput(
                f"line {line} of {name} is not NAME=VALUE, or its quote is never closed. Correct it."
            )
        key, position = entry["name"], entry.end()
        if entry["single"] is not None:
            values[key] = entry["single"].replace("\\'", "'")
        elif entry["double"] is not None:
            unescaped = re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), entry["double"])
            values[key] = interpolate(unescaped, visible, context)
        elif entry["bare"] is not None:
            values[key] = interpolate(entry["bare"].partition(" #")[0].rstrip(), visible, context)
        elif key in outer:
            values[key] = outer[key]
    return values


def docker_variables(text: str) -> dict[str, str | None]:
    """Read `docker run --env-file`, where quotes and `#` belong to a value. None is the caller's value."""
    entries = (line.lstrip().partition("=") for line in text.split("\n"))
    return {name: value if equals else None for name, equals, value in entries if name[:1] not in ("", "#")}


def systemd_variables(text: str) -> dict[str, str]:
    """Read an `EnvironmentFile`. systemd expands nothing in it, and passes over `export A=1`."""
    values = {}
    for entry in _SYSTEMD_ENTRY.finditer(text):
        if (name := (entry["name"] or "").strip()).isidentifier():
            parts = re.findall(r"""'([^']*)'|"((?:[^"\\]|\\.)*+)\"""", entry["quoted"], re.DOTALL)
            quoted = (single or re.sub(r'\\\n|\\(["\\`$])', r"\1", double) for single, double in parts)
            values[name] = "".join(quoted) + re.sub(r"\\\n|\\(.)", r"\1", entry["bare"].rstrip())
    return values
