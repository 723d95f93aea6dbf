"""Puts Python tracebacks back together from the lines of processes that wrote at the same time."""

import re
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from pytest_vllm_repro.logs.cause import Frame
from pytest_vllm_repro.logs.text.lines import (
    CLASS_ENDING,
    DIRECT_CAUSE,
    DURING_HANDLING,
    FRAME,
    TRACEBACK,
    Line,
    Writer,
)

MESSAGE_CHARS = 4000
_MOST_REPORTS = 4000
_MOST_STREAMS = 5000
_LONGEST_CHAIN = 20
_FRAMES = 200
_MESSAGE_LINES = 40
_UNPREFIXED_MESSAGE_LINES = 8

Link = Literal["cause", "context", "inner"]


@dataclass
class Raised:
    """One exception as it was printed."""

    name: str
    message: str
    line: Line
    frames: list[Frame] = field(default_factory=list)
    link: Link | None = None
    """How it relates to the one before: raised from it, while handling it, or carried inside it."""


@dataclass
class ExceptionChain:
    """One exception with those chained to it, in the order printed."""

    chain: list[Raised]
    lead_in: str = ""
    """What its process printed just before, such as `Exception ignored in`."""
    native: bool = False
    """Printed by C++, the kernel or a signal handler as a process died."""
    quoted: bool = False
    """Named inside a sentence."""
    began: int | None = None
    """The order of its `Traceback` line, unless that is cut off."""


def add_report(reports: list[ExceptionChain], report: ExceptionChain) -> None:
    """Append a report, giving up the middle of a flood."""
    if len(reports) >= _MOST_REPORTS:
        del reports[_MOST_REPORTS // 4 : -_MOST_REPORTS // 4]
    reports.append(report)


@dataclass
class _Stream:
    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=_FRAMES))
    open: bool = False
    lines_since_frame: int = 0
    lead_in: str = ""
    began: int | None = None
    last_frame: Line | None = None
    report: ExceptionChain | None = None
    link: Link | None = None
    message_lines_left: int = 0


_TRACEBACK = re.compile(TRACEBACK)
_FRAME = re.compile(FRAME)
_EXCEPTION = re.compile(
    r"(?P<module>(?:[A-Za-z_<][\w<>]{0,60}\.){0,12})(?P<name>[A-Za-z_]\w{0,80}(?:\([\w.]{1,80}\)(?=:))?)"
    r"(?::(?: +(?P<message>.*))?)?$"
)
_EXCEPTION_REPR = re.compile(rf"(?P<name>\w{{0,80}}{CLASS_ENDING})\((['\"])(?P<message>.*)\2\)$")
_CLASS_ENDING = re.compile(rf"{CLASS_ENDING}(?:\(.*\))?$")
_CAMEL_CASE = re.compile(r"_?[A-Z]+[a-z]+[A-Z]\w*$")
_CARRIES_ANOTHER = re.compile(r"RayTaskError|ActorDiedError|RayActorError|ExceptionGroup")
_ANNOUNCES_ANOTHER = re.compile(
    r"(?:in subprocess|following error|[Oo]riginal \w+|creation task.*|most recent call last\)):?\s*$"
)
_MODULE_OF_ERRORS = re.compile(r"[._](?:errors?|exceptions?|exc)\.$")
_ENDS_MESSAGE = re.compile(
    r"Process [\w:-]+:$|Exception (?:ignored|in thread|raised from)|Task exception|During handling|The above"
    r"|```|</|frame #\d|terminate called|Fatal Python|[+-]{5}|\S+:\d+: \w*Warning|Loading |Capturing "
    r"|\w+(?:-\d+)? exited with|\*\*\* SIG|!!!!|\S+[$#] "
)
_WRAPPERS = (
    "RuntimeError: Engine core initialization failed",
    "RuntimeError: Engine process failed to start",
    "RuntimeError: Worker failed with error '.",
    "RuntimeError: cancelled",
    "Exception: WorkerProc initialization failed",
    *("EngineDeadError", "RayTaskError", "ActorDiedError", "KeyboardInterrupt"),
)
_KEY_THEN_OTHER_TEXT = re.compile(r"""'[^'\\]*'(?=\s|"$)""")
_REPEATED = re.compile(r" ?\[repeated \d+x across cluster\].*")


class TracebackCollector:
    def __init__(self) -> None:
        self.reports: list[ExceptionChain] = []
        self.cut_off = False
        self.unfinished: list[ExceptionChain] = []
        """Tracebacks that never reached their exception, which therefore has no name."""
        self._last_order = 0
        self._streams: dict[tuple[Writer, str | None, str | None], _Stream] = {}
        self._latest: dict[Writer, _Stream] = {}
        self._recent: dict[Writer, deque[str]] = {}

    def finish(self) -> None:
        """Call after the last line. What the end of the text cut short is not taken for an exception."""
        self.unfinished = list(filter(None, map(_unfinished, self._streams.values())))
        self.cut_off = bool(self.unfinished)
        last = self.reports[-1].chain[-1] if self.reports else None
        if last and last.line.order == self._last_order and len(self.reports[-1].chain) == 1:
            said = f"{last.name}: {last.message}".removesuffix(": ")
            half_a_name = (
                not last.message and not _CLASS_ENDING.search(last.name) and ":" not in last.line.text
            )
            if half_a_name or any(wrapper.startswith(said) and wrapper != said for wrapper in _WRAPPERS):
                self.reports.pop()
                self.cut_off = True

    def feed(self, line: Line) -> None:
        if len(self._streams) > _MOST_STREAMS:
            self._streams, self._latest, self._recent = {}, {}, {}
        key = (line.writer, line.level, line.logger)
        stream = self._streams.get(key) or self._streams.setdefault(key, _Stream())
        latest = self._latest.get(line.writer, stream)
        if latest is not stream:
            latest.message_lines_left = 0
        self._latest[line.writer] = stream
        text = line.text.strip()
        if text:
            self._last_order = line.order
        if "[repeated " in text:
            text = _REPEATED.sub("", text)

        if text.startswith((DIRECT_CAUSE, DURING_HANDLING)):
            stream.link = "cause" if text.startswith(DIRECT_CAUSE) else "context"
            stream.message_lines_left = 0
        elif _TRACEBACK.match(text):
            self._begin(stream, line)
        elif frame := _FRAME.match(text):
            if not stream.open:
                self._begin(stream, line)
            stream.frames.append(Frame(frame["file"], int(frame["line"]), frame["function"] or "<module>"))
            stream.lines_since_frame, stream.last_frame = 0, line
        elif raised := _exception(line, text, stream):
            self._end(stream, raised)
        else:
            self._other(stream, line, text)

    def _begin(self, stream: _Stream, line: Line) -> None:
        if stream.link is None and stream.report and stream.message_lines_left:
            last = stream.report.chain[-1]
            if _CARRIES_ANOTHER.match(last.name) or _ANNOUNCES_ANOTHER.search(last.message[-300:]):
                stream.link = "inner"
        if stream.link is None or stream.report is None:
            stream.lead_in = "\n".join(self._recent.get(line.writer, ()))
        stream.began = line.order if _TRACEBACK.search(line.text) else None
        self._recent.pop(line.writer, None)
        stream.frames.clear()
        stream.open, stream.lines_since_frame, stream.message_lines_left = True, 0, 0

    def _end(self, stream: _Stream, raised: Raised) -> None:
        if not stream.open:
            self._begin(stream, raised.line)
        raised.frames = list(stream.frames)
        if stream.link and stream.report and len(stream.report.chain) < _LONGEST_CHAIN:
            raised.link = stream.link
            stream.report.chain.append(raised)
        else:
            stream.report = ExceptionChain([raised], stream.lead_in, began=stream.began)
            add_report(self.reports, stream.report)
        stream.open, stream.link = False, None
        # A KeyError's message is a repr, which has one line.
        one_line = raised.name in ("KeyError", "KeyboardInterrupt")
        if one_line and (key := _KEY_THEN_OTHER_TEXT.match(raised.message)):
            raised.message = key[0]
        prefixed = raised.line.logger or raised.line.writer.pid or raised.line.writer.rank is not None
        stream.message_lines_left = (
            0 if one_line else _MESSAGE_LINES if prefixed else _UNPREFIXED_MESSAGE_LINES
        )

    def _other(self, stream: _Stream, line: Line, text: str) -> None:
        announces = bool(_ENDS_MESSAGE.match(text))
        if stream.open and not announces:
            stream.lines_since_frame += 1
            stream.open = stream.lines_since_frame < _MESSAGE_LINES
            return
        stream.open = False
        if stream.message_lines_left and stream.report:
            last = stream.report.chain[-1]
            carries = bool(_CARRIES_ANOTHER.match(last.name))
            unsure = not (line.logger or line.writer.pid or carries)
            if (announces and not carries) or (unsure and (line.level or (not text and last.message))):
                stream.message_lines_left = 0
            else:
                stream.message_lines_left -= 1
                last.message = f"{last.message}\n{text}"[:MESSAGE_CHARS]
        if text:
            self._recent.setdefault(line.writer, deque(maxlen=2)).append(text[:300])


def _unfinished(stream: _Stream) -> ExceptionChain | None:
    if not (stream.open and stream.frames and stream.last_frame):
        return None
    earlier = stream.report.chain if stream.link and stream.report else []
    nameless = Raised("", "", stream.last_frame, list(stream.frames))
    return ExceptionChain([*earlier, nameless], stream.lead_in, began=stream.began)


def _exception(line: Line, text: str, stream: _Stream) -> Raised | None:
    found = _EXCEPTION.match(text)
    if found is None:
        # The V0 engine's client logs the repr of what killed the engine.
        found = _EXCEPTION_REPR.match(text) if line.level == "ERROR" and not stream.open else None
    elif not _names_exception(found, line, stream):
        return None
    return found and Raised(found["name"], (found["message"] or "")[:MESSAGE_CHARS], line)


def _names_exception(found: re.Match[str], line: Line, stream: _Stream) -> bool:
    module, name, message = found.group("module", "name", "message")
    is_error_class = _CLASS_ENDING.search(name) or (_MODULE_OF_ERRORS.search(module) and name[0].isupper())
    if is_error_class and (name != "Error" or module):
        if stream.open:
            return True
        if stream.report and stream.message_lines_left:
            if name.startswith("nccl"):
                return False
            # torch.compile's errors quote the exception that they wrap.
            last = stream.report.chain[-1]
            if last.message.rstrip().endswith(":") and not _ANNOUNCES_ANOTHER.search(last.message[-300:]):
                return False
        return bool(message or module) or name in ("KeyboardInterrupt", "AssertionError", "MemoryError")
    # Any other name counts only where a traceback is waiting for one, and a line of source would not fit.
    if not (stream.open and stream.frames) or line.text.startswith("    ") or module.startswith("self."):
        return False
    if module:
        return module[0] in "_abcdefghijklmnopqrstuvwxyz" and bool(
            re.match(r"_?[A-Z]+[a-z]|\w*error$|timeout$", name)
        )
    return stream.lines_since_frame > 0 and bool(_CAMEL_CASE.match(name)) and name != "NoneType"
