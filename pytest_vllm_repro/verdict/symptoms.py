"""What a bug looks like from outside. A symptom is narrow, so that only this bug counts as this bug."""

import re
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any, ClassVar

from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.logs.reader import Reading
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.verdict.faults import Fault, FaultKind, Phase

__tracebackhide__ = True

# Countless bugs end in these words.
_GENERIC = re.compile(
    r"(?i)illegal memory access|illegal instruction|out of memory|device-side assert|misaligned address"
    r"|unspecified launch failure|no kernel image|(?:CUDA|HIP|NCCL|CUBLAS|cuDNN) error"
    r"|segmentation fault|timed? ?out"
)
_FILLER = re.compile(r"(?i)\b(?:an?|was|encountered|error|failed|with)\b|[\W\d]")


@dataclass(frozen=True)
class Symptom:
    """The base of all symptoms. A new one is a subclass in this file that overrides what differs."""

    fault_kind: ClassVar[FaultKind]
    needs_values: ClassVar[bool] = False
    """Whether a simulated card has to compute true values for it."""

    def matches(self, fault: Fault) -> bool:
        return fault.kind is self.fault_kind

    @property
    def is_precise(self) -> bool:
        """Whether it may claim a fault that would otherwise be put down to the host or the options."""
        return False

    @property
    def identifies_bug(self) -> bool:
        """Whether it names its bug in other tests too. There, a bare `Hang()` could be any bug."""
        return self.is_precise

    def doubt_about(self, reading: Reading) -> str | None:
        """Return None if a log does not fit, "" if it surely does, and otherwise the doubt."""
        return None

    def to_json(self) -> dict[str, Any]:
        return {"kind": type(self).__name__, **asdict(self)}


@dataclass(frozen=True)
class Crash(Symptom):
    """The engine died with this root cause: class name, regex in the message, function in the traceback.

    `engine` names the side of a pair that died. On its own it is for a report that gives no cause,
    and matches any death of that side while it served.
    """

    fault_kind = FaultKind.CRASH
    exception: str | None = None
    _: KW_ONLY
    match: str | None = None
    frame: str | None = None
    engine: str | None = None

    def __post_init__(self) -> None:
        if self.engine not in (None, "producer", "consumer"):
            raise BadInput(f"Crash(engine={self.engine!r}): a pair's sides are 'producer' and 'consumer'")
        if not (self.names_cause or self.engine):
            raise BadInput("Crash() would match every crash; give an exception name, match= or frame=")
        if self.exception is not None and not _is_dotted_name(self.exception):
            raise BadInput(
                f"Crash({self.exception!r}): give the class name as a string, such as 'KeyError'; "
                "text from the message goes in match="
            )
        if self.frame is not None and not (
            isinstance(self.frame, str) and re.fullmatch(r"[\w<>]+", self.frame)
        ):
            raise BadInput(f"Crash(frame={self.frame!r}): give a function's name as the traceback prints it")
        _check_pattern("Crash", self.match)

    @property
    def names_cause(self) -> bool:
        return bool(self.exception or self.match or self.frame)

    @property
    def is_precise(self) -> bool:
        return self.match is not None

    @property
    def identifies_bug(self) -> bool:
        return self.names_cause

    def matches(self, fault: Fault) -> bool:
        if not super().matches(fault) or self.engine not in (None, fault.engine):
            return False
        if not self.names_cause:
            return fault.phase == "serving"
        return fault.cause is not None and self.matches_cause(fault.cause)

    def matches_cause(self, cause: Cause) -> bool:
        return (
            self.names_cause
            and self._has_class_of(cause)
            and (self.match is None or re.search(self.match, cause.message) is not None)
            and (self.frame is None or any(frame.function == self.frame for frame in cause.frames))
        )

    def _has_class_of(self, cause: Cause) -> bool:
        return self.exception is None or self.exception.rpartition(".")[2] == cause.exception

    def doubt_about(self, reading: Reading) -> str | None:
        if self.names_cause:
            return self._doubt_about_cause(reading.cause, reading.hearsay) if reading.cause else None
        same_side = reading.cause is None and self.engine == reading.unreachable_side
        return f"the {self.engine} is gone here too, but neither text says why" if same_side else None

    def _doubt_about_cause(self, cause: Cause, hearsay: bool) -> str | None:
        found = re.search(self.match, cause.message) if self.match else None
        if self.match and not found:
            generic = [sign.lower() for sign in _GENERIC.findall(self.match) if not sign.endswith("error")]
            shared = next((words for words in generic if words in cause.message.lower()), None)
            return f'only "{shared}" fits, and many bugs end in that' if shared else None
        # Markdown takes the underscores of `__init__` for emphasis.
        has_frame = self.frame is not None and any(
            self.frame in (frame.function, f"__{frame.function}__") for frame in cause.frames
        )
        specific = bool(found and _FILLER.sub("", _GENERIC.sub("", found[0])))
        if not self._has_class_of(cause):
            # torch renamed its CUDA errors, and a relayed message has lost its class.
            fits = found and (hearsay or _GENERIC.search(found[0]))
            return f"the message fits, but the exception is not {self.exception}" if fits else None
        if self.frame and not has_frame:
            return f"the message fits, but this text shows no {self.frame}() frame" if found else None
        # A GPU fault surfaces wherever the next call is, so its frame is no proof either.
        if specific or (has_frame and not (found and _GENERIC.search(found[0]))):
            return ""
        return f'only "{found[0] if found else cause.exception}" fits, and many bugs end in that'


@dataclass(frozen=True)
class Hang(Symptom):
    """A pending request made no progress until the deadline; `phase="start"` claims that of start-up."""

    fault_kind = FaultKind.HANG
    phase: Phase = "serving"

    def __post_init__(self) -> None:
        if self.phase not in ("serving", "start"):
            raise BadInput(f"Hang(phase={self.phase!r}): the phase is 'serving' or 'start'")

    def matches(self, fault: Fault) -> bool:
        return super().matches(fault) and fault.phase == self.phase


@dataclass(frozen=True)
class HttpError(Symptom):
    """The body failed on a reply with this status from a live engine; `match` is searched in the reply."""

    fault_kind = FaultKind.HTTP
    status: int
    _: KW_ONLY
    match: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.status, int) or not 400 <= self.status <= 599:
            raise BadInput(f"HttpError({self.status!r}): the status is a number from 400 to 599")
        _check_pattern("HttpError", self.match)

    @property
    def is_precise(self) -> bool:
        return self.match is not None

    def matches(self, fault: Fault) -> bool:
        fits_reply = self.match is None or re.search(self.match, fault.reply) is not None
        return super().matches(fault) and fault.status == self.status and fits_reply

    def doubt_about(self, reading: Reading) -> str | None:
        fits = self.match and reading.survived and re.search(self.match, reading.survived.message)
        return "the message fits an error that the engine survived; compare the reply" if fits else None


@dataclass(frozen=True)
class WrongAnswer(Symptom):
    """The engine lives, and an assertion of the body failed; `match` is searched in its message."""

    fault_kind = FaultKind.BODY
    needs_values = True
    _: KW_ONLY
    match: str = ""

    def __post_init__(self) -> None:
        _check_pattern("WrongAnswer", self.match)
        if not self.match or re.search(self.match, ""):
            raise BadInput(
                "WrongAnswer needs match=, or it would take every failed assertion for the bug; "
                'give words from the message in `assert ..., "message"`'
            )

    def matches(self, fault: Fault) -> bool:
        return fault.assertion is not None and re.search(self.match, fault.assertion) is not None


@dataclass(frozen=True)
class Garbage(Symptom):
    """The engine's answers are degenerate, such as `!!!!`."""

    fault_kind = FaultKind.GARBAGE
    needs_values = True


@dataclass(frozen=True)
class Leak(Symptom):
    """The engine's memory keeps growing under load, or stays held after it is gone."""

    fault_kind = FaultKind.LEAK


@dataclass(frozen=True)
class ChangedReply(Symptom):
    """`assert_same_reply` failed; `match` is searched in its account of the difference."""

    fault_kind = FaultKind.CHANGED
    needs_values = True
    _: KW_ONLY
    match: str | None = None

    def __post_init__(self) -> None:
        _check_pattern("ChangedReply", self.match)

    def matches(self, fault: Fault) -> bool:
        return super().matches(fault) and re.search(self.match or "", fault.summary) is not None


@dataclass(frozen=True)
class Slowdown(Symptom):
    """The build has lost throughput against a reference build."""

    fault_kind = FaultKind.SLOW


def symptom_types() -> dict[str, type[Symptom]]:
    return {kind.__name__: kind for kind in Symptom.__subclasses__()}


def symptom_from_json(data: dict[str, Any]) -> Symptom:
    fields = dict(data)
    return symptom_types()[fields.pop("kind")](**fields)


def _is_dotted_name(name: object) -> bool:
    return isinstance(name, str) and all(part.isidentifier() for part in name.split("."))


def _check_pattern(owner: str, pattern: object) -> None:
    if pattern is None:
        return
    if not isinstance(pattern, str):
        raise BadInput(f"{owner}(match={pattern!r}): give the regular expression as a string")
    try:
        re.compile(pattern)
    except re.error as error:
        raise BadInput(
            f"{owner}(match={pattern!r}) is not a regular expression ({error}); re.escape() plain text"
        ) from None
