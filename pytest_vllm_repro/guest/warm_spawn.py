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
import sys
import threading

from . import warm_process as process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from .warm_imports import Preloaded

_SPAWNED = "--multiprocessing-fork"
_exec_child = multiprocessing.util.spawnv_passfds


def open_nursery(loaded: Preloaded, without: Sequence[int] = ()) -> None:
    """A pipe that the nursery held too would hide this process's death: name those in `without`."""
    ours, theirs = socket.socketpair()
    asker, asking = os.getpid(), threading.Lock()

    def nurse() -> None:
        ours.close()
        for descriptor in without:
            os.close(descriptor)
        _serve(theirs, loaded)

    process.fork(nurse)
    theirs.close()

    def spawn(path: Any, args: Sequence[Any], passfds: Sequence[int]) -> int:
        words = [os.fsdecode(word) for word in args]
        # vLLM binds workers to NUMA nodes by putting a wrapper in the interpreter's place.
        if words[-1] == _SPAWNED and words[0] == sys.executable and os.getpid() == asker:
            with asking, contextlib.suppress(OSError, EOFError):
                return _ask(ours, words, passfds)
        return _exec_child(path, args, passfds)

    multiprocessing.util.spawnv_passfds = spawn  # type: ignore[assignment]


def _ask(nursery: socket.socket, words: list[str], passfds: Sequence[int]) -> int:
    numbers = sorted({0, 1, 2, *map(int, passfds)})
    request = {
        "words": words,
        "numbers": numbers,
        "env": dict(os.environ),
        "cwd": os.getcwd(),
        "cores": sorted(os.sched_getaffinity(0)),
        "most_files": resource.getrlimit(resource.RLIMIT_NOFILE),
    }
    # The copy is orphaned on purpose. For that moment, orphans below this process fall to it.
    process.set_subreaper(True)
    try:
        process.send(nursery, request, numbers)
        return int(process.receive(nursery)[0])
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
        _become_child(request, descriptors, loaded)

    go_between = process.fork(lambda: os.write(writer, b"%d" % process.fork(child)))
    os.close(writer)
    os.waitpid(go_between, 0)
    pid = os.read(reader, 32)
    os.close(reader)
    if not pid:
        raise EOFError  # The nursery ends, and the asker starts an interpreter.
    return int(pid)


def _become_child(request: dict[str, Any], descriptors: list[int], loaded: Preloaded) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, request["most_files"])
    os.sched_setaffinity(0, request["cores"])
    os.chdir(request["cwd"])
    process.set_environment(request["env"])
    process.show_command([request["words"][0], _SPAWNED])
    process.place(dict(zip(request["numbers"], descriptors)))
    open_nursery(loaded, without=[number for number in request["numbers"] if number > 2])
    sys.argv = ["-c", _SPAWNED]
    process.run_as_main(request["words"][-2])
