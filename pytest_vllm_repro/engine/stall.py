"""Tells a hang from a long request. Progress is work on a request; log lines and CPU use are not."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pytest_vllm_repro.engine.vllm_signs import Progress

_ESTABLISHED = "01"


class StallWatch:
    def __init__(
        self,
        port: int,
        deadline: float,
        *,
        pending_since: Callable[[], float | None],
        read_progress: Callable[[float], Progress | None],
        start_probe: Callable[[], object],
    ) -> None:
        """`read_progress` takes a timeout, and raises OSError if the engine does not answer."""
        self._port = port
        self._deadline = deadline
        self._interval = min(2.0, deadline / 4)
        self._pending_since, self._read_progress = pending_since, read_progress
        self._start_probe = start_probe
        self._sampled_at = self._progress_at = time.monotonic()
        self._connected_since: dict[str, float] = {}
        self.best: Progress | None = None
        """The sample at which work had got furthest."""
        self.has_setbacks = False
        """Whether the engine has thrown work away since then, so that being busy gets it nowhere."""
        self.counts_tokens = True
        """Whether `/metrics` shows progress. With `--disable-log-stats` it does not."""

    def restart(self) -> None:
        """Count the deadline from now."""
        self._progress_at = time.monotonic()

    def is_stalled(self) -> bool:
        now = time.monotonic()
        if now - self._sampled_at < self._interval:
            return False
        self._sampled_at = now
        own, any_client = self._pending_since(), self._oldest_connection(now)
        waiting_since = own or any_client
        if waiting_since is None or now - waiting_since < self._interval:
            return False
        with suppress(OSError):
            self._sample(self._read_progress(max(self._interval, 1.0)))
        if now - max(waiting_since, self._progress_at) < self._deadline:
            return False
        if own is None:
            # A connection of the test's own client may be idle, so ask the engine for a token ourselves.
            self._progress_at = now
            self._start_probe()
        return own is not None

    def _sample(self, progress: Progress | None) -> None:
        self.counts_tokens, progress = progress is not None, progress or Progress(0)
        # A prefill that its client gave up on has raised the mark, and the next one starts from below it.
        is_new_request = (self._pending_since() or 0) > self._progress_at
        if self.best is None or progress.done > self.best.done or is_new_request:
            self.best, self._progress_at = progress, time.monotonic()
        self.has_setbacks = progress.setbacks > self.best.setbacks

    def _oldest_connection(self, now: float) -> float | None:
        listener = f":{self._port:04X}"
        rows = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines() if listener in line)
        peers = [row[2] for row in rows if row[1].endswith(listener) and row[3] == _ESTABLISHED]
        self._connected_since = {peer: self._connected_since.get(peer, now) for peer in peers}
        return min(self._connected_since.values(), default=None)
