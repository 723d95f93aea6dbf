"""Trouble in which nothing dies: an engine that stops making progress, and requests that fail."""

import re
from collections import Counter, deque

from pytest_vllm_repro.facts import failures, lines
from pytest_vllm_repro.logs.text.lines import Line

_WAITS = re.compile(failures.WAITING)
_THROUGHPUT = re.compile(
    rf"{lines.PROMPT_THROUGHPUT}.{{0,40}}{lines.GENERATION_THROUGHPUT}(?:.{{0,20}}{lines.RUNNING_REQUESTS})?"
)
_REPLY = re.compile(r'"(POST|GET) (/[\w/.-]{0,80})\S* HTTP/[\d.]+"+ (\d{3})')
_MOVES_ON = re.compile(lines.START_MOVES_ON)
_COMPLAINS = re.compile(r"(?i)\b(?:error|exception|failed|denied)\b")
# vLLM says this calmly, and fails a little later for a reason that is harder to read.
_NO_PLATFORM = re.compile(failures.NO_PLATFORM)
_MOST_COMPLAINTS = 20
# One report without tokens can be a long prompt's.
_IDLE_REPORTS = 3
_MOST_ROUTES = 20


class Stalls:
    def __init__(self) -> None:
        self.waiting: str | None = None
        """The line that shows the engine waiting, unless it made progress afterwards."""
        self.failed_requests: Counter[str] = Counter()
        """By method, path and status."""
        self.refused_requests = 0
        self.complaints: deque[str] = deque(maxlen=_MOST_COMPLAINTS)
        self._idle_reports = 0

    def feed(self, line: Line) -> None:
        text = line.text[:500]
        if found := _THROUGHPUT.search(text):
            if found[1].strip("0.") or found[2].strip("0."):
                self._progressed()
            else:
                self._idle_reports = self._idle_reports + 1 if (found[3] or "").strip("0") else 0
                if self._idle_reports >= _IDLE_REPORTS:
                    self.waiting = self.waiting or text.strip()
        elif found := _REPLY.search(text):
            # A stream gets its 200 before its first token, so a reply is no proof of progress.
            route = f"{found[1]} {found[2]} {found[3]}"
            has_room = route in self.failed_requests or len(self.failed_requests) < _MOST_ROUTES
            if found[3].startswith("5") and has_room:
                self.failed_requests[route] += 1
            self.refused_requests += found[1] == "POST" and found[3].startswith("4")
        elif _WAITS.search(text):
            self.waiting = text.strip()
        elif _MOVES_ON.search(text):
            self._progressed()
        elif _complains(line, text):
            self.complaints.append(text.strip())

    def _progressed(self) -> None:
        self.complaints.clear()
        self.waiting, self._idle_reports = None, 0


def _complains(line: Line, text: str) -> bool:
    if line.level is None:
        return bool(_COMPLAINS.search(text))
    return line.level in ("ERROR", "CRITICAL") or bool(_NO_PLATFORM.match(text))
