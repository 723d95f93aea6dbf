"""Takes the log's lines out of the JSON and CSV that log services export."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

# Stands for a line break that the text holds in an escaped form, so that line numbers stay true.
INNER_BREAK = "\r"
JSON_START = re.compile(r'\[\s*[\[{"]|\{\s*"')

_TEXT_FIELDS = ("log", "message", "MESSAGE", "msg", "textPayload", "exc_info", "exception")
_TIME_FIELD = re.compile(r"(?i)[@_]*(?:realtime_)?(?:time(?:stamp|generated|unixnano)?|ts|date)")
_LOG_LIKE = re.compile(r'File "|Traceback \(|pid=\d|(?:INFO|WARNING|ERROR)[ :]|\w(?:Error|Exception): ')
_TIME = re.compile(r"\d{10,19}|\d{4}-\d\d-\d\d[T ][\d:.,Z+-]{8,30}")
_CSV_HEADER = re.compile(r'(?:"?[\w@. ]{1,80}"?,){1,80}"?[\w@. ]{1,80}"?\r?\n')
_DEEPEST = 12
# A failed attempt can read to the end of the text, so their number is limited.
_MOST_BROKEN_VALUES = 200


class _Entry(NamedTuple):
    field: str
    """Where in the document it stands. Empty for what is surely the log's text."""
    time: str
    text: str


def record_text(record: dict[str, Any]) -> str | None:
    """Return the text of one record, if it has a field that log services commonly use."""
    parts = [text for field in _TEXT_FIELDS if (text := _as_text(record.get(field))) is not None]
    if not parts:
        return None
    level = str(record.get("levelname") or record.get("level") or "").upper()
    prefix = f"{level}: " if level in ("DEBUG", "INFO", "WARNING") and "log" not in record else ""
    return _one_line("\n".join(parts), prefix)


def lines_of_export(text: str) -> list[str]:
    """Return the lines of JSON records, oldest first. `text` may be cut off, or hold plain lines too."""
    return _in_order(list(_entries(text)))


def lines_of_table(text: str) -> list[str]:
    """Return the lines of a CSV table whose header names a time, or none for any other text."""
    header = _CSV_HEADER.match(text)
    if not header or not any(_TIME_FIELD.fullmatch(name.strip('" \r\n')) for name in header[0].split(",")):
        return []
    try:
        rows = list(csv.reader(io.StringIO(text[header.end() :], newline="")))
    except csv.Error:
        return []
    return _in_order(list(_walk(rows, "/", "")))


def _in_order(entries: list[_Entry]) -> list[str]:
    by_field: defaultdict[str, list[_Entry]] = defaultdict(list)
    for entry in entries:
        by_field[entry.field].append(entry)
    # Any other field holds the log if its values look like one.
    fields = {name for name, found in by_field.items() if any(_LOG_LIKE.search(e.text) for e in found)}
    entries = [entry for entry in entries if not entry.field or entry.field in fields]
    times = [entry.time for entry in entries]
    if all(times) and len(set(map(len, times))) == 1:
        if sum(a > b for a, b in pairwise(times)) > sum(a < b for a, b in pairwise(times)):
            entries.reverse()
        entries.sort(key=lambda entry: entry.time)  # Loki keeps standard output and error apart.
    return [entry.text for entry in entries]


def _entries(text: str) -> Iterator[_Entry]:
    decoder, done, position, broken = json.JSONDecoder(), 0, 0, 0
    while broken < _MOST_BROKEN_VALUES and (start := JSON_START.search(text, position)):
        position = start.start() + 1
        if done and text[done : start.start()].rpartition("\n")[2].strip(", \t\r"):
            continue  # It is part of a plain line.
        try:
            value, position = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            broken += 1
            continue
        yield from _plain_lines(text[done : start.start()])
        yield from _walk(value, "/", "")
        done = position
    yield from _plain_lines(text[done:])


def _plain_lines(text: str) -> Iterator[_Entry]:
    return (_Entry("", "", line) for line in text.split("\n") if line.strip("[]{}, \t\r"))


def _walk(value: object, field: str, time: str) -> Iterator[_Entry]:
    if isinstance(value, str):
        yield _Entry(field, time, _one_line(value))
    elif field.count("/") > _DEEPEST:
        return
    elif isinstance(value, dict):
        time = next((str(item) for name, item in value.items() if _TIME_FIELD.fullmatch(name)), time)
        if (text := record_text(value)) is not None and not any(map(_holds_records, value.values())):
            yield _Entry("", time, text)
        else:
            for name, item in value.items():
                yield from _walk(item, f"{field}{name}/", time)
    elif isinstance(value, list):
        for item in value:
            yield from _walk(_as_record(item) if isinstance(item, list) else item, f"{field}/", time)


def _as_record(row: list[Any]) -> dict[str, Any]:
    """Return a table's row with its columns named by their place. CloudWatch wraps each cell."""
    cells = [cell.get("value", cell) if isinstance(cell, dict) else cell for cell in row]
    times = [cell for cell in cells if isinstance(cell, str | int) and _TIME.fullmatch(str(cell))]
    return {str(column): cell for column, cell in enumerate(cells)} | ({"time": times[0]} if times else {})


def _holds_records(value: object) -> bool:
    """Return whether this wraps records. A reply's own `message` can stand beside their list."""
    return isinstance(value, list) and any(isinstance(item, dict) and record_text(item) for item in value[:1])


def _as_text(value: object) -> str | None:
    """Return a field as text. journald writes a line with colour codes as a list of its bytes."""
    if isinstance(value, list) and value and all(type(item) is int and 0 <= item < 256 for item in value):
        return bytes(value).decode(errors="replace")
    return value if isinstance(value, str) else None


def _one_line(text: str, prefix: str = "") -> str:
    # JSON can spell half of a surrogate pair, which no terminal can print.
    lines = text.encode(errors="replace").decode().rstrip("\n").split("\n")
    return INNER_BREAK.join(prefix + line for line in lines)
