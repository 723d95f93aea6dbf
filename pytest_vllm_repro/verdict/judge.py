"""From what went wrong to a verdict. Only this bug counts as this bug."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Protocol

from pytest_vllm_repro.facts.names import CONFIG_CHECKS, SERVER_CHECK
from pytest_vllm_repro.verdict.faults import Fault, FaultKind
from pytest_vllm_repro.verdict.host_trouble import host_trouble
from pytest_vllm_repro.verdict.symptoms import Symptom

if TYPE_CHECKING:
    from pytest_vllm_repro.verdict.bug import Bug

_REFUSALS = frozenset({"ValidationError", "ValueError", "NotImplementedError"})


class Verdict(StrEnum):
    """The verdicts in order of precedence: one hit wins, and any fair trial beats an unfair one."""

    REPRODUCED = "reproduced"
    FAILED = "failed"
    CLEAN = "clean"
    BLOCKED = "blocked"
    SKIPPED = "skipped"


PRECEDENCE: Sequence[str] = tuple(Verdict)


def precedence(verdict: str) -> int:
    """Return the key by which verdicts sort. Of several trials, the one with the lowest key decides."""
    return PRECEDENCE.index(verdict)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str | None = None
    fault: Fault | None = None
    masked_by: Bug | None = None

    @property
    def is_fair(self) -> bool:
        return self.verdict not in (Verdict.SKIPPED, Verdict.BLOCKED)


class HasSymptoms(Protocol):
    """A `Bug`, or what `repro.sh` knows of one."""

    @property
    def symptoms(self) -> Sequence[Symptom]: ...


def judge(fault: Fault | None, bug: HasSymptoms | None, known_bugs: Iterable[Bug]) -> Judgement:
    """Return the verdict on a fault. `bug` is the test's own, or None for a plain test."""
    if fault is None:
        return Judgement(Verdict.CLEAN)
    matching = [symptom for symptom in bug.symptoms if symptom.matches(fault)] if bug else []
    # A bug may itself look like a refusal or like trouble on the host, but then it has to say so precisely.
    is_precise = any(symptom.is_precise for symptom in matching)
    if not is_precise and (unfair := _why_unfair(fault, bug, claimed=bool(matching))):
        return Judgement(Verdict.BLOCKED, unfair, fault)
    if matching:
        return Judgement(Verdict.REPRODUCED, fault.summary, fault)
    masks = (other for other in known_bugs if other.is_identified_by(fault))
    return Judgement(Verdict.FAILED, fault.summary, fault, next(masks, None))


def _why_unfair(fault: Fault, bug: HasSymptoms | None, *, claimed: bool) -> str | None:
    if fault.kind is FaultKind.INTERFERENCE:
        return fault.summary
    if fault.kind is FaultKind.HANG and fault.phase == "start" and not claimed:
        return fault.summary
    if trouble := host_trouble(fault):
        return f"{fault.summary}\n{trouble}"
    if bug is not None and is_refusal(fault):
        return f"{fault.summary}\nThis build does not take the case's options; mark the test with needs_vllm."
    return None


def is_refusal(fault: Fault) -> bool:
    """Return whether vLLM turned the options down, in its parser or its checks."""
    if fault.kind is FaultKind.REJECTED:
        return True
    cause = fault.cause
    if cause is None or fault.phase != "start":
        return False
    if any(frame.function == SERVER_CHECK for frame in cause.frames):
        return True
    refuses = cause.exception in _REFUSALS or "unexpected keyword argument" in cause.message
    return refuses and any(frame.function in CONFIG_CHECKS for frame in cause.frames)
