"""Reduces one printed report to the exception that started it, and weighs how much that can explain."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum

from pytest_vllm_repro.facts import failures, names
from pytest_vllm_repro.logs.aftermath import Aftermath, aftermath_of
from pytest_vllm_repro.logs.cause import Cause, Frame
from pytest_vllm_repro.logs.native import REJECTED
from pytest_vllm_repro.logs.tracebacks import ExceptionChain, Raised


class Weight(IntEnum):
    HARMLESS = 0  # handled or ignored where it happened
    HEARSAY = 1  # repeats or follows from another failure; better than nothing
    UNCLEAR = 2  # nothing in the report says whether the engine lived on
    UNCAUGHT = 3  # looks like the end of a process, but libraries print such tracebacks and carry on
    FATAL = 4


@dataclass(frozen=True)
class Suspect:
    cause: Cause
    weight: Weight
    aftermath: Aftermath | None
    report: ExceptionChain

    @property
    def order(self) -> int:
        return self.report.chain[0].line.order

    @property
    def headline(self) -> str:
        return str(self.cause).partition("\n")[0]

    @property
    def fails_a_request(self) -> bool:
        """Whether it is from the code that answers requests, or a client's word that it was refused."""
        places = [self.report.chain[0].line.logger or "", *(frame.file for frame in self.cause.frames)]
        return _was_refused(self.report) or any(map(_ANSWERS_REQUESTS.search, places))

    @property
    def rejected(self) -> bool:
        return self.report.native and self.cause.exception == REJECTED


_IGNORED = re.compile(rf"Exception ignored|--- Logging error|{failures.BEFORE_IGNORED_ERROR}")
_HANDLED = re.compile(
    r"exception was never retrieved|Exception in ASGI application|Exception on request|Exception in callback"
    rf"|{failures.BEFORE_FAILED_REQUEST}"
)
_ANNOUNCED_FATAL = re.compile(
    rf"(?m){failures.BEFORE_FATAL_ERROR}|^Process [\w:-]+:$|Unhandled error \(suppress"
)
_ENGINE_LOGGERS = re.compile(r"\b(?:core|engine|async_llm_engine|\w+_executor|worker_base|ray_utils)\.py")
_PROCESS_ENTRIES = {"<module>", "_run_module_as_main", "spawn_main", "_bootstrap"}
_SIDE_WORK = re.compile(r"uvicorn/protocols|starlette/|fastapi/|usage_lib|resource_tracker|/logging/__init__")
_ANSWERS_REQUESTS = re.compile(r"vllm/entrypoints/.*serving|/(?:starlette|fastapi)/|serving\w*\.py:\d")
_REFUSED = re.compile(r"Error code: 4\d\d\b")
_RELAYED = re.compile(failures.RELAYED_ERROR, re.DOTALL)
# Dynamo's own words are the same for every operator that fails while it traces.
_IN_FAKE_CALL = re.compile(r"""(?s)run FX node with fake tensors.*?: got (\w+)\((['"])(.*?)\2\)(?:\n|$)""")
_RAY_WRAPPER = re.compile(r"RayTaskError(?:\((?:\w+\.)*(\w+)\))?")
_VAGUE = re.compile(
    rf"{failures.CAUSE_IS_ELSEWHERE}|^Killed$"
    r"|Kill(?:ed)? process \d+ \((?!(?i:.?vllm|python|pt_main|ray))"
    r"|terminate called without|unhandled errors in a TaskGroup|^Aborted$|Timed out waiting for object"
    # Triton recovers from its compiler's failed assertions, and raises.
    r"|^Assertion `"
)
_SIGNALLED = re.compile(r"died with <Signals\.(SIG[A-Z]+): \d+>")
_RANK_IN_NAME = re.compile(r"(?:rank=|[_ ]TP)(\d+)")
_RANK_IN_MESSAGE = re.compile(r"\bRank (\d{1,5})\]")
_RAY_ACTOR = re.compile(r"ray::(\w+)\.\S* \(pid=")


def suspect_from(report: ExceptionChain) -> Suspect:
    files = " ".join({frame.file for raised in report.chain for frame in raised.frames})
    root, frames = _root(report, files)
    name, message = root.name, root.message.strip()
    vague = bool(_VAGUE.search(message[:300]))
    if relayed := _RELAYED.search(message):
        message, frames, vague = relayed[1], [], True
    elif name == "TorchRuntimeError" and (inner := _IN_FAKE_CALL.search(message)):
        name, message = inner[1], inner[3]
    elif wrapper := _RAY_WRAPPER.fullmatch(name):
        name, message, vague = wrapper[1] or "RayTaskError", "", True
    elif vague and (ended := _SIGNALLED.search(" ".join(raised.message for raised in report.chain))):
        name, message, vague = ended[1], f"A subprocess {ended[0]}\n{message}", False
    aftermath = aftermath_of(Raised(name, message, root.line, root.frames), files)
    if report.native and name.startswith(("SIG", REJECTED)):
        aftermath = None
    weight = _weigh(report, files)
    if vague or report.quoted:
        weight = min(weight, Weight.HEARSAY)
    process = _process(report, root)
    cause = Cause(name, message, tuple(frames), process, _rank(root), root.line.number)
    return Suspect(cause, weight, aftermath, report)


def _root(report: ExceptionChain, files: str) -> tuple[Raised, list[Frame]]:
    """Return the exception that explains the chain, with the frames that led to it."""
    later, *earlier = reversed(_unwrapped(report.chain))
    root, frames = later, list(later.frames)
    for raised in earlier:
        if _explains(raised, root, later.link == "cause", files):
            # The frame that caught it begins its traceback, and is in the later one too.
            catcher = raised.frames[0].function if raised.frames else None
            depths = [depth for depth, frame in enumerate(frames) if frame.function == catcher]
            root, frames = raised, frames[: max(depths, default=len(frames))] + raised.frames
        elif not aftermath_of(root, files):
            break
        later = raised
    return root, frames


def _unwrapped(chain: list[Raised]) -> list[Raised]:
    """Put the remote exception, which Ray and subprocesses print inside their own, in the wrapper's place."""
    unwrapped: list[Raised] = []
    for raised in chain:
        if raised.link == "inner":
            wrapper = unwrapped.pop()
            raised = replace(raised, frames=(wrapper.frames + raised.frames)[-400:], link=wrapper.link)
        unwrapped.append(raised)
    return unwrapped


def _explains(earlier: Raised, later: Raised, declared_cause: bool, files: str) -> bool:
    earlier_aftermath, later_aftermath = aftermath_of(earlier, files), aftermath_of(later, files)
    if earlier_aftermath:
        # Whatever breaks while a process handles Ctrl-C or a dead peer is aftermath too.
        return not later_aftermath and bool(earlier.message or earlier.name == "KeyboardInterrupt")
    said = earlier.message.strip().partition("\n")[0]
    if earlier.name in ("CalledProcessError", "Empty", "Again", "StopIteration", "WouldBlock"):
        return False
    if later_aftermath:
        return later_aftermath is not Aftermath.UNREACHABLE and (declared_cause or bool(said))
    if declared_cause:
        return bool(said) or earlier.name == "AssertionError"
    # A handler that raises has usually put the problem in better words, unless it only repeats it.
    return len(said) >= 20 and said in later.message


def _was_refused(report: ExceptionChain) -> bool:
    return any(_REFUSED.match(raised.message) for raised in report.chain)


def _weigh(report: ExceptionChain, files: str) -> Weight:
    first, last = report.chain[0], report.chain[-1]
    if report.native:
        return Weight.FATAL
    functions = {frame.function for raised in report.chain for frame in raised.frames}
    just_before = report.lead_in.rpartition("\n")[2]
    # A wrapper that relays the engine's output may call all of it INFO; only vLLM's own INFO counts.
    calm = ("DEBUG", "INFO", "WARN", "WARNING") if first.line.logger else ("WARN", "WARNING")
    if first.line.level in calm or _IGNORED.search(just_before):
        return Weight.HARMLESS
    if functions & set(names.INSIDE_ENGINE) or _ANNOUNCED_FATAL.search(just_before):
        return Weight.FATAL
    if _was_refused(report) or _ANSWERS_REQUESTS.search(first.line.logger or ""):
        return Weight.HARMLESS
    if first.line.logger is None and last.frames and last.frames[0].function in _PROCESS_ENTRIES:
        in_thread = last.frames[0].file.endswith("threading.py")
        if not in_thread and last.link != "inner":
            return Weight.UNCAUGHT
    if _HANDLED.search(report.lead_in) or _SIDE_WORK.search(files) or functions & set(names.REQUEST_HANDLERS):
        return Weight.HARMLESS
    # The text may begin inside the traceback, after the frames and the words that would say more.
    if first.line.level == "ERROR" and _ENGINE_LOGGERS.search(first.line.logger or ""):
        return Weight.FATAL
    return Weight.UNCLEAR


def _process(report: ExceptionChain, root: Raised) -> str | None:
    for raised in report.chain:
        if actor := _RAY_ACTOR.search(raised.message[:500]):
            return actor[1]
    return root.line.writer.process


def _rank(root: Raised) -> int | None:
    writer = root.line.writer
    if writer.rank is not None:
        return writer.rank
    name = writer.process or ""
    # Under pipeline or data parallelism the name gives coordinates, and the rank would be a guess.
    found = None if re.search("[PD]P", name) else _RANK_IN_NAME.search(name)
    found = found or _RANK_IN_MESSAGE.search(root.message[:200])
    return int(found[1]) if found else None
