"""From a log, as an engine wrote it or as someone pasted it, to the root cause."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal

from pytest_vllm_repro.logs.blame import Timeline, blame, phase_of
from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.logs.excerpts import BLOCK_BYTES, excerpts
from pytest_vllm_repro.logs.lines import split_lines
from pytest_vllm_repro.logs.native import NativeCollector
from pytest_vllm_repro.logs.suspects import suspect_from
from pytest_vllm_repro.logs.tracebacks import TracebackCollector


@dataclass(frozen=True)
class Reading:
    cause: Cause | None = None
    """None when the text holds only aftermath, or no failure at all."""
    rejected: bool = False
    """argparse refused the command line; the cause is then a `SystemExit` with its message."""
    phase: Literal["start", "serving"] | None = None
    version: str | None = None
    model: str | None = None
    options: dict[str, object] = field(default_factory=dict)


def read_log(path: Path, *, start: int = 0, end: int | None = None) -> Reading:
    """Read bytes `start` to `end` of a log of any size, in bounded memory."""
    with path.open("rb") as file:
        first_line = 1 + sum(chunk.count(b"\n") for chunk in chunks_of(file, start))
        return read_chunks(chunks_of(file, None if end is None else max(end - start, 0)), first_line)


def read_text(text: str) -> Reading:
    data = text.encode(errors="replace")
    return read_chunks(data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES))


def chunks_of(file: BinaryIO, size: int | None = None) -> Iterator[bytes]:
    while chunk := file.read(BLOCK_BYTES if size is None else min(BLOCK_BYTES, size)):
        size = None if size is None else size - len(chunk)
        yield chunk


def read_chunks(chunks: Iterable[bytes], first_line: int = 1) -> Reading:
    tracebacks, native, timeline = TracebackCollector(), NativeCollector(), Timeline()
    for excerpt in excerpts(chunks, first_line):
        for line in split_lines(excerpt):
            tracebacks.feed(line)
            native.feed(line)
            timeline.feed(line)
    suspects = sorted(map(suspect_from, tracebacks.reports + native.reports), key=lambda s: s.line)
    blamed = blame(suspects, timeline)
    return Reading(blamed and blamed.cause, bool(blamed and blamed.rejected), phase_of(blamed, timeline))
