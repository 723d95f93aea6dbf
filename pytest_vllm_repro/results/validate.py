"""Turns a line of text into a record whose fields have the types that `record.py` declares."""

import json
import math
from types import NoneType
from typing import Any, cast, get_args

from pytest_vllm_repro.results.record import FORMAT, Record, RoleName, VerdictName


class Damaged(Exception):
    """The line is not a record."""


class NewerFormat(Exception):
    """The line may be sound, but its fields may mean something else than they do here."""


Types = dict[str, tuple[type, ...]]

_TEXT = (str, NoneType)
_VERDICTS = get_args(VerdictName)
_ROLES = get_args(RoleName)
_RECORD: Types = {
    **dict.fromkeys(("test", "role", "digest", "verdict", "started"), (str,)),
    **dict.fromkeys(("case", "reason", "masked_by", "evidence", "run", "advice", "command", "log"), _TEXT),
    **dict.fromkeys(("hits", "trials"), (int,)),
    **dict.fromkeys(("build", "hardware"), (dict,)),
    **dict.fromkeys(("cause", "bug"), (dict, NoneType)),
    "seconds": (int, float),
    "notes": (list, NoneType),
}
_PARTS: dict[str, Types] = {
    "build": {"spec": (str,), **dict.fromkeys(("id", "version", "commit", "committed", "published"), _TEXT)},
    "hardware": {
        "label": (str,),
        "count": (int, NoneType),
        **dict.fromkeys(("name", "driver", "cuda"), _TEXT),
    },
    "cause": {"exception": _TEXT, "message": _TEXT, "frames": (list, NoneType)},
    "bug": {"title": _TEXT, "url": _TEXT},
}
_NULL_IF_ABSENT: dict[str, Any] = dict.fromkeys(("case", "reason", "masked_by", "cause", "evidence"))


def parse_record(line: str) -> Record:
    # The writer escapes everything but ASCII, so this character stands for bytes that were not text.
    if "\ufffd" in line:
        raise Damaged("bytes that are not text")
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        raise Damaged("not complete JSON") from None
    if type(data) is not dict:
        raise Damaged("not a JSON object")
    _check_format(data.get("format"))
    _check_types(data, _RECORD, "")
    for part, types in _PARTS.items():
        if data.get(part) is not None:
            _check_types(data[part], types, f"{part}.")
    data = _NULL_IF_ABSENT | data
    data["build"].setdefault("id", None)
    data["build"].setdefault("version", None)
    _check_values(data)
    return cast(Record, data)


def _check_format(found: object) -> None:
    if type(found) is int and found > FORMAT:
        raise NewerFormat(
            f"format {found} is newer than this pytest-vllm-repro reads (format {FORMAT}). "
            "Upgrade pytest-vllm-repro."
        )
    if found != FORMAT:
        raise Damaged('"format" is missing or unknown')


def _check_types(data: dict[str, Any], types: Types, prefix: str) -> None:
    for name, allowed in types.items():
        if type(data.get(name)) not in allowed:
            raise Damaged(f'"{prefix}{name}" ' + ("has the wrong type" if name in data else "is missing"))


def _check_values(data: dict[str, Any]) -> None:
    if data["verdict"] not in _VERDICTS:
        raise Damaged(f"unknown verdict {data['verdict'][:40]!r}")
    if data["role"] not in _ROLES:
        raise Damaged(f"unknown role {data['role'][:40]!r}")
    if data["role"] != "plain" and not data["case"]:
        raise Damaged(f'a {data["role"]} without a "case"')
    if not 0 <= data["hits"] <= data["trials"]:
        raise Damaged('"hits" is not between 0 and "trials"')
    if not -math.inf < data["seconds"] < math.inf:
        raise Damaged('"seconds" is not a number')
