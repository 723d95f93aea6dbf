"""A process that has imported vLLM, and forks a supervisor and an engine for each request.

`main` reads its orders from standard input: `folder` (its own, for the socket and temporary files),
`owner` (a pid and start time), `env`, and the modules to import, `required` and `optional`. It first splits
off a guard, which ends it with its owner or when `retire` appears in the folder, and removes the folder.
Modules `for_workers` come first, and a copy that has only those answers for Ray's workers on its own socket.
With `edited`, `site` and `idle_seconds` in place of an owner, it becomes a checkpoint.

A request is a supervisor's plan, with the lease's descriptors. The reply is `{"supervisor": pid}`,
`{"differs": [variable, ...]}` if another fork server is needed, or `{"unfit": reason}` if none would do.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import socket
import sys
import time

from . import procfs, supervisor
from . import warm_process as process
from .warm_checkpoint import AFTER_ALL, Checkpoint
from .warm_imports import SCRIPT_RUNNER_DIR, Preloaded, preload
from .warm_ray import WORKER_MODULE, serve_workers, use_nursery
from .warm_spawn import open_nursery

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SOCKET, WORKERS_SOCKET, LOG, RETIRE = "socket", "workers", "log", "retire"
_TICK_SECONDS = 0.05


def main() -> None:
    orders = json.loads(sys.stdin.buffer.read())
    _split_off_guard(orders)
    folder, env, read, unfit = orders["folder"], orders["env"], set(), None
    for_workers = _listen(folder, WORKERS_SOCKET) if orders["for_workers"] else None
    listener = _listen(folder, SOCKET)
    process.prepare_for_titles()
    if "edited" in orders:
        _serve_from_checkpoint(orders, listener)
        return
    if for_workers:
        early = preload(env, [], orders["for_workers"], set())
        _split_off(for_workers, early, folder, without=listener)
        read, unfit = set(early.read), early.unfit
    _serve(listener, preload(env, orders["required"], orders["optional"], read, unfit), folder)


def _split_off_guard(orders: dict[str, Any]) -> None:
    """Only a child returns. This process stays behind as its guard."""
    process.set_subreaper(True)
    cores = os.sched_getaffinity(0)
    if child := os.fork():
        process.close_all_but({0, 1, 2})
        _guard(child, orders)
        os._exit(0)
    os.sched_setaffinity(0, cores)  # Intel's OpenMP pins every forked child to the first core.
    os.setsid()


def _serve_from_checkpoint(orders: dict[str, Any], listener: socket.socket) -> None:
    def begin(later: dict[str, Any]) -> socket.socket:
        log = shutil.copy(os.path.join(orders["folder"], LOG), later["folder"])
        process.place({number: os.open(log, os.O_WRONLY | os.O_APPEND) for number in (1, 2)})
        os.setsid()  # The checkpoint's guard ends its whole group.
        _split_off_guard(later)
        return _listen(later["folder"], SOCKET)

    checkpoint = Checkpoint(orders, listener, begin)
    sys.meta_path.insert(0, checkpoint)
    loaded = preload(orders["env"], orders["required"], [*orders["optional"], AFTER_ALL], checkpoint.read)
    sys.meta_path.remove(checkpoint)
    if checkpoint.has_resumed:
        _serve(checkpoint.listener, loaded, checkpoint.orders["folder"])


def _listen(folder: str, name: str) -> socket.socket:
    listener, path = socket.socket(socket.AF_UNIX), os.path.join(folder, name)
    listener.bind(f"{path}.new")
    listener.listen()
    os.rename(f"{path}.new", path)  # Whoever sees it can connect.
    return listener


def _split_off(listener: socket.socket, loaded: Preloaded, folder: str, without: socket.socket) -> None:
    """Fork a server for Ray's workers. Ray reads a worker's job as it loads, so this copy lacks Ray."""

    def serve() -> None:
        without.close()
        if "ray" in sys.modules:
            loaded.unfit = "importing vLLM's worker imports Ray, which a Ray worker must do for itself"
        _serve(listener, loaded, folder)

    process.fork(serve)
    listener.close()


def _is_wanted(orders: dict[str, Any]) -> bool:
    if orders["owner"]:
        return procfs.is_running(*orders["owner"])
    with contextlib.suppress(OSError):
        return bool(
            time.time() - os.path.getmtime(os.path.join(orders["folder"], LOG)) < orders["idle_seconds"]
        )
    return False


def _guard(parent: int, orders: dict[str, Any]) -> None:
    folder = orders["folder"]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        while _is_wanted(orders) and not os.path.exists(os.path.join(folder, RETIRE)):
            if os.waitid(os.P_PID, parent, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
            time.sleep(_TICK_SECONDS)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.kill(parent, signal.SIGKILL)
    with contextlib.suppress(OSError):
        os.killpg(parent, signal.SIGKILL)  # whatever an import was running
    # Supervisors end by themselves, and their engines may use the folder until then.
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    shutil.rmtree(folder, ignore_errors=True)
    if not _is_wanted(orders):
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(folder))


def _serve(listener: socket.socket, loaded: Preloaded, folder: str) -> None:
    state = process.State(without=listener.fileno())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as connection, contextlib.suppress(OSError, EOFError):
            plan, descriptors = process.receive(connection)
            try:
                reply = loaded.refusal(plan["env"])
                if reply is None:
                    reply = {"supervisor": _fork_supervisor(plan, descriptors, state, loaded, folder)}
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
            process.send(connection, reply)


def _fork_supervisor(
    plan: dict[str, Any], descriptors: list[int], state: process.State, loaded: Preloaded, folder: str
) -> int:
    def fork_engine(plan: dict[str, Any]) -> int:
        return process.fork(lambda: _become_engine(plan, state, loaded, folder))

    def supervise() -> None:
        os.setsid()
        process.close_all_but({*state.descriptors, *descriptors})
        log = os.open(plan["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        process.place({0: os.open(os.devnull, os.O_RDONLY), 1: log, 2: os.dup(log)})
        supervisor.supervise(plan, fork_engine)

    return process.fork(supervise)


def _become_engine(plan: dict[str, Any], state: process.State, loaded: Preloaded, folder: str) -> None:
    os.setsid()
    state.restore()
    os.chdir(plan["cwd"])
    process.set_environment(loaded.environment_for(plan["env"]))
    if SCRIPT_RUNNER_DIR in plan["env"].get("PYTHONPATH", ""):
        sys.path.append(SCRIPT_RUNNER_DIR)
    process.show_command(plan["argv"])
    # What the imports printed belongs in every engine's log.
    os.write(1, procfs.read(os.path.join(folder, LOG)))
    _, _, module, *arguments = plan["argv"]
    if module == WORKER_MODULE:
        serve_workers(loaded)
    use_nursery()
    open_nursery(loaded)
    sys.argv = ["-m", *arguments]
    process.run_as_main(process.module_runner(module))
