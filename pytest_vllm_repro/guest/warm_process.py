"""What it takes for a forked process to pass for one that was just started."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import importlib
import json
import os
import signal
import socket
import struct
import sys
import traceback

from . import procfs
from .journal import TOKEN_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from typing import Any

TOKEN_ROOM = " " * 120
"""A fork server's value for the tree's token. Its children write theirs over it."""

_PR_SET_CHILD_SUBREAPER = 36
_MOST_DESCRIPTORS = 250
_LENGTH = struct.Struct("I")
_libc = ctypes.CDLL(None)
_libc.getenv.restype = ctypes.c_void_p
_first_token = _libc.getenv(TOKEN_VARIABLE.encode())


class State:
    """The descriptors and signal handlers that the imports left."""

    def __init__(self, without: int) -> None:
        self.descriptors = {int(path.rpartition("/")[2]) for path in procfs.open_files(os.getpid())} - {
            without
        }
        watched = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD)
        self._handlers = {number: signal.getsignal(number) for number in watched}

    def restore(self) -> None:
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        close_all_but(self.descriptors)


def fork(child: Callable[[], object]) -> int:
    """Run a function in a child, which never returns into the code that forked it."""
    cores = os.sched_getaffinity(0)
    if pid := os.fork():
        return pid
    try:
        os.sched_setaffinity(0, cores)  # Intel's OpenMP pins every forked child to the first core.
        child()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def run_as_main(code: str) -> None:
    """Run code as `python -c` does, with the same traceback, status, exit handlers and wait for threads."""
    importlib.invalidate_caches()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()  # `random` does this by itself
    ctypes.pythonapi.Py_Exit(1 if ctypes.pythonapi.PyRun_SimpleString(code.encode()) else 0)


def module_runner(module: str) -> str:
    """Return the code for `python -m`."""
    return f"__import__('runpy')._run_module_as_main({module!r})"


def set_subreaper(on: bool) -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, int(on), 0, 0, 0)


def close_all_but(kept: set[int]) -> None:
    for number in set(map(int, procfs.listing("/proc/self/fd"))) - kept:
        with contextlib.suppress(OSError):
            os.close(number)


def place(descriptors: Mapping[int, int]) -> None:
    """Move each descriptor to the number that is its key."""
    above = max(descriptors) + 1
    copies = {number: fcntl.fcntl(source, fcntl.F_DUPFD, above) for number, source in descriptors.items()}
    for source in descriptors.values():
        os.close(source)
    for number, copy in copies.items():
        os.dup2(copy, number)
        os.close(copy)


def set_environment(env: Mapping[str, str]) -> None:
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)
    # /proc shows the variables that the parent started with, and orphans are found by this one.
    token = env.get(TOKEN_VARIABLE, "").encode()[: len(TOKEN_ROOM)].ljust(len(TOKEN_ROOM), b"\0")
    ctypes.memmove(_first_token, token, len(token))
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["tempdir"] = None


def prepare_for_titles() -> None:
    """Let setproctitle find the command line, which it can do only while nothing has changed that."""
    with contextlib.suppress(ImportError):
        importlib.import_module("setproctitle").getproctitle()


def show_command(words: Sequence[str]) -> None:
    """Replace the command line in /proc, as far as the parent's own has room."""
    start, end = map(int, procfs.read("/proc/self/stat").rpartition(b")")[2].split()[45:47])
    line = b"\0".join(map(os.fsencode, words))[: end - start - 1].ljust(end - start, b"\0")
    if start:
        ctypes.memmove(start, line, len(line))


def send(connection: socket.socket, message: object, descriptors: Sequence[int] = ()) -> None:
    data = json.dumps(message).encode()
    socket.send_fds(connection, [_LENGTH.pack(len(data))], descriptors)
    connection.sendall(data)


def receive(connection: socket.socket) -> tuple[Any, list[int]]:
    """Return a message and its descriptors, or raise EOFError if the other side has gone."""
    header, descriptors, _, _ = socket.recv_fds(connection, _LENGTH.size, _MOST_DESCRIPTORS)
    length = _LENGTH.unpack(header)[0] if header else 1
    data = b""
    while len(data) < length:
        part = connection.recv(length - len(data))
        if not part:
            for descriptor in descriptors:
                os.close(descriptor)
            raise EOFError
        data += part
    return json.loads(data), descriptors
