"""An engine of `repro.sh`, under the same watch as in pytest."""

import http.client
import os
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_vllm_repro.clusters import worker_signs
from pytest_vllm_repro.engine import vllm_signs
from pytest_vllm_repro.engine.death import BROKEN_SERVER_SECONDS, broken_server
from pytest_vllm_repro.engine.script_watch import ScriptWatch
from pytest_vllm_repro.engine.stall import StallWatch
from pytest_vllm_repro.engine.watch import Conditions, Watch
from pytest_vllm_repro.guest.replay.player import Address, Reply, Step, in_thread, send
from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.trial.replay.processes import TICK, SupervisedTree
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind, FirstFault, mute_fault


@dataclass(frozen=True)
class Folders:
    evidence: Path
    work: Path
    logs: Path


@dataclass(frozen=True)
class _CommandLine:
    name: str
    args: Sequence[str]


class _RayNodes:
    """An engine's private Ray cluster. Without one, or on the user's own, it has no nodes here."""

    def __init__(self, work: Path, name: str, nodes: Sequence[str]) -> None:
        self.nodes = len(nodes)
        self._folder, self._trees = work / name, [SupervisedTree(work, node) for node in nodes]

    def trees(self) -> list[SupervisedTree]:
        return self._trees

    def lost_node(self) -> str | None:
        losses = (
            worker_signs.lost_node(tree.name, tree.exits(), supervisor_lost=tree.supervisor_lost)
            for tree in self._trees
        )
        return next(filter(None, losses), None)

    def trouble(self) -> None:
        return None

    def lost_worker_since(self, moment: float) -> bool:
        return bool(self.killed_worker(moment))

    def killed_worker(self, since: float = 0) -> str | None:
        return worker_signs.killed_worker(
            end for tree in self._trees for end in tree.exits() if end.at > since
        )

    def worker_cause(self) -> Cause | None:
        return worker_signs.worker_cause(sorted(worker_signs.worker_logs(self._folder)))


class ReplayedEngine:
    """A server or a script. `described` is its entry in `plan.json`."""

    def __init__(
        self,
        name: str,
        described: Mapping[str, Any],
        folders: Folders,
        first: FirstFault,
        conditions: Conditions,
    ) -> None:
        self.described, self._folders, self._first_fault, self._conditions = (
            described,
            folders,
            first,
            conditions,
        )
        self.name, self.model, self.is_script = name, str(described["model"]), bool(described["is_script"])
        self.last_words = re.compile(described["last_words"].encode())
        self.is_vital = vllm_signs.is_vital_to_script if self.is_script else vllm_signs.is_vital
        self.command = _CommandLine(name, [str(folders.work / name), self.model])
        self.tree = SupervisedTree(folders.work, name, is_container=described["is_container"])
        self.log = folders.logs / f"{name}.log"
        self.environment, self.progress = os.environ, lambda news: print(f"{name}: {news}", flush=True)
        self.address = Address(described["port"], self.model, described["headers"])
        self.has_served = self.is_stopped = False
        self._waiting_since: dict[object, float] = {}

    def launch(self) -> None:
        """Start it and its watch. A script is also waited for."""
        if self.described["health"]:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.address.port)) == 0:
                    taken = f"another program has port {self.address.port}; stop it, and run this again"
                    raise EngineFault(Fault(FaultKind.INTERFERENCE, taken, "start"))
        print(f"Starting {self.name}; its log is {self.log}", flush=True)
        self.tree.launch(self._conditions.start_seconds)
        nodes = _RayNodes(self._folders.work, *self.described["cluster"])
        watch_type = ScriptWatch if self.is_script else Watch
        self.watch = watch_type(self, self, nodes, self._first_fault, self._conditions)
        if self.is_script:
            self.watch.wait_until_ended()
            self.has_served = True
            self.stop()

    def wait_until_serving(self) -> None:
        if self.has_served:
            return
        working_at, path = time.monotonic(), self.described["health"]
        while path and (status := self._status(path)) != 200:
            self.raise_any_fault()
            self.watch.show_progress()
            working_at = working_at if status == 500 else time.monotonic()
            if time.monotonic() - working_at > BROKEN_SERVER_SECONDS:
                raise EngineFault(broken_server(self.log))
            time.sleep(TICK)
        self.has_served = True
        self.watch.death.healthy_until = self.log.stat().st_size
        stall = StallWatch(
            self.address.port,
            self._conditions.hang_seconds,
            pending_since=lambda: min([*self._waiting_since.values()], default=None),
            read_progress=lambda timeout: vllm_signs.progress_in(self._get("/metrics", timeout)[1]),
            start_probe=lambda: [in_thread(self.send, probe) for probe in self.described["probes"][:1]],
        )
        self.watch.begin_serving(stall if path else None)

    @contextmanager
    def waiting(self) -> Iterator[object]:
        """Count a request as pending."""
        self._waiting_since[request := object()] = time.monotonic()
        try:
            yield request
        finally:
            del self._waiting_since[request]

    def send(self, step: Step) -> Reply:
        with self.waiting() as request:

            def on_data() -> None:
                self._waiting_since[request] = time.monotonic()

            return send(step, self.address, self._folders.evidence, on_data)

    def prove_alive(self) -> None:
        """Raise EngineFault unless it generates now. A pair's sides may not be asked, and have no probes."""
        if self.is_stopped or not self.has_served:
            return
        log_size, refusal = self.log.stat().st_size, None
        for probe in self.described["probes"]:
            if (reply := self.send(probe)).status == 200:
                self.watch.death.healthy_until, refusal = log_size, None
                break
            refusal = refusal or f"{reply.status} {reply.text[:300]}"
        time.sleep(1 if refusal or not self.described["probes"] else 0)  # A death takes a moment to show.
        self.watch.look()
        self.raise_any_fault()
        if refusal:
            raise EngineFault(mute_fault(self.name, refusal, self.log))

    def raise_any_fault(self) -> None:
        if fault := self._first_fault.fault:
            raise EngineFault(fault)

    def stop(self) -> None:
        self.is_stopped = True
        self.watch.end()
        self.tree.stop()

    def _status(self, path: str) -> int | None:
        with suppress(OSError):
            return self._get(path, 1)[0]
        return None

    def _get(self, path: str, timeout: float) -> tuple[int, str]:
        with closing(
            http.client.HTTPConnection("127.0.0.1", self.address.port, timeout=timeout)
        ) as connection:
            try:
                connection.request("GET", path, headers=dict(self.address.headers))
                reply = connection.getresponse()
                return reply.status, reply.read().decode(errors="replace")
            except http.client.HTTPException as error:
                raise ConnectionError from error
