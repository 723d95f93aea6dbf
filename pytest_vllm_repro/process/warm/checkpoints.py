"""Keeps a checkout's imports, up to the first file that is being edited, from one run to the next."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_vllm_repro.builds.build import Edit, digest
from pytest_vllm_repro.guest.fork_server import LOG, SOCKET
from pytest_vllm_repro.guest.warm_process import receive, send
from pytest_vllm_repro.process.warm.pool import ForkServerPool
from pytest_vllm_repro.support.paths import cache_dir

IDLE_MINUTES = 10


def lasting_pool() -> ForkServerPool:
    return ForkServerPool(Path("/tmp", f"vr-edits-{digest(os.geteuid(), str(cache_dir()))}"), owner=None)


def resume_from_checkpoint(
    edit: Edit, orders: dict[str, Any], spawn: Callable[[dict[str, Any]], None], timeout: float
) -> bool:
    """Start the fork server that `orders` describe from a checkpoint, and return whether that worked.

    `spawn` starts a process with the given orders. A user has one checkpoint, so a new one ends the last.
    """
    pool = lasting_pool()
    if not edit.in_progress or orders["for_workers"] or not pool.make_private():
        return False
    edited = [
        name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in edit.in_progress
    ]
    orders = {**orders, "site": str(edit.site)}
    key = digest(edit.settled, edited, orders["required"], orders["optional"])
    kept = pool.servers()
    if any(checkpoint.name.startswith(key) and _ask(checkpoint, orders, timeout) for checkpoint in kept):
        return True
    pool.retire(kept)
    checkpoint = Path(tempfile.mkdtemp(prefix=f"{key}-", dir=pool.folder))
    own = {"folder": str(checkpoint), "env": {**orders["env"], "TMPDIR": str(checkpoint)}, "owner": None}
    spawn({**orders, **own, "edited": edited, "idle_seconds": IDLE_MINUTES * 60})
    return _ask(checkpoint, orders, timeout)


def _ask(checkpoint: Path, orders: dict[str, Any], timeout: float) -> bool:
    with contextlib.suppress(OSError, EOFError), socket.socket(socket.AF_UNIX) as connection:
        os.utime(checkpoint / LOG)
        connection.settimeout(timeout)
        connection.connect(str(checkpoint / SOCKET))
        send(connection, orders)
        return bool(receive(connection)[0]["resumed"])
    return False
