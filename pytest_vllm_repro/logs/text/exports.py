"""Puts an exported or copied log back as the engine wrote it. An engine's own log never comes this way."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import pairwise

from pytest_vllm_repro.logs.text.excerpts import Excerpt
from pytest_vllm_repro.logs.text.lines import FRAME, has_prefix
from pytest_vllm_repro.logs.text.records import JSON_START, lines_of_export, lines_of_table
from pytest_vllm_repro.support.errors import BadInput

_TERMINAL_WIDTHS = range(40, 401)
_FULL_LINES_THAT_SHOW_A_WIDTH = 3
_STARTS_A_LINE = re.compile(rf"\s*(?:{FRAME}|Traceback \(|[\w.]+(?:Error|Exception)\b(?::|$)|```)")
_CUT_MESSAGE = re.compile(r"(?:Error|Exception): .*[\w ]\n ?[a-z]+(?:[ ,]|\.?$)")
_HEADS_A_STACK = re.compile(r"most recent call (?:last|first)|Segfault encountered")
_IS_A_FRAME = re.compile(r"File \W{1,6}.{0,500}, line \d")
_CLOCK = re.compile(r"(?:\d\d-\d\d[ T])?\d\d:\d\d:\d\d")


def restored(excerpts: Iterable[Excerpt], note: Callable[[str], None]) -> list[Excerpt]:
    """Return the restored log, with its lines counted afresh. `note` is told of each change."""
    parts = list(excerpts)
    if parts and JSON_START.match(parts[0].text.lstrip()):
        parts = [Excerpt(part.first_line, "\n".join(lines_of_export(part.text))) for part in parts]
        if not any(part.text for part in parts):
            raise BadInput("this is JSON, and none of its fields holds log lines; export the lines as text")
        note("JSON records")
    elif len(parts) == 1 and (lines := lines_of_table(parts[0].text)):
        parts = [Excerpt(1, "\n".join(lines))]
        note("CSV records")
    if _is_newest_first(parts):
        end = parts[-1].first_line + parts[-1].text.count("\n")
        parts = [_reversed(part, end) for part in reversed(parts)]
        note("newest line first")
    rejoined = [Excerpt(part.first_line, _unwrapped(part.text)) for part in parts]
    if rejoined != parts:
        note("wrapped by a terminal")
    return rejoined


def _reversed(part: Excerpt, end: int) -> Excerpt:
    lines = part.text.removesuffix("\n").split("\n")
    return Excerpt(end - part.first_line - part.text.count("\n") + 1, "\n".join(reversed(lines)) + "\n")


def _is_newest_first(parts: list[Excerpt]) -> bool:
    """Return whether the lines are reversed, going by the stacks' headings or else by the clock."""
    forwards = backwards = 0
    for part in parts:
        lines = ["", *filter(str.strip, part.text.split("\n")), ""]
        for before, line, after in zip(lines, lines[1:], lines[2:], strict=False):
            if heading := _HEADS_A_STACK.search(line):
                if _IS_A_FRAME.search(line[heading.end() :][:1000] + after[:1000]):
                    forwards += 1
                elif _IS_A_FRAME.search(before[:1000]):
                    backwards += 1
    if forwards or backwards:
        return backwards > forwards
    clocks = (_CLOCK.search(line, 0, 120) for part in parts for line in part.text.split("\n") if line)
    steps = Counter(a < b for a, b in pairwise(clock[0] for clock in clocks if clock) if a != b)
    return steps[False] > 3 * steps[True] + 1


def _unwrapped(text: str) -> str:
    lines = text.replace("\r\n", "\n").split("\n")
    lengths = Counter(map(len, set(lines)))
    width, longer, is_sure = max(lengths), 0, False
    for length in sorted(lengths, reverse=True):
        # A few longer lines can be the words around a paste.
        if lengths[length] >= max(_FULL_LINES_THAT_SHOW_A_WIDTH, 4 * longer):
            width, is_sure = length, True
            break
        longer += lengths[length]
    if width not in _TERMINAL_WIDTHS:
        return text
    breaks = {
        before for before, line in pairwise(lines) if _is_full(before, line, width) and has_prefix(before)
    }
    is_sure = is_sure or len(breaks) >= _FULL_LINES_THAT_SHOW_A_WIDTH
    whole = [[lines[0]]]
    for before, line in pairwise(lines):
        if _is_full(before, line, width) and _continues(whole[-1][0], before, line, width, is_sure):
            whole[-1].append(line if len(before) == width or before.endswith(" ") else f" {line}")
        else:
            whole.append([line])
    return "\n".join(map("".join, whole)) if len(whole) < len(lines) else text


def _is_full(before: str, line: str, width: int) -> bool:
    """Return whether a line reached the edge. Some programs break between words, and drop the space."""
    has_no_room = width // 4 <= len(before) <= width <= len(before) + len(line.partition(" ")[0])
    return has_no_room and bool(line) and not has_prefix(line)


def _continues(first: str, before: str, line: str, width: int, is_sure: bool) -> bool:
    """Return whether `line` goes on from `before`, the latest piece of a line that began with `first`."""
    if not is_sure:
        return len(before) == width and has_prefix(first) and bool(_CUT_MESSAGE.search(f"{first}\n{line}"))
    if has_prefix(first):
        return not line.startswith(("Traceback (", "```"))
    return (len(before) >= width - 1 or before.endswith(" ")) and not _STARTS_A_LINE.match(line)
