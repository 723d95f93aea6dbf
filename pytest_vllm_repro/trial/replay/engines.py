"""An engine of `repro.sh`, under the same watch as in pytest."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_vllm_repro.clusters import worker_signs
from pytest_vllm_repro.engine.serving import WatchedServer
from pytest_vllm_repro.engine.signs import signs_from_json
from pytest_vllm_repro.engine.watch import Conditions
from pytest_vllm_repro.guest.replay.player import Address, Reply, Step, send
from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.trial.replay.processes import SupervisedTree
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind, FirstFault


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


@dataclass(frozen=True)
class _Running:
    command: _CommandLine
    tree: SupervisedTree
    log: Path
    environment: Mapping[str, str]
    progress: Callable[[str], None]


class ReplayedEngine(WatchedServer):
    """A program that `repro.sh` has ready to start. `described` is its entry in `plan.json`."""

    running: _Running

    def __init__(
        self,
        name: str,
        described: Mapping[str, Any],
        folders: Folders,
        first: FirstFault,
        conditions: Conditions,
    ) -> None:
        signs, log = signs_from_json(described["signs"]), folders.logs / f"{name}.log"
        address = Address(described["port"], signs.model, described["headers"])
        with socket.socket() as probe:
            if signs.health_path and probe.connect_ex(("127.0.0.1", address.port)) == 0:
                taken = f"another program has port {address.port}; stop it, and run this again"
                raise EngineFault(Fault(FaultKind.INTERFERENCE, taken, "start"))
        print(f"Starting {name}; its log is {log}", flush=True)
        tree = SupervisedTree(folders.work, name, is_container=described["is_container"])
        tree.launch(conditions.start_seconds)
        command = _CommandLine(name, [str(folders.work / name), signs.model])
        running = _Running(command, tree, log, os.environ, lambda news: print(f"{name}: {news}", flush=True))
        self._evidence = folders.evidence
        self._waiting_since: dict[object, float] = {}
        super().__init__(
            signs, running, address, _RayNodes(folders.work, *described["cluster"]), first, conditions
        )

    @contextmanager
    def waiting(self) -> Iterator[object]:
        """Count a request as pending."""
        self._waiting_since[request := object()] = time.monotonic()
        try:
            yield request
        finally:
            del self._waiting_since[request]

    def _exchange(self, step: Step) -> Reply:
        with self.waiting() as request:

            def on_data() -> None:
                self._waiting_since[request] = time.monotonic()

            reply = send(step, self.address, self._evidence, on_data)
        if step.get("number"):
            print(" ".join(f"{step['method']} {step['path']}: {reply}".split()), flush=True)
        return reply

    def _pending_since(self) -> float | None:
        return min([*self._waiting_since.values()], default=None)
