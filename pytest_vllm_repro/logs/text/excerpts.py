"""Cuts a log of any size down to the few megabytes that are worth parsing line by line."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import webencodings

BLOCK_BYTES = 64 * 1024

_BLOCKS_AT_EACH_END = 16
_BLOCKS_PER_CLUE = 2
# Parsing costs by the line, so a block with many is cut smaller. These begin a line, even without a newline.
_LINE_MARKS = ("\n", "\r", "pid=", 'File "', "Traceback (")
_MOST_LINES, _MOST_PIECES = 400, 16
# Each clue keeps its own first and last blocks, so that a flood of one cannot push out another.
# None has an underscore or a quote, which forums rewrite.
_CLUES = (
    "Traceback (most",
    "Error: ",
    ": error: ",
    "EngineCore failed",
    "a fatal error",
    "hit an exception",
    "WorkerProc failed",
    "Error executing method",
    "multiprocessing/process.py",
    "<module>",
    "handler failed",
    "Fatal Python error",
    "Segfault encountered",
    "Segmentation fault",
    "terminate called",
    "Watchdog caught",
    "Memory access fault",
    "Killed process",
    "OOMKilled",
    "died unexpectedly",
    "NCCL WARN",
    "Internal Server Error",
    "non-default args",
    "LLM engine (v",
    "startup complete",
    "generation throughput",
)


@dataclass(frozen=True)
class Excerpt:
    first_line: int
    text: str


def excerpts(chunks: Iterable[bytes], first_line: int = 1) -> Iterator[Excerpt]:
    """Yield both ends of the log, and what surrounds the first and last sightings of each clue, in order."""
    kept = _keep(_blocks(chunks, first_line))
    run: list[Excerpt] = []
    for index in sorted(kept):
        run.append(kept[index])
        if index + 1 not in kept:
            yield Excerpt(run[0].first_line, "".join(block.text for block in run))
            run = []


def _keep(blocks: Iterable[Excerpt]) -> dict[int, Excerpt]:
    kept: dict[int, Excerpt] = {}
    tail: deque[tuple[int, Excerpt]] = deque(maxlen=_BLOCKS_AT_EACH_END)
    sightings = dict.fromkeys(_CLUES, 0)
    latest: dict[str, deque[dict[int, Excerpt]]] = {clue: deque(maxlen=_BLOCKS_PER_CLUE) for clue in _CLUES}
    for index, (before, block, after) in enumerate(_with_neighbours(blocks)):
        if index < _BLOCKS_AT_EACH_END:
            kept[index] = block
        tail.append((index, block))
        around = {index + step: near for step, near in ((-1, before), (0, block), (1, after)) if near}
        text = block.text + after.text[:32] if after else block.text
        for clue in _CLUES:
            if clue in text:
                sightings[clue] += 1
                if sightings[clue] <= _BLOCKS_PER_CLUE:
                    kept.update(around)
                latest[clue].append(around)
    for around in chain.from_iterable(latest.values()):
        kept.update(around)
    return kept | dict(tail)


def _with_neighbours(blocks: Iterable[Excerpt]) -> Iterator[tuple[Excerpt | None, Excerpt, Excerpt | None]]:
    before = current = None
    for after in chain(blocks, [None]):
        if current is not None:
            yield before, current, after
        before, current = current, after


def _blocks(chunks: Iterable[bytes], line: int) -> Iterator[Excerpt]:
    texts, _ = webencodings.iter_decode(chunks, "utf-8")  # A byte order mark names another encoding.
    for text in texts:
        text = text.replace("\0", "")  # A NUL would hide a clue.
        pieces = min(1 + max(map(text.count, _LINE_MARKS)) // _MOST_LINES, _MOST_PIECES)
        size = len(text) // pieces + 1
        for start in range(0, len(text), size):
            yield Excerpt(line, piece := text[start : start + size])
            line += piece.count("\n")
