"""Turns text into the lines that were first printed, each with its prefixes read and removed."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from pytest_vllm_repro.logs.text.excerpts import Excerpt
from pytest_vllm_repro.logs.text.records import INNER_BREAK
from pytest_vllm_repro.logs.text.unmangle import unmangle

TRACEBACK = r"(?:Exception Group )?Traceback \(most recent call last\):?"
DIRECT_CAUSE = "The above exception was the direct cause of the following exception"
DURING_HANDLING = "During handling of the above exception, another exception occurred"
FRAME = r'File "(?P<file>[^"]{0,500})", line (?P<line>\d{1,9})(?:,? in\b ?(?P<function>[^\s("]{0,200}))?'
CLASS_ENDING = r"(?:Error|Exception|Interrupt|SystemExit|ExceptionGroup)"


class Writer(NamedTuple):
    """Who printed a line, as far as its prefixes say."""

    container: str | None = None
    process: str | None = None
    pid: str | None = None
    rank: int | None = None


class Line(NamedTuple):
    number: int
    order: int
    """Counts the lines as first printed; many share a number where newlines were lost."""
    text: str
    writer: Writer
    level: str | None = None
    logger: str | None = None
    """The `file:line` of the logging call. vLLM repeats it on every line of one message."""


_Origin = tuple[Writer, str | None, str | None]

_LEVEL = r"DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL"
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_ISO_TIME = rf"\d{{4}}[-/]\d\d[-/]\d\d[T ]{_CLOCK}(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_PROCESS = (
    r"\((?P<process>[A-Za-z][\w:.-]{0,60}(?: (?:rank=\d{1,5}|[TPD]P\w{1,20}))?)"
    r" pid=(?P<pid>\d{1,9})[^()]{0,60}\)"
)
# Viewers that strip colour codes can leave a stray mark inside the brackets.
_SOURCE = r"\[?(?P<logger>[\w./<>-]{1,120}:\d{1,6})[^\w\s]{0,2}?\]"
_VLLM_LOGGER = rf"(?P<level>{_LEVEL}) \d\d-\d\d {_CLOCK}(?: {_SOURCE})?"
_RANK = r"\[rank(?P<rank>\d{1,5})\]:"
# The first cell of a Markdown table is no container's name.
_COMPOSE = r"(?<!^\| )(?P<container>[A-Za-z][\w.-]{0,80}) {1,40}\|"
_JOURNAL = (
    rf"(?:[A-Z][a-z]{{2}} [ \d]?\d {_CLOCK}|{_ISO_TIME}) [\w.-]{{1,80}} [\w.@/-]{{1,80}}(?:\[\d{{1,9}}\])?:"
)
_POD = r"\[(?P<pod>pod/[\w./-]{1,200})\]"
_PREFIXES = (
    _PROCESS,
    _VLLM_LOGGER,
    _RANK,
    _COMPOSE,
    _POD,
    rf"{_ISO_TIME} std(?:out|err) [FP]",
    rf"(?!{_ISO_TIME} (?:{_LEVEL})\b){_JOURNAL}",
    rf"\[?{_ISO_TIME}\]?|\[{_CLOCK}\]|\[ {{0,8}}\d{{1,9}}\.\d{{6}}\]",
    # uvicorn, Ray and Python's default format
    rf"[ \t-]{{0,10}}\[?(?P<other_level>{_LEVEL})"
    rf"(?:\]|:(?:[\w.]{{1,60}}:)?| [\w.]{{1,60}}:\d{{1,6}} --| -| in \w+:|(?= [^\d\s]))",
    # glog, as torch uses it
    rf"\[?(?P<initial>[IWEF])(?:\d{{3,4}} {_CLOCK})?(?: {{1,6}}\d{{1,20}})?"
    rf" (?P<source>[\w./-]{{1,120}}\.\w{{1,3}}:\d{{1,6}})\]",
    # srun --label and mpirun --tag-output
    r"(?P<task> {0,4}\d{1,4}:(?= )|\[\d{1,5},\d{1,5}\]<std(?:out|err)>:)",
    # an exception group's margin, and a quoted reply
    r" {0,12}[|>](?: ?[|>])*+|(?: {1,12})\+(?= )",
)
_PREFIX = re.compile(r"(?: {0,8}(?=[(\[]|[A-Z]{4,8} \d))?(?:" + "|".join(_PREFIXES) + ") ?")
_LEVEL_BY_INITIAL = {"I": "INFO", "W": "WARNING", "E": "ERROR", "F": "CRITICAL"}


def _unnamed(*patterns: str) -> str:
    return re.sub(r"\(\?P<\w+>", "(?:", "|".join(patterns))


# These begin a line, so inside one they show that a newline was lost or two processes wrote at once.
_LINE_STARTS = _unnamed(_PROCESS, _VLLM_LOGGER, _RANK, TRACEBACK, FRAME, DIRECT_CAUSE, DURING_HANDLING)
_LINE_START = re.compile(rf"(?=[(\[CDEFITW])(?:{_LINE_STARTS})")
_LIKELY_LINE_START = re.compile(
    _LINE_STARTS
    + r"|(?<= )(?:"
    + _unnamed(
        r"[A-Za-z][\w.-]{0,80}(?:[-_]\d{1,3} {1,40}| {2,40})\| ",
        _POD,
        _JOURNAL,
        rf"\[?{_ISO_TIME}",
        rf"(?:{_LEVEL}): ",
        r"Exception ignored |Exception in thread |Task exception was never|Process [\w-]{1,40}: ",
        r"terminate called |what\(\): |Fatal Python error: |Current thread 0x|Thread 0x|Extension modules: ",
        r"[\w./-]{1,80}: line \d{1,6}: |python[\d.]{0,4}: /",
        r"!{7} Segfault|Memory access fault by|usage: |Exception raised from |frame #\d",
    )
    + ")"
)
_EXCEPTION_AFTER_FRAME = re.compile(
    r"(?<= )(?<!raise )(?<!except )(?<!from )(?:"
    rf"[\w.]{{0,120}}{CLASS_ENDING}(?:\(\w{{1,80}}\))?(?::(?= |$)| *$)"
    r"|(?:AssertionError|KeyboardInterrupt)(?= )"
    r"|(?!self\.)(?:[a-z_]\w{0,40}\.){1,8}[A-Z][a-z]\w{1,60}: )"
)
_FRAME = re.compile(rf"\s*{FRAME}")
_HEAD = re.compile(rf"(.{{0,200}}?[\s:|\]>])(?={_unnamed(_PROCESS, _VLLM_LOGGER, _RANK, TRACEBACK, FRAME)})")
_INNER_BREAKS = re.compile(rf"{INNER_BREAK}(?:[^{INNER_BREAK}]{{0,5}}{INNER_BREAK})*+")
_LINES_TO_LEARN_FROM = 300
_UNKNOWN_ORIGIN: _Origin = (Writer(), None, None)


def split_lines(excerpts: Iterable[Excerpt]) -> Iterator[Line]:
    order = count(1)
    for excerpt in excerpts:
        physical = unmangle(excerpt.text).split("\n")
        margin = _learn_margin(physical)
        short_lines = 0
        for number, text in enumerate(physical, excerpt.first_line):
            # Lines this short say nothing, and a flood of them would cost the most time.
            short_lines = short_lines + 1 if len(text) < len("Killed") else 0
            if short_lines > 2:
                continue
            for part in _INNER_BREAKS.split(text.rstrip(INNER_BREAK)):
                found = margin.match(part) if margin else None
                for content, origin in _split_joined(part, found.end() if found else 0):
                    yield Line(number, next(order), content, *origin)


def has_prefix(line: str) -> bool:
    """Return whether it begins as a process, a logger or a log service begins its lines."""
    found = _PREFIX.match(unmangle(line[:200]))
    return bool(found and (found.lastgroup or re.search(_CLOCK, found[0])))


def _learn_margin(lines: list[str]) -> re.Pattern[str] | None:
    """Return the shape of a prefix that no rule knows, from what often stands before a line's start."""
    shapes: Counter[str] = Counter()
    telling = [line for line in lines if 'File "' in line or "Traceback (" in line or "pid=" in line]
    for line in telling[-_LINES_TO_LEARN_FROM:]:
        head = _HEAD.match(line)
        if head and not _LINE_START.search(line, 0, head.end()) and not _LINE_START.match(line.lstrip()):
            margin = head[1].rstrip()
            if _read_prefixes(margin + " ", 0)[1] < len(margin) and "WARN" not in margin:
                parts = re.split(r"(\d+|\s+)", margin.lstrip())
                shapes["".join(_shape_of(part) for part in parts)] += 1
    common = [shape for shape, times in shapes.most_common(8) if times >= 2]
    return re.compile(rf"\s*+(?:{'|'.join(sorted(common, key=len, reverse=True))})\s?") if common else None


def _shape_of(part: str) -> str:
    return r"\d++" if part.isdecimal() else r"\s++" if part.isspace() else re.escape(part)


def _split_joined(text: str, position: int) -> Iterator[tuple[str, _Origin]]:
    starts = _LINE_START
    while True:
        origin, position = _read_prefixes(text, position)
        own_start = _OWN_START.match(text, position)
        search_from = own_start.end() if own_start else position
        following = starts.search(text, search_from)
        if following and starts is _LINE_START:
            starts = _LIKELY_LINE_START
            following = starts.search(text, search_from)
        content = text[position : following.start() if following else None].rstrip()
        frame = _FRAME.match(content)
        exception = frame and _EXCEPTION_AFTER_FRAME.search(content, frame.end())
        if exception:
            yield content[: exception.start()], origin
            content = content[exception.start() :] if exception[0].endswith((":", ": ")) else exception[0]
        yield content, origin
        if not following:
            return
        position = following.start()


_OWN_START = re.compile(rf"\s*(?:{_unnamed(TRACEBACK, FRAME)}|[\w.-]{{1,80}}|\S)")


def _read_prefixes(text: str, position: int) -> tuple[_Origin, int]:
    fields: dict[str, str] = {}
    while found := _PREFIX.match(text, position):
        if found.lastgroup:
            new = {name: value for name, value in found.groupdict().items() if value}
            # An empty line whose newline was lost: the next line's prefixes are not its own.
            if _starts_over(fields, new):
                fields = {}
            fields |= new
        position = found.end()
    if not fields:
        return _UNKNOWN_ORIGIN, position
    rank = fields.get("rank")
    writer = Writer(
        fields.get("container") or fields.get("pod") or fields.get("task"),
        fields.get("process"),
        fields.get("pid"),
        int(rank) if rank else None,
    )
    level = (
        fields.get("level") or fields.get("other_level") or _LEVEL_BY_INITIAL.get(fields.get("initial", ""))
    )
    return (writer, level, fields.get("logger") or fields.get("source")), position


def _starts_over(fields: dict[str, str], new: dict[str, str]) -> bool:
    return (("level" in fields or "other_level" in fields) and ("process" in new or "rank" in new)) or (
        "container" in fields and "container" in new
    )
