"""Whether two trials failed in the same way, also where no bug describes the failure."""

import re
from typing import Any, cast

from pytest_vllm_repro.logs.cause import Cause, Frame
from pytest_vllm_repro.records.record import CauseRecord, Record, explanation
from pytest_vllm_repro.verdict.describing import VARIES
from pytest_vllm_repro.verdict.faults import Fault, FaultKind
from pytest_vllm_repro.verdict.judge import Judgement

Signature = tuple[str | None, str]
"""The kind of fault, and what two such failures share: no number, id or path of a single run."""

_MOST_FRAMES = 40


def failure_signature(record: Record) -> Signature:
    fault = record.get("fault")
    if fault == FaultKind.HANG:
        return fault, record.get("phase") or ""
    if fault in (FaultKind.GARBAGE, FaultKind.LEAK):
        return fault, ""
    return fault, f"{record.get('status') or ''} {VARIES.sub('#', _telling_words(record))}"


def signature_of(judgement: Judgement) -> Signature:
    return failure_signature(cast(Record, failure_fields(judgement)))


def failure_fields(judgement: Judgement) -> dict[str, Any]:
    """Return the fields of a record that say what went wrong."""
    fault = judgement.fault
    return {
        "verdict": judgement.verdict.value,
        "reason": judgement.reason,
        "cause": cause_record(fault.cause) if fault and fault.cause else None,
        "fault": fault.kind.value if fault else None,
        "phase": fault.phase if fault else None,
        "status": fault.status if fault else None,
    }


def fault_in(record: Record) -> Fault:
    """Return as much of the fault as a failed trial's record holds."""
    cause = cause_in(record["cause"]) if record["cause"] else None
    kind = FaultKind(record.get("fault") or FaultKind.BODY)
    return Fault(kind, explanation(record), record.get("phase") or "serving", cause)


def cause_in(stored: CauseRecord) -> Cause:
    matches = (re.fullmatch(r"(.*):(\d+) in (.*)", frame) for frame in stored.get("frames", []))
    frames = tuple(Frame(found[1], int(found[2]), found[3]) for found in matches if found)
    return Cause(stored["exception"], stored["message"], frames)


def cause_record(cause: Cause) -> CauseRecord:
    frames = [re.sub(r".*/(?:site|dist)-packages/", "", str(frame)) for frame in cause.frames[-_MOST_FRAMES:]]
    return {
        "exception": cause.exception,
        "message": cause.message,
        "frames": frames,
        "process": cause.process,
    }


def _telling_words(record: Record) -> str:
    """Return the first line of a failure, and more where countless failures share that line."""
    first, _, rest = explanation(record).strip().partition("\n")
    if re.search(r"\d validation errors? for \S+$", first):
        return f"{first} {rest.partition(' [type=')[0]}"
    cause = record["cause"]
    if cause and not cause["message"] and (frames := cause.get("frames")):
        return f"{first} in {frames[-1].rpartition(' in ')[2]}"
    return first
