"""The next step for what a log shows. The advice itself is data, in `verdict/remedies/`."""

from typing import NamedTuple

from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.logs.reader import Reading
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.triage.missing_cause import what_to_fetch
from pytest_vllm_repro.verdict.remedy import remedies_for

_REPORT = (
    "It may be a bug: try the newest release. `--reproduce` tries to confirm it and writes a case to report."
)
_UNKNOWN_CRASH = f"This is none of the set-up problems that triage knows. {_REPORT}"
_ONLY_QUOTED = (
    f"This text only quotes the error or points to it. The whole log may name a deeper cause. {_REPORT}"
)
_FAILED_REQUESTS = (
    "If the engine lived on, look at what these requests have in common, and send one again by itself. "
    "The reply's body names the error; --log-error-stack adds its traceback to the log."
)


class Advice(NamedTuple):
    id: str | None
    """The entry in `remedies/`, if one fits."""
    text: str


def advice_for(reading: Reading) -> Advice:
    if cause := reading.cause:
        return _look_up(cause, reading) or Advice(None, _ONLY_QUOTED if reading.hearsay else _UNKNOWN_CRASH)
    if reading.finding == "hang":
        found = _look_up(Cause("Stall", reading.stall or ""), reading)
    else:
        found = (
            _look_up(reading.survived, reading) if reading.survived and reading.finding != "crash" else None
        )
    if found:
        return found
    usual = _FAILED_REQUESTS if reading.finding == "failed-requests" else what_to_fetch(reading)
    hint = _hint(reading)
    return Advice(hint.id, f"{hint.text} {usual}") if hint else Advice(None, usual)


def _hint(reading: Reading) -> Advice | None:
    """Suggest a step from a line or from the frames of a cut traceback, where no exception is named."""
    for line in reading.complaints:
        if found := _look_up(Cause("Line", line), reading):
            said = one_line(redact(line), 160)
            return Advice(found.id, f'This line may be the trouble: "{said}". If so: {found.text}')
    found = _look_up(Cause("Cut", "", reading.cut_off_frames), reading)
    return found and Advice(found.id, f"Going by the frames alone: {found.text}")


def _look_up(cause: Cause, reading: Reading) -> Advice | None:
    remedy = next(remedies_for("\n".join((str(cause), *reading.reasons)), cause.frames), None)
    known = {**reading.options, "model": reading.model, "report": _REPORT}
    return Advice(remedy.id, remedy.advice(known)) if remedy else None
