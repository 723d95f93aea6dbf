"""The one way from a fault to the symptom that its repetitions will share."""

import re
from dataclasses import replace

from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.logs.native import KERNEL_ASSERTION
from pytest_vllm_repro.support.redact import REDACTED, redact
from pytest_vllm_repro.verdict.faults import Fault, FaultKind
from pytest_vllm_repro.verdict.symptoms import Crash, Hang, HttpError, Symptom, WrongAnswer

_LONGEST_MATCH = 200
_SHORTEST_CUT = 60
VARIES = re.compile(
    rf"(?P<secret>{REDACTED})"
    # Reporters cut out what is long or private.
    r"|(?P<cut_path>(?:[\w/~-]*/)?(?:\.{3,}|<[\w -]{1,30}>|\*{3,})(?:/[\w.@+-]*)+(?::\d+)?)"
    r"|(?P<cut> ?(?:[\[<](?:\.{3,}|(?i:snip|redacted|truncated|omitted))[\]>]|\.{3,}|\*{3,}) ?)"
    r"|(?P<path>(?<![\w.)/])(?:\w{2,8}://|\.{0,2}/)[\w.@+-]+(?:[/:][\w.@+-]*)+)"
    r"|(?P<address>\b0x[0-9a-fA-F]+\b)"
    r"|(?P<identifier>(?<![^\W_])(?=[a-f-]{0,32}\d)(?=[\d-]{0,32}[a-f])[0-9a-f]{8,}(?:-[0-9a-f]+)*\b)"
    r"|(?P<size>(?<![\w.])\d+(?:\.\d+)? (?:[KMGT]iB|bytes))"
    r"|(?P<decimal>(?<![\w.])\d+(?:\.\d+)+)"
    r"|(?P<negative>(?<![\w)-])-\d+)"
    r"|(?P<number>(?<!\w)\d+)"
)
"""The parts of a message that belong to one run."""
_GENERAL = {
    "secret": r"\S+",
    "cut_path": r"\S+",
    "cut": ".*",
    "path": r"\S+",
    "address": r"0x\w+",
    "identifier": r"[\w-]+",
    "size": r"[\d.]+ \w+",
    "decimal": r"[\d.]+",
    "negative": r"-?\d+",
    "number": r"\d+",
}
GPU_FAULT = re.compile(r"illegal memory access|misaligned address|unspecified launch failure")
_INSIDE_THE_MODEL = re.compile(r"/(?:model_executor|models|attention|compilation|vllm_flash_attn)/|_ops\.py")
# Names that say nothing, or that a forum made from `__init__` and `__call__`.
_VAGUE_FUNCTION = re.compile(r"__\w+__|init|call|enter|aenter|run|inner|forward|\w*wrap\w*|decorat\w+")


def symptom_for(fault: Fault) -> Symptom | None:
    """Return the fault's symptom, or None for a death that left no cause to tell it by."""
    if fault.kind is FaultKind.HANG:
        return Hang(fault.phase)
    if fault.status:
        return HttpError(fault.status, match=generalise(reply_message(fault)))
    if fault.assertion:
        return WrongAnswer(match=generalise(fault.assertion) or "")
    return symptom_of(fault.cause) if fault.cause else None


def reply_message(fault: Fault) -> str:
    """Return the message of an error reply, up to its first escape."""
    found = re.search(r'"message": ?"([^"\\]*)', fault.reply)
    return found[1] if found else fault.reply


def symptom_of(cause: Cause, *, class_is_known: bool = True) -> Crash:
    """Return the symptom of a crash with this root cause."""
    if cause.exception == KERNEL_ASSERTION:
        return Crash(match="device-side assert")
    # How a signal is put in words depends on who saw it.
    match = None if cause.exception.startswith("SIG") else generalise(telling_line(cause))
    return Crash(cause.exception if class_is_known or not match else None, match=match, frame=_frame(cause))


def gpu_fault_in(cause: Cause) -> Crash | None:
    """Return a GPU fault's symptom. Any later CUDA call can report it, so only its kind and step count."""
    fault = GPU_FAULT.search(cause.message)
    steps = [frame for frame in cause.frames if not _INSIDE_THE_MODEL.search(frame.file)]
    step = _frame(replace(cause, frames=tuple(steps)))
    return Crash(match=fault[0], frame=step) if fault and step else None


def telling_line(cause: Cause) -> str:
    first, *rest = [*filter(None, map(str.strip, redact(cause.message).split("\n"))), ""]
    if re.match(r"\d+ validation errors? for \S+$", first):
        return next((line for line in rest if " " in line), first)
    return first


def generalise(line: str) -> str | None:
    """Return a regular expression for the start of `line`, with what belongs to one run left open."""
    if len(line) > _LONGEST_MATCH:
        # What follows the first sentences is mostly advice, which changes between releases.
        sentence_end = line.find(". ", _SHORTEST_CUT, _LONGEST_MATCH)
        word_end = line.rfind(" ", 0, _LONGEST_MATCH)
        line = line[: next(end for end in (sentence_end, word_end, _LONGEST_MATCH) if end > 0)]
    parts, position = [], 0
    for found in VARIES.finditer(line):
        parts += [_escape(line[position : found.start()]), _GENERAL[str(found.lastgroup)]]
        position = found.end()
    return "".join([*parts, _escape(line[position:])]).removeprefix(".*").removesuffix(".*") or None


def _escape(text: str) -> str:
    # A paste can have lost runs of spaces, and `re.escape` would put a backslash before each one.
    return re.sub(r" {2,}", " +", re.sub(r"([\\.^$*+?{}\[\]|()])", r"\\\1", text))


def _frame(cause: Cause) -> str | None:
    for frame in reversed(cause.frames):
        in_vllm = re.search(r"(?:^|[/\\])vllm[/\\](?!.*(?:site|dist)-packages)", frame.file)
        if (
            in_vllm
            and re.fullmatch(r"\w+", frame.function, re.ASCII)
            and not _VAGUE_FUNCTION.fullmatch(frame.function)
        ):
            return frame.function
    return None
