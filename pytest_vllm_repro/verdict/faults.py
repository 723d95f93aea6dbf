"""What was seen to go wrong in a trial, before anyone asks which bug it is."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Literal

from pytest_vllm_repro.logs.cause import Cause

Phase = Literal["start", "serving"]
KERNEL_FRAME = (
    r"(?:vllm_repro_simulator/|triton/(?:runtime|compiler|backends)/|_dynamo/convert_frame)[\w/]*\.py"
)
"""In a dump of stacks, this shows that a kernel is being compiled, launched or simulated."""

_LONGEST_SHOWN = 300


class FaultKind(StrEnum):
    CRASH = "crash"
    HANG = "hang"
    HTTP = "http"
    GARBAGE = "garbage"
    LEAK = "leak"
    CHANGED = "changed"  # a reply differs from a reference build's
    SLOW = "slow"  # slower than a reference build
    REJECTED = "rejected"  # vLLM refused the command line
    INTERFERENCE = "interference"  # not vLLM's doing: a kill from outside, a lost device, a full disk
    BODY = "body"  # the test raised for a reason of its own


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    summary: str
    phase: Phase = "serving"
    cause: Cause | None = None
    log: Path | None = None
    status: int | None = None
    reply: str = ""
    engine: str | None = None
    """The name of the engine that died."""
    assertion: str | None = None
    """The message of the body's failed assertion, once every engine has shown that it lives."""
    reasons: tuple[str, ...] = ()
    """Lines of the log that explain a vague cause, such as NCCL's warning."""
    is_scripts_own: bool = False
    """A script raised it outside vLLM's code, so it may be the script's judgement of an answer."""


def http_fault(path: str, status: int | None, text: str, *, in_stream: bool) -> Fault:
    """Return the fault of an error reply, or of an error event inside a stream."""
    where, shown = " in its stream" if in_stream else "", " ".join(text.split())[:_LONGEST_SHOWN]
    summary = f"{path.partition('?')[0]} answered {status}{where}: {shown}"
    return Fault(FaultKind.HTTP, summary, status=status, reply=text)


def body_fault(error: BaseException) -> Fault:
    """Return the fault of a test that raised for a reason of its own."""
    first_line = str(error).strip().partition("\n")[0][:_LONGEST_SHOWN]
    return Fault(FaultKind.BODY, ": ".join(filter(None, (type(error).__name__, first_line))))


def mute_fault(engine: str, refusal: str, log: Path) -> Fault:
    """Return the fault of an engine that lives, but has refused the request for proof of that."""
    return Fault(FaultKind.BODY, f"{engine} is running but does not generate: {refusal}", log=log)


class EngineFault(Exception):
    """Raised into the test body when its engine dies or hangs."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.summary)
        self.fault = fault


class FirstFault:
    """The first fault among a test's engines decides; this is where it is kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fault: Fault | None = None

    def record(self, diagnose: Callable[[], Fault]) -> None:
        """Keep the first fault. It takes a function so that no later fault overtakes the diagnosis."""
        with self._lock:
            if self._fault is None:
                try:
                    self._fault = diagnose()
                except Exception as error:
                    self._fault = Fault(FaultKind.INTERFERENCE, f"could not diagnose the engine: {error!r}")

    @property
    def fault(self) -> Fault | None:
        """Waits for a diagnosis that is under way."""
        with self._lock:
            return self._fault
