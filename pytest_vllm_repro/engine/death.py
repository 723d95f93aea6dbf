"""Notices that an engine died, and works out why. Its exit status and `/health` both lie."""

from __future__ import annotations

import re
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_vllm_repro.engine.signs import Signs
from pytest_vllm_repro.engine.watched import Started, Workers
from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.logs.reader import Reading, read_log
from pytest_vllm_repro.verdict.faults import Fault, FaultKind, Phase

if TYPE_CHECKING:
    from pytest_vllm_repro.process.tree import Exit

BROKEN_SERVER_SECONDS = 3.0
"""The time for which `/health` has to answer 500 before the server counts as broken."""

_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_CHUNK = 1 << 22
_OVERLAP = 200
_QUIET_SECONDS = 0.1
_LONGEST_WAIT_FOR_CAUSE = 5.0


class DeathWatch:
    def __init__(self, signs: Signs, running: Started, cluster: Workers) -> None:
        self._signs = signs
        self._running = running
        self._cluster = cluster
        self._scanned = 0
        self._last_words: re.Match[bytes] | None = None
        self.healthy_until = 0
        """Whatever the log holds before this offset, the engine went on to generate after it."""

    def is_dead(self) -> bool:
        self._scan_log()
        return self._last_words is not None or self._first_exit() is not None

    def diagnose(self, phase: Phase) -> Fault:
        name, log = self._running.command.name, self._running.log
        reading = self._settled_reading()
        first = self._first_exit()
        stated = reading.cause or self._cause_in_last_words(first)
        if first is not None and self._came_from_outside(first, stated):
            summary = (
                f"{_describe(first, self._signs.root)}, and the log gives no reason: something outside "
                f"{name} ended it, such as the kernel's OOM killer or a job scheduler"
            )
            return Fault(FaultKind.INTERFERENCE, summary, phase, log=log)
        cause = stated or _fatal_signal(first)
        if cause is None or (phase == "serving" and (cause.process or "").startswith("EngineCore")):
            cause = self._cluster.worker_cause() or cause
        if cause is None and (killed := self._cluster.killed_worker()):
            return Fault(FaultKind.INTERFERENCE, killed, phase, log=log)
        if reading.rejected and cause:
            return Fault(
                FaultKind.REJECTED,
                f"{self._signs.title} rejected the command line: {cause.message}",
                phase,
                cause,
                log,
            )
        when = "at start-up" if phase == "start" else "while serving"
        why = cause or "its log names no cause" + (f"; {_describe(first, self._signs.root)}" if first else "")
        return Fault(
            FaultKind.CRASH,
            f"{name} died {when}: {why}",
            phase,
            cause,
            log,
            engine=name,
            reasons=reading.reasons,
        )

    def _cause_in_last_words(self, end: Exit | None) -> Cause | None:
        if not (self._signs.last_words_are_cause and (found := self._last_words)):
            return None
        line = found.string[found.string.rfind(b"\n", 0, found.start()) + 1 :].partition(b"\n")[0]
        signalled = _fatal_signal(end)
        return Cause(
            signalled.exception if signalled else "SystemExit", line.decode(errors="replace").strip()
        )

    def _first_exit(self) -> Exit | None:
        exits = self._running.tree.exits()
        return next((end for end in exits if end.root or self._signs.is_vital(end)), None)

    def _came_from_outside(self, first: Exit, cause: Cause | None) -> bool:
        if cause is None:
            return first.code in (None, 0) or -first.code in _OUTSIDE_SIGNALS
        # What the survivors of a kill raise is no cause, however much it looks like one.
        if first.code != -signal.SIGKILL:
            return False
        return (
            self._last_words is None
            or read_log(self._running.log, start=self.healthy_until, end=first.log_size).cause is None
        )

    def _scan_log(self) -> None:
        if self._last_words is not None or (pattern := self._signs.last_words) is None:
            return
        with self._running.log.open("rb") as file:
            while True:
                start = file.seek(max(0, self._scanned - _OVERLAP))
                chunk = file.read(_CHUNK)
                self._scanned = start + len(chunk)
                if found := pattern.search(chunk):
                    self._last_words = found
                if found or len(chunk) < _CHUNK:
                    return

    def _settled_reading(self) -> Reading:
        """Read the log once it is quiet, since the first sign of death can come before its traceback."""
        deadline = time.monotonic() + _LONGEST_WAIT_FOR_CAUSE
        read_at_size = -1
        while True:
            gone = any(end.root for end in self._running.tree.exits())
            size = self._running.log.stat().st_size
            time.sleep(_QUIET_SECONDS)
            out_of_time = gone or time.monotonic() > deadline
            if out_of_time or read_at_size != size == self._running.log.stat().st_size:
                read_at_size = size
                self._scan_log()
                reading = read_log(self._running.log, start=self.healthy_until)
                first = self._first_exit()
                if reading.cause or out_of_time or (first and first.code == -signal.SIGKILL):
                    return reading


def broken_server(log: Path) -> Fault:
    cause = read_log(log).cause
    summary = (
        f"the server answers 500 even on /health{f' ({cause})' if cause else ''}; "
        "this build's dependencies probably do not fit it, so reinstall it or pin them"
    )
    return Fault(FaultKind.INTERFERENCE, summary, "start", log=log)


def _fatal_signal(end: Exit | None) -> Cause | None:
    if end is None or end.code is None or end.code >= 0:
        return None
    return Cause(_signal_name(-end.code), signal.strsignal(-end.code) or "", process=end.name)


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _describe(end: Exit, root: str) -> str:
    who = f"{root if end.root else end.name} (pid {end.pid})"
    if end.code is None:
        return f"{who} vanished"
    return f"{who} got {_signal_name(-end.code)}" if end.code < 0 else f"{who} exited with status {end.code}"
