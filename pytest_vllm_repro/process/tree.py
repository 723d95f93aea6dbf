"""One process tree, an engine or a Ray node, under a supervisor that leaves nothing of it behind."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from pytest_vllm_repro.guest import procfs
from pytest_vllm_repro.guest.journal import TOKEN_VARIABLE, Journal
from pytest_vllm_repro.hardware.leases.lease import Lease
from pytest_vllm_repro.hardware.leases.recovery import survivor_env
from pytest_vllm_repro.process.stacks import collect_stacks
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import PACKAGE_DIR

TICK = 0.05
"""Seconds between two looks at a tree."""

_SUPERVISOR = "import sys; sys.path.append(sys.argv[1]); from guest.supervisor import main; main()"
_START_SECONDS = 60
_STOP_SECONDS = 30


@dataclass(frozen=True)
class Exit:
    pid: int
    name: str  # its latest title, as in "VLLM::EngineCore"; 15 letters of it if it died just after getting it
    root: bool
    code: int | None  # negative for a signal; None where the kernel does not tell
    log_size: int  # when the exit was seen
    at: float  # time.monotonic()
    fork: bool = False  # never seen under a name of its own: a helper before its exec, or a pool's worker


def scratch_dir(lease: Lease) -> Path:
    """Return a private folder, with a path short enough for Ray's sockets, that goes when the lease does."""
    try:
        folder = tempfile.mkdtemp(prefix="vr-", dir="/tmp")
        _new_journal(lease, folder, ()).save()
    except OSError as error:
        raise Blocked(f"cannot make a scratch folder: {error}") from error
    return Path(folder)


def cleanup_journal(lease: Lease, commands: Sequence[Sequence[str]]) -> Journal:
    """Return a journal whose commands run when it is swept, at the latest when the lease ends."""
    return _new_journal(lease, None, commands)


class ProcessTree:
    def __init__(
        self,
        argv: Sequence[str | Path],
        *,
        env: Mapping[str, str],
        log: Path,
        lease: Lease,
        scratch: Path | None,
        cwd: Path | None = None,
        cleanup: Sequence[Sequence[str]] = (),
    ) -> None:
        self._log = log.absolute()
        self._lease = lease
        self._journal = _new_journal(lease, str(scratch.absolute()) if scratch else None, cleanup)
        self._events = Path(self._journal.path).with_suffix(".events")
        self._read_up_to = 0
        self._watched_until = float("inf")
        self._exits: list[Exit] = []
        self._error: str | None = None
        self._reading = threading.Lock()
        self._stopping = threading.Lock()
        self._stopped = self._lost = False
        self._child: subprocess.Popen[bytes] | None = None
        self._supervisor = (0, 0)  # pid and start time
        self.pid = 0
        plan = {
            "argv": [str(word) for word in argv],
            # Without SPT_NOENV, vLLM's process titles wipe the token and a CI runner's own mark.
            "env": {**env, **_runner_mark(), "SPT_NOENV": "1", TOKEN_VARIABLE: self._journal.token},
            "cwd": str(cwd) if cwd else None,
            "log": str(self._log),
            "journal": self._journal.path,
            "events": str(self._events),
            "owners": _owners(),
        }
        lease.on_release.callback(self.stop)
        try:
            self._launch(plan)
        except BaseException:
            self.stop()
            raise

    def _start_supervisor(self, plan: dict[str, Any], descriptors: Sequence[int]) -> int:
        """Start a process that holds `descriptors` and runs `guest.supervisor`, and return its pid."""
        with self._log.open("ab") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _SUPERVISOR, str(PACKAGE_DIR)],
                stdin=subprocess.PIPE,  # The environment holds keys, so the plan stays off the disk.
                stdout=log,
                stderr=log,
                env=survivor_env(),
                pass_fds=descriptors,
                # A command can join our process group only from within our session.
                start_new_session="terminal" not in plan,
                process_group=0 if "terminal" in plan else None,
            )
        self._supervisor = _identity(self._child.pid)
        assert self._child.stdin
        with self._child.stdin as pipe:
            pipe.write(json.dumps(plan).encode())
        return self._child.pid

    def _launch(self, plan: dict[str, Any]) -> None:
        program = plan["argv"][0]
        try:
            self._journal.save()
            self._events.touch()
            self._supervisor = _identity(self._start_supervisor(plan, self._lease.descriptors))
        except OSError as error:
            raise Blocked(f"cannot start {program}: {error}") from error
        deadline = time.monotonic() + _START_SECONDS
        while True:
            waiting = procfs.is_running(*self._supervisor) and time.monotonic() < deadline
            self._read_events()
            if self.pid:
                return
            if self._error or not waiting:
                raise Blocked(
                    f"cannot start {program}: {self._error or f'its supervisor failed; see {self._log}'}"
                )
            time.sleep(0.005)

    @property
    def supervisor_lost(self) -> bool:
        """Whether the supervisor ended before `stop`, so that `exits` is no longer to be trusted."""
        if not self._stopped and not procfs.is_running(*self._supervisor):
            self._lost = not self._stopped
        return self._lost

    def exits(self) -> list[Exit]:
        """Return the exits of the root and every descendant, in order, up to `stop`."""
        self._read_events()
        return [end for end in self._exits if end.at < self._watched_until]

    def processes(self) -> list[psutil.Process]:
        """Return the living processes, oldest first."""
        found = []
        for pid in self._members():
            with contextlib.suppress(psutil.Error):
                found.append(psutil.Process(pid))
        return found

    def frozen(self) -> list[str]:
        """Return the names of processes that a signal has stopped."""
        states = {pid: procfs.stat(pid) for pid in self._members()}
        return [
            procfs.title(p, now.comm) or now.comm for p, now in states.items() if now and now.state == "T"
        ]

    def listens_on(self, port: int) -> bool:
        """Return whether this tree listens there, and nobody else does: vLLM sets SO_REUSEPORT."""
        tables = procfs.read("/proc/net/tcp") + procfs.read("/proc/net/tcp6")
        rows = (line.split() for line in tables.decode().splitlines() if f":{port:04X} " in line)
        listeners = {
            f"socket:[{row[9]}]" for row in rows if row[3] == "0A" and row[1].endswith(f":{port:04X}")
        }
        if not listeners:
            return False
        return listeners <= {target for pid in self._members() for target in procfs.open_files(pid).values()}

    def stacks(self, *others: "ProcessTree") -> str:
        """Return the stacks of this tree's processes, and of the other trees that it works with.

        Call it last: it may have to end processes to find out. `exits` leaves those out.
        """
        members = {pid: start for tree in (self, *others) for pid, start in tree._members().items()}
        began = time.monotonic()

        def before_abort() -> None:
            for tree in (self, *others):
                tree._watched_until = began

        return collect_stacks(members, before_abort)

    def stop(self) -> None:
        """Kill the tree, and return when nothing of it is left. A second call does nothing."""
        with self._stopping:
            if not self._stopped:
                self._lost = self.supervisor_lost
                self._stopped = True
            procfs.send(*self._supervisor, signal.SIGTERM)
            procfs.send(*self._supervisor, signal.SIGCONT)
            deadline = time.monotonic() + _STOP_SECONDS
            while procfs.is_running(*self._supervisor):
                if time.monotonic() > deadline:
                    self._lease.notes.append(
                        f"a process outlives SIGKILL; supervisor {self._supervisor[0]} waits for it"
                    )
                    self._supervisor = (0, 0)
                    return
                time.sleep(0.005)
            if self._child:
                self._child.poll()
            self._read_events()
            # A supervisor that finished has removed its journal.
            if journal := Journal.load(self._journal.path, trusted=True):
                journal.sweep(patience=_STOP_SECONDS)

    def _members(self) -> dict[int, int]:
        journal = Journal.load(self._journal.path, trusted=True)
        return journal.survivors() if journal else {}

    def _read_events(self) -> None:
        with self._reading, contextlib.suppress(FileNotFoundError), self._events.open("rb") as file:
            file.seek(self._read_up_to)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read_up_to += len(line)
                event = json.loads(line)
                if "started" in event:
                    self.pid = event["started"]
                elif "error" in event:
                    self._error = event["error"]
                else:
                    self._exits.append(Exit(**event))


def _new_journal(lease: Lease, scratch: str | None, cleanup: Sequence[Sequence[str]]) -> Journal:
    name = f"tree-{secrets.token_hex(4)}"
    commands = [[str(word) for word in command] for command in cleanup]
    return Journal(str(lease.folder / f"{name}.json"), f"{lease.folder.name}/{name}", scratch, commands)


def _identity(pid: int) -> tuple[int, int]:
    now = procfs.stat(pid)
    return (pid, now.start) if now else (0, 0)


def _owners() -> list[tuple[int, int]]:
    # An xdist worker lingers for many seconds after its controller is killed.
    is_worker = "PYTEST_XDIST_WORKER" in os.environ and "execnet" in sys.modules
    return [_identity(os.getpid()), *([_identity(os.getppid())] if is_worker else [])]


def _runner_mark() -> dict[str, str]:
    return {name: os.environ[name] for name in ["RUNNER_TRACKING_ID"] if name in os.environ}
