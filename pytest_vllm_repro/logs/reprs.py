"""Reads the Python reprs in vLLM's log as plain data. Nothing is ever executed."""

import ast
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

_LONGEST = 30_000
_DEEPEST = 8
_DEEPEST_LITERAL = 50
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[(\[{<>}\]),]""")
_FIELD = re.compile(r"""\s*(?:(\w+)=|['"]([\w.-]+)['"]: ?)(.*)""", re.DOTALL)
_CALL = re.compile(r"[A-Za-z_]\w*\(")
_ENUM = re.compile(r"<\w+\.(\w+): (.+)>")
_WORD = re.compile(r"[\w./:+-]+")


@dataclass(frozen=True)
class Unreadable:
    """A value that the text does not spell out."""

    text: str


def read_fields(text: str, depth: int = 0) -> dict[str, object]:
    """Read `a=1, b=2` or `'a': 1, 'b': 2`, up to the bracket that closes them."""
    fields = (_FIELD.fullmatch(item) for item in _items(text[:_LONGEST]))
    return {found[1] or found[2]: read_value(found[3], depth + 1) for found in fields if found}


def read_value(text: str, depth: int = 0) -> object:
    text = text.strip()
    try:
        with warnings.catch_warnings(action="ignore"):
            return plain(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    if depth > _DEEPEST:
        return Unreadable(text)
    if enum := _ENUM.fullmatch(text):
        value = read_value(enum[2], depth + 1)
        is_plain = isinstance(value, int) or (isinstance(value, str) and "." not in value)
        return value if is_plain else enum[1]
    if re.fullmatch(r"\w+\(\)", text):  # An empty `Counter()`, or `RuntimeDefault()`.
        return None
    if text.startswith("[") and text.endswith("]"):
        items = [read_value(item, depth + 1) for item in _items(text[1:])]
        return Unreadable(text) if any(isinstance(item, Unreadable) for item in items) else items
    if (opening := _CALL.match(text) or re.match(r"\{", text)) and text.endswith((")", "}")):
        # A config object prints every field; the unset and the derived ones cannot be passed back.
        fields = read_fields(text[opening.end() :], depth)
        chosen = {name: value for name, value in fields.items() if _was_set(name, value)}
        is_whole = fields and not any(isinstance(value, Unreadable) for value in chosen.values())
        return chosen if is_whole else Unreadable(text)
    return text if _WORD.fullmatch(text) else Unreadable(text)


def plain(value: object, depth: int = 0) -> object:
    """Return `value` in JSON's types, or raise ValueError for anything else."""
    if depth > _DEEPEST_LITERAL:
        raise ValueError("nested too deeply")
    if isinstance(value, dict):
        return {str(plain(name, depth + 1)): plain(item, depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if value is None or (isinstance(value, int | float) and abs(value) < 1e30 and math.isfinite(value)):
        return value
    raise ValueError("not plain data")


def _was_set(name: str, value: object) -> bool:
    derived = name.startswith("_") or name in ("engine_id", "compilation_time", "cache_dir")
    return not derived and value not in (None, "", [], {})


def _items(text: str) -> Iterator[str]:
    """Yield the comma-separated items, without a last one that no bracket closes, which may be cut off."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("(", "[", "{", "<"):
            depth += 1
        elif token[0] in (")", "]", "}", ">"):
            depth -= 1
        if depth < 0 or (depth == 0 and token[0] == ","):
            yield text[start : token.start()]
            start = token.end()
        if depth < 0:
            return
