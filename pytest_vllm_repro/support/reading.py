"""Reads users' files as text, JSON, TOML or YAML, within limits on size, depth and expansion.

Every failure is a `BadInput` that names the file. None quotes its text, which may hold a key.
"""

import json
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

from pytest_vllm_repro.support.errors import BadInput

_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_YAML_FIXES = {
    "```": "Remove the lines with ```.",
    "\xa0": "Replace its non-breaking spaces with ordinary ones.",
    "\n\t": "Indent with spaces, not tabs.",
    "{{": "If it is a Helm template, give the output of `helm template`.",
}


class Limits(NamedTuple):
    size: int = 10 << 20
    """In bytes. A YAML file's text may not grow past it through aliases either."""
    depth: int = 100
    values: int = 200_000


USUAL = Limits()
YAML = Limits(values=40_000)
"""YAML's values are built in Python, which takes many times as long as JSON's."""
SMALL = Limits(size=64 << 10)
"""For settings that people write by hand."""
STORED = Limits(size=1 << 30, depth=400, values=50_000_000)
"""For what this package stored, which can hold every request of a long test."""


def read_bytes(path: Path, limits: Limits = USUAL) -> bytes:
    """Return the file's contents. A pipe or a device states no size, so it is read only up to the limit."""
    data = bytearray()
    try:
        with path.open("rb") as file:
            stated = path.stat().st_size
            while max(stated, len(data)) <= limits.size and (chunk := file.read(1 << 20)):
                data += chunk
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', error)}. Check the path.") from None
    if max(stated, len(data)) > limits.size:
        raise _past_limit(path, f"is larger than {in_units(limits.size)}")
    return bytes(data)


def read_text(path: Path, limits: Limits = USUAL) -> str:
    """Return UTF-8 text, or UTF-16 with its byte order mark, with Unix line ends."""
    return decoded(read_bytes(path, limits), path, limits)


def decoded(data: bytes, path: Path, limits: Limits = USUAL) -> str:
    """Return the text of a file that is already read, as `read_text` does."""
    if len(data) > limits.size:
        raise _past_limit(path, f"is larger than {in_units(limits.size)}")
    try:
        text: str = webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(
            f"{path} has another encoding than UTF-8, such as Windows-1252, at line {line}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise BadInput(f"{path} is not a text file. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, limits: Limits = USUAL) -> Any:
    return parse_json(read_text(path, limits), path, limits)


def parse_json(text: str, name: object, limits: Limits = USUAL, **options: Any) -> Any:
    """Parse JSON within the limits. `name` is for messages, and `options` go to `json.loads`."""
    if _marks_of_values(text) > limits.values < _marks_of_values(_JSON_STRING.sub("", text)):
        raise _too_many(name, limits)
    try:
        data = json.loads(text, **options)
    except RecursionError:
        raise _too_deep(name, limits) from None
    except ValueError as error:
        raise BadInput(f"{name} is not JSON ({error}). Correct it.") from None
    return _within_depth(data, name, limits)


def read_toml(path: Path, limits: Limits = SMALL) -> dict[str, Any]:
    text = read_text(path, limits)
    # tomllib's memory grows with the square of the number of dots in a key.
    if any(line.count(".") > 10 * limits.depth for line in text.split("\n")):
        raise _too_deep(path, limits)
    try:
        return dict(_within_depth(tomllib.loads(text), path, limits))
    except RecursionError:
        raise _too_deep(path, limits) from None
    except BadInput:
        raise
    except ValueError as error:
        raise BadInput(f"{path} is not TOML: {error}. Correct it.") from None


def parse_yaml(text: str, name: object, limits: Limits = YAML, loader: Any = None) -> list[Any]:
    """Return the documents that are not empty. `loader` is a variant of `yaml.CSafeLoader`."""
    import yaml  # Collecting tests need not pay for it.

    try:
        _measure_yaml(text, name, limits)
        return [
            document for document in yaml.load_all(text, loader or yaml.CSafeLoader) if document is not None
        ]
    except BadInput:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        if "nesting depth" in str(getattr(error, "problem", "")):  # libyaml looks ahead of its events.
            raise _too_deep(name, limits) from None
        where = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        fix = next((fix for cue, fix in _YAML_FIXES.items() if cue in text), "Correct it.")
        raise BadInput(f"{name} is not valid YAML{where}. {fix}") from None


def in_units(size: int) -> str:
    unit, shift = next((pair for pair in (("GiB", 30), ("MiB", 20)) if size >> pair[1]), ("KiB", 10))
    return f"{size >> shift} {unit}"


def _measure_yaml(text: str, name: object, limits: Limits) -> None:
    """Add up what the aliases stand for from the parser's events, before anything is built."""
    import yaml

    values = size = 0
    anchors: dict[str | None, tuple[int, int, int]] = {}
    open_nodes: list[tuple[str | None, int, int]] = []
    heights = [0]
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (1, len(event.value), 0)
            values, size = values + 1, size + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            more_values, more_size, height = anchors.get(event.anchor, (0, 0, 0))
            values, size, heights[-1] = values + more_values, size + more_size, max(heights[-1], height)
        elif isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = (limits.values, 0, 0)  # An alias inside its own anchor has no end.
            open_nodes.append((event.anchor, values, size))
            heights.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, values_before, size_before), height = open_nodes.pop(), heights.pop() + 1
            anchors[anchor] = (values - values_before, size - size_before, height)
            heights[-1] = max(heights[-1], height)
        elif isinstance(event, yaml.DocumentStartEvent):
            values += 1
        if values > limits.values:
            raise _too_many(name, limits)
        if len(open_nodes) + heights[-1] > limits.depth:
            raise _too_deep(name, limits)
        if size > limits.size:
            raise _past_limit(name, f"is larger than {in_units(limits.size)} with its aliases")


def _marks_of_values(text: str) -> int:
    return sum(map(text.count, ",[{"))


def _within_depth(data: Any, name: object, limits: Limits) -> Any:
    level = [data]
    for _ in range(limits.depth + 1):
        if not (holders := [value for value in level if isinstance(value, dict | list)]):
            return data
        level = [item for value in holders for item in (value.values() if isinstance(value, dict) else value)]
    raise _too_deep(name, limits)


def _too_deep(name: object, limits: Limits) -> BadInput:
    return _past_limit(name, f"is nested more than {limits.depth} levels deep")


def _too_many(name: object, limits: Limits) -> BadInput:
    return _past_limit(name, f"holds over {limits.values:,} values")


def _past_limit(name: object, problem: str) -> BadInput:
    return BadInput(f"{name} {problem}, which is the limit. Check that it is the right file, or give a part.")
