"""What counts as an error event and as garbage, for the plugin and for `repro.sh` alike."""

from __future__ import annotations

import json
import math
import random
import re
from collections.abc import Iterator, Mapping
from typing import Any

_LONGEST_EVENT = 1 << 16
# Every vocabulary has these ids, and few keep special tokens among them.
_ORDINARY_TOKENS = range(32, 127)
_SHORTEST_JUDGED = 12
_LONG_RUN = 32
_RULER_CHARACTERS = "-_=*.#~"
_UNDECODABLE = "\ufffd"


class EventScanner:
    """Counts server-sent events, and keeps the first that reports an error."""

    def __init__(self, data: bytes = b"") -> None:
        self.events = 0
        self.error = ""
        self.error_code: int | None = None
        self._unfinished = b""
        self.feed(data)

    def feed(self, data: bytes) -> None:
        lines, _, unfinished = (self._unfinished + data).rpartition(b"\n")
        self._unfinished = unfinished[:_LONGEST_EVENT]
        self.events += lines.startswith(b"data:") + lines.count(b"\ndata:")
        if not self.error and b'"error"' in lines:
            for line in re.findall(rb'(?m)^data:(.*"error".*)', lines):
                self._read_error(line.decode(errors="replace").strip())

    def _read_error(self, text: str) -> None:
        try:
            event = json.loads(text)
            error = event if "error" in (event.get("object"), event.get("type")) else event.get("error")
        except (ValueError, AttributeError):
            return
        if error and not self.error:
            code = error.get("code") if isinstance(error, dict) else None
            self.error = text[:_LONGEST_EVENT]
            self.error_code = code if isinstance(code, int) and 400 <= code <= 599 else 500


def event_data(stream: bytes) -> list[bytes]:
    return [line[5:].strip() for line in stream.splitlines() if line.startswith(b"data:")]


def metric_samples(page: str, name: str) -> list[float]:
    """Return the values of one Prometheus sample, one for each set of labels."""
    return [float(value) for value in re.findall(rf"(?m)^{re.escape(name)}(?:{{.*}})? (\S+)$", page)]


def answers(reply: Mapping[str, Any]) -> Iterator[str]:
    """Yield the texts of a completion or a chat reply, without white space."""
    for choice in reply["choices"]:
        message = choice.get("message") or {}
        # With a reasoning parser, an answer that never closes its thinking is all reasoning.
        parts = (choice.get("text"), *map(message.get, ("reasoning", "reasoning_content", "content")))
        yield from ("".join(part.split()) for part in parts if part)


def garbage_in(reply: Mapping[str, Any]) -> str | None:
    flaws = (f"the answer {flaw}: {text[-60:]!r}" for text in answers(reply) if (flaw := _flaw(text)))
    return next(flaws, None)


def _flaw(answer: str) -> str | None:
    if len(answer) < _SHORTEST_JUDGED:
        return None
    if answer.count(_UNDECODABLE) > len(answer) / 2:
        return "is mostly bytes that spell no character"
    long_and_no_ruler = len(answer) >= _LONG_RUN and answer[0] not in _RULER_CHARACTERS
    if len(set(answer)) == 1 and (answer[0] == "!" or long_and_no_ruler):
        return "is one character repeated"
    if answer.endswith("!" * _LONG_RUN):
        return "collapses into exclamation marks"
    return None


def arrivals(rate: float, count: int, input_tokens: int, seed: int) -> Iterator[tuple[float, list[int]]]:
    chance = random.Random(seed)
    at = 0.0
    for _ in range(count):
        yield at, chance.choices(_ORDINARY_TOKENS, k=input_tokens)
        at += chance.expovariate(1) / rate if math.isfinite(rate) else 0
