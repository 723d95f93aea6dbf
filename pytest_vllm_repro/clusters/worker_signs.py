"""How a private Ray cluster's nodes and workers show their end. `repro.sh` runs this too."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_vllm_repro.facts.names import RAY_ACTORS, TITLE_PREFIX, WORKER_LOOP
from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.logs.reader import read_log

if TYPE_CHECKING:
    from pytest_vllm_repro.process.tree import Exit

VLLM_WORKER = re.compile("|".join([*RAY_ACTORS, TITLE_PREFIX]))

_NODE_SERVICE = re.compile(r"raylet|gcs_server")
_JUST_NOW_SECONDS = 5
_LAST_TRACEBACKS_BYTES = 1 << 16


def worker_logs(cluster_folder: Path) -> set[Path]:
    return set((cluster_folder / "session_latest" / "logs").glob("worker-*"))


def worker_cause(logs: Iterable[Path]) -> Cause | None:
    """Return a worker's error of a moment ago. Ray can forward it after the core has died of its effects."""
    for log in logs:
        if time.time() - log.stat().st_mtime < _JUST_NOW_SECONDS:
            cause = read_log(log, start=max(0, log.stat().st_size - _LAST_TRACEBACKS_BYTES)).cause
            if cause and any(frame.file.endswith(WORKER_LOOP) for frame in cause.frames):
                return cause
    return None


def killed_worker(exits: Iterable[Exit]) -> str | None:
    """Describe the first of vLLM's workers that was killed."""
    for end in exits:
        if VLLM_WORKER.search(end.name) and not end.fork and end.code in (None, -signal.SIGKILL):
            return f"the Ray worker {end.name} (pid {end.pid}) was killed, and no log gives a reason"
    return None


def lost_node(name: str, exits: Iterable[Exit], *, supervisor_lost: bool) -> str | None:
    """Describe the node's end, if one of its services or its supervisor has gone."""
    ended = [
        f"{end.name}, status {end.code}"
        for end in exits
        if end.root or (not end.fork and _NODE_SERVICE.search(end.name.partition(" ")[0]))
    ]
    if not (ended or supervisor_lost):
        return None
    return f"Ray node {name} died ({ended[0] if ended else 'its supervisor'}), which says nothing about vLLM"
