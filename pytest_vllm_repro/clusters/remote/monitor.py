"""Keeps asking each node how it is, and copies its workers' logs here before it can be lost."""

import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_vllm_repro.clusters.remote.connection import RayCallError, RayConnection, wait
from pytest_vllm_repro.clusters.remote.nodes import Node

_PAUSE_SECONDS = 1.0
_SILENCE_SECONDS = 20.0


class NodeMonitor:
    def __init__(
        self,
        connection: RayConnection,
        nodes: Sequence[Node],
        folder: Path,
        silence: float = _SILENCE_SECONDS,
    ) -> None:
        self._connection = connection
        self._nodes = nodes
        self._folder = folder
        self._silence = silence
        self._offsets: dict[str, dict[str, int]] = {node.id: {} for node in nodes}
        self._workers: dict[str, dict[str, dict[str, str] | None]] = {}
        self._asking = threading.Lock()
        self._over = threading.Event()
        self.lost: str | None = None
        (folder / "logs").mkdir()

    def start(self) -> None:
        threading.Thread(target=self._run, name="vllm-ray-monitor", daemon=True).start()

    def stop(self) -> None:
        self._over.set()

    def pid_file(self, node: Node) -> Path:
        """Return the file on that node in which the launcher lists each worker's pid and start time."""
        return self._folder / f"{node.ip}.pids"

    def roll_call(self) -> str | None:
        """Ask every node now. An engine can die of a lost node long before Ray gives that node up."""
        with self._asking:
            if self.lost or self._over.is_set():
                return self.lost
            deadline = time.monotonic() + self._silence
            asked = [
                self._connection.start(
                    "ask", node.id, "status", str(self.pid_file(node)), self._offsets[node.id]
                )
                for node in self._nodes
            ]
            for node, reply in zip(self._nodes, asked, strict=True):
                try:
                    status = wait(reply, max(1, round(deadline - time.monotonic())))
                except RayCallError as error:
                    if not self._over.is_set():
                        self.lost = self.lost or (
                            f"Ray node {node.ip} died or was cut off, which says nothing about vLLM "
                            f"({str(error).partition(':')[0]})"
                        )
                else:
                    self._workers[node.ip] = status["workers"]
                    self._keep_logs(node, status["logs"])
            return self.lost

    def workers(self) -> Iterator[tuple[str, dict[str, str] | None]]:
        """Yield each worker of the last roll call, with its `title` and `state` unless it has ended."""
        for ip, workers in list(self._workers.items()):
            for pid, process in workers.items():
                yield f"the Ray worker with pid {pid} on {ip}", process

    def logs(self) -> list[Path]:
        return sorted((self._folder / "logs").iterdir())

    def _keep_logs(self, node: Node, logs: dict[str, str]) -> None:
        offsets = self._offsets[node.id]
        for name, text in logs.items():
            with (self._folder / "logs" / f"{node.ip}-{Path(name).name}").open("ab") as copy:
                copy.write(text.encode("latin-1"))
            offsets[name] = offsets.get(name, 0) + len(text)

    def _run(self) -> None:
        try:
            while not self.roll_call() and not self._over.wait(_PAUSE_SECONDS):
                pass
        except OSError as error:
            if not self._over.is_set():
                self.lost = f"cannot keep the logs of the Ray workers: {error}"
