"""Turns a line of text into a record whose fields have the types that `record.py` declares."""

import json
import math
import re
from typing import Any

import msgspec

from pytest_vllm_repro.results.record import FORMAT, Record


class Damaged(Exception):
    """The line is not a record."""


class NewerFormat(Exception):
    """The line may be sound, but its fields may mean something else than they do here."""


_DECODER = msgspec.json.Decoder(Record)
_NULL_IF_ABSENT: dict[str, Any] = dict.fromkeys(("case", "reason", "masked_by", "cause", "evidence"))
_CULPRIT = re.compile(r"at `\$\.(\w+)(?:\.(\w+))?[^`]*`$")


def parse_record(line: str) -> Record:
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
    """An optional field that we cannot read must not cost the verdict."""
    try:
        data = json.loads(line)
    except (ValueError, RecursionError):
        raise Damaged("not complete JSON") from None
    if not isinstance(data, dict):
        raise Damaged("not a JSON object")
    _check_format(data.get("format"))
    data = _NULL_IF_ABSENT | data
    problem = None
    while True:
        try:
            return msgspec.convert(data, Record, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            # A required field that is dropped comes back as missing, and then its record is dropped too.
            problem = problem or str(error)
            if not _drop_culprit(data, str(error)):
                raise Damaged(problem) from None


def _drop_culprit(data: dict[str, Any], complaint: str) -> bool:
    if not (culprit := _CULPRIT.search(complaint)):
        return False
    outer, inner = culprit.groups()
    holder, name = (data.get(outer), inner) if inner else (data, outer)
    if not isinstance(holder, dict) or name not in holder:
        return False
    del holder[name]
    return True


def _check_format(found: object) -> None:
    if isinstance(found, int | float) and found > FORMAT:
        raise NewerFormat(
            f"format {found} is newer than this pytest-vllm-repro reads (format {FORMAT}). "
            "Upgrade pytest-vllm-repro."
        )
    if found != FORMAT:
        raise Damaged('"format" is missing or unknown')
