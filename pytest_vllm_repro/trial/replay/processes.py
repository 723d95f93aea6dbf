"""The processes that `repro.sh` starts. Each tree has the plugin's supervisor, which reports its exits."""

from __future__ import annotations

import json
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

from pytest_vllm_repro.guest import procfs, supervisor
from pytest_vllm_repro.guest.journal import TOKEN_VARIABLE, Journal
from pytest_vllm_repro.process.stacks import collect_stacks

if TYPE_CHECKING:
    from pytest_vllm_repro.process.tree import Exit

TICK = 0.05
_CONTAINER_STOP_SECONDS = 30


def supervise(work: str, logs: str, name: str, *argv: str) -> None:
    """Wait until it is this command's turn, and then run it for as long as `repro.sh` runs."""
    owner, base = os.getppid(), Path(work, name)
    started = procfs.stat(owner)
    assert started
    while not Path(f"{base}.go").exists():
        if not procfs.is_running(owner, started.start):
            return
        time.sleep(TICK)
    journal = Journal(f"{base}.journal", str(base), None, [])
    journal.save()
    Path(f"{base}.supervisor").write_text(str(os.getpid()))
    plan = {
        "argv": argv,
        "env": {**os.environ, "SPT_NOENV": "1", TOKEN_VARIABLE: journal.token},
        "cwd": None,
        "log": str(Path(logs, f"{name}.log")),
        "journal": journal.path,
        "events": f"{base}.events",
        "owners": [(owner, started.start)],
    }
    supervisor.supervise(plan, supervisor.spawn_root)


class SupervisedTree:
    """A tree that `supervise` runs, as a watch sees it."""

    def __init__(self, work: Path, name: str, *, is_container: bool = False) -> None:
        self._is_container = is_container
        self.name, self._base = name, work / name
        self._watched_until = float("inf")
        self._is_stopped = False

    def launch(self, patience: float) -> None:
        Path(f"{self._base}.go").touch()
        deadline = time.monotonic() + patience
        while not self._events() and time.monotonic() < deadline:
            time.sleep(TICK)
        if not self.pid:
            raise OSError(f"{self.name} could not be started: {self._events()}")

    @property
    def pid(self) -> int:
        return next((int(event["started"]) for event in self._events() if "started" in event), 0)

    @property
    def supervisor_lost(self) -> bool:
        return not (self._is_stopped or self._is_supervised())

    def exits(self) -> list[Exit]:
        ends = (event for event in self._events() if "pid" in event and event["at"] < self._watched_until)
        return [cast("Exit", SimpleNamespace(**end)) for end in ends]

    def processes(self) -> Sequence[Any]:
        return [SimpleNamespace(pid=pid) for pid in self._members()]

    def frozen(self) -> list[str]:
        return [now.comm for now in map(procfs.stat, self._members()) if now and now.state == "T"]

    def stacks(self, *others: SupervisedTree) -> str:
        began = time.monotonic()

        def before_abort() -> None:
            for tree in (self, *others):
                tree._watched_until = began

        members = {pid: start for tree in (self, *others) for pid, start in tree._members().items()}
        return collect_stacks(members, before_abort)

    def stop(self) -> None:
        """Return once the supervisor has ended the tree."""
        self._is_stopped = True
        if self._is_container and (start := self._members().get(self.pid)):
            # The client passes this signal on. Killing it would leave the container running.
            procfs.send(self.pid, start, signal.SIGTERM)
            deadline = time.monotonic() + _CONTAINER_STOP_SECONDS
            while procfs.is_running(self.pid, start) and time.monotonic() < deadline:
                time.sleep(TICK)
        if self._is_supervised():
            with suppress(ProcessLookupError):
                os.kill(self._supervisor(), signal.SIGTERM)
        while self._is_supervised():
            time.sleep(TICK)

    def _supervisor(self) -> int:
        return int(Path(f"{self._base}.supervisor").read_text())

    def _is_supervised(self) -> bool:
        now = procfs.stat(self._supervisor())
        return bool(now and not now.ended and now.parent == os.getppid())

    def _members(self) -> dict[int, int]:
        journal = Journal.load(f"{self._base}.journal", trusted=True)
        return journal.survivors() if journal else {}

    def _events(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in procfs.read(f"{self._base}.events").split(b"\n")[:-1]]
