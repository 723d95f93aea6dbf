"""Warm starts: engines forked from a fork server that has already imported their build's vLLM."""

import functools
import json
import os
import re
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.guest.fork_server import LOG, SOCKET, WORKERS_SOCKET
from pytest_vllm_repro.guest.journal import TOKEN_VARIABLE
from pytest_vllm_repro.guest.warm_imports import SIMULATOR_STATE
from pytest_vllm_repro.guest.warm_process import TOKEN_ROOM, receive, send
from pytest_vllm_repro.guest.warm_ray import WORKER_MODULE
from pytest_vllm_repro.guest.warm_spawn import COLD_CHILD
from pytest_vllm_repro.process.tree import ProcessTree
from pytest_vllm_repro.process.warm.checkpoints import IDLE_MINUTES, resume_from_checkpoint
from pytest_vllm_repro.process.warm.modules import modules_for
from pytest_vllm_repro.process.warm.pool import ForkServerPool
from pytest_vllm_repro.support.paths import PACKAGE_DIR

# The engine must not find our folders on its path, nor our `guest` in place of one of its own.
_FORK_SERVER = (
    "import sys; sys.path.insert(0, sys.argv[1]); import guest.fork_server; del sys.path[0]; "
    "[sys.modules.pop(name) for name in list(sys.modules) if name.partition('.')[0] == 'guest']; "
    "globals().pop('guest').fork_server.main()"
)
_ROOM_FOR_TITLES = " " * 2000
_MOST_SERVERS = 4  # each holds about 1 GB
_TICK_SECONDS = 0.01
_START_UP_LOG_BYTES = 1 << 20


class NotWarm(Exception):
    """Why this engine has to start cold."""


class ForkServers:
    """Finds or loads the fork server for an engine."""

    def __init__(self, pool: ForkServerPool, timeout: float, progress: Callable[[str], None]) -> None:
        self.pool = pool
        self._timeout = timeout
        self._progress = progress
        self._asking = threading.Lock()
        self._guards: list[subprocess.Popen[bytes]] = []
        self._lost: dict[str, str] = {}

    def fork_supervisor(self, build: Build, plan: dict[str, Any], descriptors: Sequence[int]) -> int:
        """Fork a supervisor and return its pid, or raise NotWarm."""
        with self._asking:
            if build.id in self._lost:
                raise NotWarm(self._lost[build.id])
            if not self.pool.make_private():
                raise NotWarm(f"cannot make the private folder {self.pool.folder}")
            for server in self.pool.servers():
                if server.name.startswith(f"{build.id}-"):
                    try:
                        if supervisor := self._ask(server, plan, descriptors):
                            return supervisor
                    except (OSError, EOFError):
                        self.pool.retire([server])
            return self._ask_new_server(build, plan, descriptors)

    def _ask_new_server(self, build: Build, plan: dict[str, Any], descriptors: Sequence[int]) -> int:
        self.pool.retire(self.pool.servers()[_MOST_SERVERS - 1 :])
        self._progress(f"loading {build.spec.label} for warm starts")
        server = None
        try:
            server = self._load(build, plan["argv"][2], plan["env"])
            if supervisor := self._ask(server, plan, descriptors):
                return supervisor
            why = "refused the environment that it was loaded with"
        except TimeoutError:
            why = f"had not imported vLLM after {self._timeout:g} s"
        except (OSError, EOFError) as error:
            why = f"ended while it imported vLLM ({error!r})"
        self.pool.retire([server] if server else [])
        self._lost[build.id] = f"the fork server {why}"
        raise NotWarm(self._lost[build.id])

    def _load(self, build: Build, module: str, env: Mapping[str, str]) -> Path:
        """Start a fork server, and return once it listens. It answers when it has imported vLLM."""
        server = Path(tempfile.mkdtemp(prefix=f"{build.id}-", dir=self.pool.folder))
        env = {**env, "TMPDIR": str(server), TOKEN_VARIABLE: TOKEN_ROOM}
        env.pop(SIMULATOR_STATE, None)  # The fork server outlasts the lease that owns this folder.
        orders = {
            "folder": str(server),
            "owner": self.pool.owner,
            "env": env,
            "required": [] if module == WORKER_MODULE else [module],
            **modules_for(build, env),
        }
        spawn = functools.partial(self._spawn, build)
        if build.edit and resume_from_checkpoint(build.edit, orders, spawn, self._timeout):
            self._progress(
                f"keeping the imports before your edit for {IDLE_MINUTES} minutes, for the next run"
            )
        else:
            spawn(orders)
        return server

    def _spawn(self, build: Build, orders: dict[str, Any]) -> None:
        server = Path(orders["folder"])
        with (server / LOG).open("ab") as log:
            guard = subprocess.Popen(
                [build.python, "-c", _FORK_SERVER, PACKAGE_DIR, _ROOM_FOR_TITLES],
                stdin=subprocess.PIPE,  # The environment holds keys, so the orders stay off the disk.
                stdout=log,
                stderr=log,
                env=orders["env"],
                start_new_session=True,
            )
        self._guards = [*(guard for guard in self._guards if guard.poll() is None), guard]
        assert guard.stdin
        with guard.stdin as pipe:
            pipe.write(json.dumps(orders).encode())
        while not (server / SOCKET).exists() and guard.poll() is None:
            time.sleep(_TICK_SECONDS)

    def _ask(self, server: Path, plan: dict[str, Any], descriptors: Sequence[int]) -> int | None:
        """Return the new supervisor's pid, or None if the engine's environment needs another fork server."""
        is_for_workers = plan["argv"][2] == WORKER_MODULE
        if is_for_workers and not (server / WORKERS_SOCKET).exists():
            return None
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(self._timeout)
            connection.connect(str(server / (WORKERS_SOCKET if is_for_workers else SOCKET)))
            send(connection, {**plan, "cwd": plan["cwd"] or os.getcwd()}, descriptors)
            reply, _ = receive(connection)
        if "differs" in reply:
            return None
        os.utime(server / LOG)
        if "unfit" in reply:
            raise NotWarm(reply["unfit"])
        return int(reply["supervisor"])


def cold_children(log: Path) -> list[str]:
    """Return what a warm engine has said of the children that it could not fork."""
    with log.open(errors="replace") as file:
        return re.findall(f"vllm-repro: ({COLD_CHILD}: .*)", file.read(_START_UP_LOG_BYTES))


class WarmTree(ProcessTree):
    """Forked from a fork server if that can be faithful, and otherwise started cold, with `why_cold`."""

    def __init__(self, fork_servers: ForkServers, build: Build, argv: Sequence[str], **how: Any) -> None:
        self._fork_servers = fork_servers
        self._build = build
        self.why_cold: str | None = None
        super().__init__(argv, **how)

    def _start_supervisor(self, plan: dict[str, Any], descriptors: Sequence[int]) -> int:
        try:
            return self._fork_servers.fork_supervisor(self._build, plan, descriptors)
        except NotWarm as reason:
            self.why_cold = str(reason)
            return super()._start_supervisor(plan, descriptors)
