"""Pauses a fork server's imports just before the first module that is being edited.

The paused process outlives its run. For each later fork server it forks, and the child goes on importing from
the newest edit. Up to the pause, a new interpreter would have run the very same code.

A request is a fork server's orders. The reply says whether a child has `resumed` with them.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys

from . import warm_process as process
from .warm_imports import Preloaded, differences, unsafe_to_fork

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable
    from typing import Any

AFTER_ALL = "vllm_repro_has_imported_everything"
"""No module has this name. Importing it last pauses a server that has met no edited module."""


class Checkpoint:
    """An import hook. `begin` makes this process the fork server of some orders, and returns its socket."""

    def __init__(
        self,
        orders: dict[str, Any],
        listener: socket.socket,
        begin: Callable[[dict[str, Any]], socket.socket],
    ) -> None:
        self.orders, self.listener, self.has_resumed = orders, listener, False
        self.read: set[str] = set()
        self._files: dict[str, int | None] = {}
        self._begin, self._env, self._site = begin, orders["env"], orders["site"]
        self._edited = {*orders["edited"], AFTER_ALL}

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name in self._edited and not self.has_resumed:
            if unsafe_to_fork():
                os._exit(0)
            self._wait_for_orders()

    def _wait_for_orders(self) -> None:
        sys.stdout.flush()
        self._files = _loaded_files(self._site)
        handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        cores, paused = os.sched_getaffinity(0), self.listener
        while not self.has_resumed:
            with paused.accept()[0] as connection, contextlib.suppress(OSError, EOFError):
                orders, _ = process.receive(connection)
                if not self._suits(orders):
                    process.send(connection, {"resumed": False})
                elif not os.fork():
                    try:
                        paused.close()
                        os.sched_setaffinity(0, cores)
                        signal.signal(signal.SIGCHLD, handler)
                        self._resume(orders, connection)
                    finally:
                        if not self.has_resumed:
                            os._exit(1)

    def _suits(self, orders: dict[str, Any]) -> bool:
        path = orders["env"]["PYTHONPATH"].replace(orders["site"], self._site)
        refusal = Preloaded(self._env, {}, self.read, None).refusal({**orders["env"], "PYTHONPATH": path})
        is_current = all(_changed_at(path) == at for path, at in self._files.items())
        return not refusal and is_current and os.path.isdir(self._site)

    def _resume(self, orders: dict[str, Any], connection: socket.socket) -> None:
        self.listener = self._begin(orders)
        for name in differences(self._env, orders["env"]):
            if name in orders["env"]:
                self._env[name] = os.environ[name] = orders["env"][name]
            else:
                del self._env[name], os.environ[name]
        _move_imports(self._site, orders["site"])
        process.send(connection, {"resumed": True})
        self.orders, self.has_resumed = orders, True


def _loaded_files(site: str) -> dict[str, int | None]:
    """Return when each loaded file outside vLLM was last changed. This package's own files count too."""
    here = os.path.dirname(__file__)
    paths = [os.path.join(here, name) for name in os.listdir(here) if name.endswith(".py")]
    # Reading a lazy module's attributes in the usual way would load it.
    modules = (module for module in list(sys.modules.values()) if issubclass(type(module), type(sys)))
    paths += (object.__getattribute__(module, "__dict__").get("__file__") for module in modules)
    return {path: _changed_at(path) for path in paths if isinstance(path, str) and not path.startswith(site)}


def _changed_at(path: str) -> int | None:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return None


def _move_imports(old: str, new: str) -> None:
    """Have vLLM's packages find their further modules in another copy."""
    sys.path[:] = [new if entry == old else entry for entry in sys.path]
    for name, module in list(sys.modules.items()):
        own = vars(module) if name.partition(".")[0] == "vllm" else {}
        if isinstance(own.get("__path__"), list):
            own["__path__"][:] = [entry.replace(old, new, 1) for entry in own["__path__"]]
        if own.get("__file__"):
            own["__file__"] = own["__file__"].replace(old, new, 1)
