"""Turns a line of text into a record whose fields have the types that `record.py` declares."""

import json
import math
from typing import Any, get_args, get_type_hints, is_typeddict

import msgspec

from pytest_vllm_repro.records.record import FORMAT, Record
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import USUAL


class Damaged(Exception):
    """The line is not a record."""


_DECODER = msgspec.json.Decoder(Record)
_NULL_IF_ABSENT: dict[str, Any] = dict.fromkeys(("case", "reason", "masked_by", "cause", "evidence"))


def parse_record(line: str) -> Record:
    if len(line) > USUAL.size:
        raise Damaged("a line of over 10 MiB")
    # The writer escapes everything but ASCII, so this character stands for bytes that were not text.
    if "\ufffd" in line:
        raise Damaged("bytes that are not text")
    try:
        record = _DECODER.decode(line)
    except (msgspec.DecodeError, RecursionError):
        record = _parse_leniently(line)
    _check_format(record["format"])
    if record["role"] != "plain" and not record["case"]:
        raise Damaged(f'a {record["role"]} without a "case"')
    if not 0 <= record["hits"] <= record["trials"]:
        raise Damaged('"hits" is not between 0 and "trials"')
    if not math.isfinite(record["seconds"]):
        raise Damaged('"seconds" is not a number')
    return record


def _parse_leniently(line: str) -> Record:
    """Parse a record without its unreadable optional fields, which must not cost the verdict."""
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        raise Damaged("not complete JSON") from None
    if not isinstance(data, dict):
        raise Damaged("not a JSON object")
    _check_format(data.get("format"))
    try:
        return msgspec.convert(_without_unreadable(_NULL_IF_ABSENT | data, Record), Record, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Damaged(str(error)) from None


def _without_unreadable(data: object, declared: Any) -> object:
    """Leave out, at any depth, the optional fields whose values are not of their declared type."""
    shape = next(filter(is_typeddict, (declared, *get_args(declared))), None)
    if shape is None or not isinstance(data, dict):
        return data
    kept = {}
    for name, kind in get_type_hints(shape).items():
        if name in data:
            value = _without_unreadable(data[name], kind)
            if name in shape.__required_keys__ or _is_readable(value, kind):
                kept[name] = value
    return kept


def _is_readable(value: object, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        return False
    return True


def _check_format(found: object) -> None:
    """Refuse a line of a newer format, whose fields may mean something else than they do here."""
    if isinstance(found, int | float) and found > FORMAT:
        raise BadInput(
            f"format {found} is newer than this pytest-vllm-repro reads (format {FORMAT}). "
            "Upgrade pytest-vllm-repro."
        )
    if found != FORMAT:
        raise Damaged('"format" is missing or unknown')
