"""Gives a warm engine its Ray workers without a new interpreter.

A private cluster has a nursery of its own, which listens in the cluster's folder. A warm engine names
`deputy` as its job's interpreter. Ray's nodes run that for each worker, and it hands its arguments,
environment and streams to a copy of the nursery. Ray knows a worker by the pid that the worker reports.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import socket
import sys

from . import warm_process as process
from .warm_spawn import become_child, inheritance, why_cold

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .warm_imports import Preloaded

WORKER_MODULE = "ray._private.workers.default_worker"
COLD_REASONS = "cold-workers"

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_DEPUTY = "import sys; sys.path.append(sys.argv[1]); from guest.warm_ray import deputy; deputy(*sys.argv[2:])"
# A node's home is private for the head's sake alone, and the next two lead back to the caller's caches.
_AS_IN_THE_ENGINE = ("HOME", "XDG_CACHE_HOME", "TRITON_HOME", "PYTHONSAFEPATH")
# vLLM itself sets this in a worker that has already imported vLLM.
_SET_AFTER_IMPORT = "CUDA_VISIBLE_DEVICES"
# Workers are known by their titles. Ray's own setproctitle is loaded too late to find the command line.
# An older Ray has none of its own, and its worker module imports the usual one.
_TITLES = """\
import contextlib, sys
with contextlib.suppress(ImportError):
    import ray._raylet, setproctitle
    if not (hasattr(ray._raylet, "setproctitle") or "setproctitle" in vars(ray._private.worker)):
        sys.exit("vllm-repro: this Ray has no ray._raylet.setproctitle, so its workers cannot start warm")
    ray._raylet.setproctitle = setproctitle.setproctitle
"""


def _socket_path() -> str:
    return os.path.join(os.environ["RAY_TMPDIR"], "nursery")


def use_nursery() -> None:
    """Have Ray fork this engine's workers. An engine calls this before it joins its cluster."""
    if "RAY_TMPDIR" in os.environ and os.path.exists(path := _socket_path()):
        interpreter = shlex.join([sys.executable, "-I", "-S", "-c", _DEPUTY, _PACKAGE, path])
        job = {"runtime_env": {"py_executable": interpreter}}
        os.environ.setdefault("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(job))


def deputy(path: str, *arguments: str) -> None:
    """Stand in for a forked worker for as long as it lives, or else become a cold one."""
    connection = socket.socket(socket.AF_UNIX)
    why = "the cluster's nursery is gone"
    with contextlib.suppress(OSError, EOFError):
        connection.connect(path)
        process.send(connection, {"arguments": arguments, **inheritance()}, [0, 1, 2])
        why, _ = process.receive(connection)
    if why:
        with open(os.path.join(os.path.dirname(path), COLD_REASONS), "a") as reasons:
            reasons.write(f"a Ray worker starts cold: {why}\n")
        os.execv(sys.executable, [sys.executable, *arguments])
    connection.recv(1)


def serve_workers(loaded: Preloaded) -> None:
    process.show_command(["vllm-repro-nursery"])
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(_socket_path())
    listener.listen()
    while True:
        with listener.accept()[0] as connection, contextlib.suppress(OSError, EOFError):
            _answer(listener, connection, loaded)


def _answer(listener: socket.socket, connection: socket.socket, loaded: Preloaded) -> None:
    request: dict[str, Any]
    request, streams = process.receive(connection)
    env = {name: value for name, value in request["env"].items() if name not in _AS_IN_THE_ENGINE}
    env |= {name: os.environ[name] for name in _AS_IN_THE_ENGINE if name in os.environ}
    script, *arguments = request["arguments"]
    code = f"{_TITLES}\nsys.argv[0] = {script!r}\n{process.module_runner(WORKER_MODULE)}"
    request |= {
        "env": loaded.environment_for(env),
        "code": code,
        "arguments": arguments,
        "numbers": [0, 1, 2],
    }

    def worker() -> None:
        listener.close()
        os.setsid()  # A node ends a worker's whole process group.
        become_child(request, streams, loaded, held=[connection.fileno()])

    try:
        unheeded = [name for name in loaded.too_late_for_outsider(env) if name != _SET_AFTER_IMPORT]
        if not unheeded:
            # As an orphan it falls to the supervisor, which then learns how it ends.
            os.waitpid(process.fork(lambda: process.fork(worker)), 0)
        process.send(connection, unheeded and why_cold(unheeded))
    finally:
        for stream in streams:
            os.close(stream)
