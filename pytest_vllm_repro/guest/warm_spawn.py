"""Gives a warm engine its `spawn` children without a new interpreter.

Forking them from the running server would hand them its sockets, locks and state, which is not what
vLLM does. So each process first forks a nursery: a copy of itself that has run nothing. A `spawn`
asks the nursery for a copy, which gets only what `spawn` passes on, and becomes the asker's child.
"""

from __future__ import annotations

import contextlib
import multiprocessing.util
import os
import resource
import signal
import socket
import subprocess
import sys
import threading

from . import warm_process as process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from .warm_imports import Preloaded

COLD_CHILD = "a child process starts cold"

_SPAWNED = "--multiprocessing-fork"
_INSPECTOR = "vllm.model_executor.models.registry"  # run to ask a model class what it supports
_spawn_cold = multiprocessing.util.spawnv_passfds
_popen_cold = vars(subprocess.Popen)["_execute_child"]


def open_nursery(loaded: Preloaded, without: Sequence[int] = ()) -> None:
    """Fork the nursery. It closes the pipes in `without`, which would hide this process's death."""
    nursery = _Nursery(loaded, without)

    def spawn(path: Any, args: Sequence[Any], passfds: Sequence[int]) -> int:
        words = [os.fsdecode(word) for word in args]
        # vLLM binds workers to NUMA nodes by putting a wrapper in the interpreter's place.
        if words[0] == sys.executable and words[-1] == _SPAWNED:
            descriptors = {number: number for number in (0, 1, 2, *map(int, passfds))}
            if pid := nursery.ask(words[-2], [_SPAWNED], descriptors, worker=True):
                return pid
        return _spawn_cold(path, args, passfds)

    def execute_child(popen: Any, *how: Any) -> None:
        args, env, pipes = how[0], how[6], how[10:16]
        if args == [sys.executable, "-m", _INSPECTOR] and env is None and -1 not in pipes:
            descriptors = {0: pipes[0], 1: pipes[3], 2: pipes[5]}
            if pid := nursery.ask(process.module_runner(_INSPECTOR), [], descriptors, worker=False):
                popen.pid, popen._child_created = pid, True
                popen._close_pipe_fds(*pipes)
                return
        _popen_cold(popen, *how)

    multiprocessing.util.spawnv_passfds = spawn
    subprocess.Popen._execute_child = execute_child  # type: ignore[attr-defined]


def inheritance() -> dict[str, Any]:
    """Return what a child would get from this process."""
    return {
        "env": dict(os.environ),
        "cwd": os.getcwd(),
        "cores": sorted(os.sched_getaffinity(0)),
        "most_files": resource.getrlimit(resource.RLIMIT_NOFILE),
    }


def why_cold(unheeded: Sequence[str]) -> str:
    return f"it needs {', '.join(unheeded)} when it imports vLLM"


class _Nursery:
    def __init__(self, loaded: Preloaded, without: Sequence[int]) -> None:
        self._loaded = loaded
        self._asker = os.getpid()
        self._asking = threading.Lock()
        self._socket, theirs = socket.socketpair()

        def nurse() -> None:
            self._socket.close()
            for descriptor in without:
                os.close(descriptor)
            _serve(theirs, loaded)

        process.fork(nurse)
        theirs.close()

    def ask(
        self, code: str, arguments: list[str], descriptors: dict[int, int], *, worker: bool
    ) -> int | None:
        """Return the pid of a new child that runs `code`, or None if that takes a new interpreter."""
        if os.getpid() != self._asker:
            return None
        if unheeded := self._loaded.too_late_for(os.environ, worker=worker):
            os.write(2, f"vllm-repro: {COLD_CHILD}: {why_cold(unheeded)}\n".encode())
            return None
        request = {"code": code, "arguments": arguments, "numbers": list(descriptors), **inheritance()}
        with self._asking:
            # The copy is orphaned on purpose. For that moment, orphans below this process fall to it.
            process.set_subreaper(True)
            try:
                process.send(self._socket, request, list(descriptors.values()))
                return int(process.receive(self._socket)[0])
            except (OSError, EOFError):
                return None
            finally:
                process.set_subreaper(False)


def _serve(asker: socket.socket, loaded: Preloaded) -> None:
    process.show_command(["vllm-repro-nursery"])
    on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request, descriptors = process.receive(asker)
            pid = _orphan(asker, request, descriptors, loaded, on_interrupt)
            for descriptor in descriptors:
                os.close(descriptor)
            process.send(asker, pid)


def _orphan(
    asker: socket.socket,
    request: dict[str, Any],
    descriptors: list[int],
    loaded: Preloaded,
    on_interrupt: Any,
) -> int:
    reader, writer = os.pipe()

    def child() -> None:
        asker.close()
        os.close(reader)
        os.close(writer)
        signal.signal(signal.SIGINT, on_interrupt)
        become_child(request, descriptors, loaded)

    go_between = process.fork(lambda: os.write(writer, b"%d" % process.fork(child)))
    os.close(writer)
    os.waitpid(go_between, 0)
    pid = os.read(reader, 32)
    os.close(reader)
    if not pid:
        raise EOFError  # The nursery ends, and the asker starts an interpreter.
    return int(pid)


def become_child(
    request: dict[str, Any], descriptors: list[int], loaded: Preloaded, held: Sequence[int] = ()
) -> None:
    """Take on what the request describes, and run its code. `held` descriptors close when it ends."""
    resource.setrlimit(resource.RLIMIT_NOFILE, request["most_files"])
    os.sched_setaffinity(0, request["cores"])
    os.chdir(request["cwd"])
    process.set_environment(request["env"])
    process.show_command([sys.executable, *request["arguments"]])
    process.place(dict(zip(request["numbers"], descriptors)))
    open_nursery(loaded, without=[number for number in (*request["numbers"], *held) if number > 2])
    sys.argv = ["-c", *request["arguments"]]
    process.run_as_main(request["code"])
