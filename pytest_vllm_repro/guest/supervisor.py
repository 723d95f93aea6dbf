"""The parent of one process tree: it reports every exit, and ends the tree when pytest is gone.

The supervisor is a subreaper, so no descendant can leave the tree, not even by daemonising. It is
told to stop with SIGTERM. It holds the lease's locks, which it inherited, until it exits.

A plan is a dict: `journal` (a saved Journal's path), `events` (a file that gets one JSON line for
the start and for each exit), `log`, `owners` (pairs of pid and start time; the tree ends with any
of them), and what `start` needs: for `spawn_root`, `argv`, `env`, `cwd` and perhaps `terminal`
(the descriptors of the root's three `streams`, and the process `group` that it joins).
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import select
import signal
import struct
import sys
import time

from . import procfs
from .journal import Journal

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_TICK_SECONDS = 0.05
_LISTING_SECONDS = 0.5
_SHM_LOOKS = (0, 0.2, 1, 4)  # seconds after a new entry: its maker may not have mapped it yet
_PR_SET_CHILD_SUBREAPER = 36
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8


def main() -> None:
    supervise(json.loads(sys.stdin.buffer.read()), spawn_root)


def spawn_root(plan: dict[str, Any]) -> int:
    """Start the root, on a terminal or else in a session of its own, without the supervisor's descriptors."""
    for name in procfs.listing("/proc/self/fd"):
        with contextlib.suppress(OSError):
            os.set_inheritable(int(name), False)
    if plan["cwd"]:
        os.chdir(plan["cwd"])
    os.environ["PATH"] = plan["env"].get("PATH", os.defpath)
    placement: dict[str, Any]
    if terminal := plan.get("terminal"):
        streams = [(os.POSIX_SPAWN_DUP2, stream, at) for at, stream in enumerate(terminal["streams"])]
        placement = {"file_actions": streams, "setpgroup": terminal["group"]}
    else:
        to_log = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, plan["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        placement = {"file_actions": to_log, "setsid": True}
    placement |= {"setsigmask": (), "setsigdef": (signal.SIGPIPE, signal.SIGXFSZ)}
    return os.posix_spawnp(plan["argv"][0], plan["argv"], plan["env"], **placement)


def supervise(plan: dict[str, Any], start: Callable[[dict[str, Any]], int]) -> None:
    """Run `start`, which returns the pid of a child, and return when nothing of that tree is left."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    journal = Journal.load(plan["journal"], trusted=True)
    if journal is None:
        raise SystemExit(f"cannot read the journal {plan['journal']}")
    watch = _Watch(plan, journal)
    try:
        watch.run(start)
    finally:
        # A process stuck in a GPU driver can outlast SIGKILL, and then the lease must too.
        while not journal.sweep(patience=5, reaper=os.getpid()):
            time.sleep(1)
        _reap()


class _Watch:
    def __init__(self, plan: dict[str, Any], journal: Journal) -> None:
        self._plan = plan
        self._journal = journal
        self._stopping = False
        self._root = 0
        self._names: dict[int, tuple[str, str]] = {}  # the kernel's 15 letters, and the whole title
        self._forks: set[int] = set()  # still under their parent's name
        self._pidfds: dict[int, int] = {}
        self._poller = select.poll()
        self._judged: set[int] = set()
        self._newest_pid = b""
        self._next_listing = 0.0
        self._shm_seen = set(journal.shm_before)
        self._shm_looks: list[float] = []

    def run(self, start: Callable[[dict[str, Any]], int]) -> None:
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poller.register(wake, select.POLLIN)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit codes are thrown away.
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._stop)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        if not self._wanted():
            return
        self._judged = set(procfs.pids())
        try:
            self._root = start(self._plan)
        except (OSError, ValueError) as error:
            self._report(error=str(error))
            return
        self._discover()
        self._journal.save()
        self._report(started=self._root)
        while self._wanted():
            before = dict(self._journal.processes)
            self._discover()
            self._notice_exits()
            if self._notice_shm() or self._journal.processes != before:
                with contextlib.suppress(OSError):  # A full disk must not end the watch.
                    self._journal.save()
            self._poller.poll(_TICK_SECONDS * 1000)
            with contextlib.suppress(BlockingIOError):
                os.read(wake, 4096)

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _wanted(self) -> bool:
        return not self._stopping and all(procfs.is_running(*owner) for owner in self._plan["owners"])

    def _discover(self) -> None:
        newest = procfs.read("/proc/loadavg").rpartition(b" ")[2]
        if newest == self._newest_pid and time.monotonic() < self._next_listing:
            return  # Nothing on the host seems to have forked.
        self._newest_pid, self._next_listing = newest, time.monotonic() + _LISTING_SECONDS
        present = set(procfs.pids())
        fresh = {pid: now for pid in present - self._judged if (now := procfs.stat(pid))}
        self._judged = present
        members = self._journal.processes
        while born := [p for p, now in fresh.items() if now.parent in members or now.parent == os.getpid()]:
            for pid in born:
                self._adopt(pid, fresh.pop(pid))
        # One whose parent vanished under our eyes has a new parent by the next look.
        for pid, now in fresh.items():
            if now.parent and procfs.stat(now.parent) is None:
                self._judged.discard(pid)
                self._newest_pid = b""

    def _adopt(self, pid: int, now: procfs.Stat) -> None:
        self._journal.processes[pid] = now.start
        self._names[pid] = (now.comm, now.comm)
        if pid != self._root:
            self._forks.add(pid)
        with contextlib.suppress(OSError, AttributeError):  # Before Linux 5.3, exits wait for a tick.
            self._pidfds[pid] = os.pidfd_open(pid)
            self._poller.register(self._pidfds[pid], select.POLLIN)

    def _notice_exits(self) -> None:
        reaped = _reap()
        # Youngest first: of two deaths in one tick, the child's is more often the cause.
        for pid, start in reversed(list(self._journal.processes.items())):
            now = procfs.stat(pid)
            if now and now.start == start and not now.ended:
                if title := procfs.title(pid, now.comm):
                    self._names[pid] = (now.comm, title)
                    if pid in self._forks and self._is_own_name(pid, title, now):
                        self._forks.discard(pid)
                continue
            status = reaped.get(pid)
            comm, name = self._names.pop(pid)
            if now and now.start == start:
                status = now.status
                if now.has_execed and pid in self._forks:  # since the last look, so its old title is void
                    self._forks.discard(pid)
                    name = now.comm
                elif now.comm != comm:
                    name = now.comm
            if (pidfd := self._pidfds.pop(pid, None)) is not None:
                status = _status_from_pidfd(pidfd) if status is None else status
                self._poller.unregister(pidfd)
                os.close(pidfd)
            del self._journal.processes[pid]
            code = None if status is None else os.waitstatus_to_exitcode(status)
            end = {"pid": pid, "name": name, "root": pid == self._root, "fork": pid in self._forks}
            self._report(**end, code=code, log_size=self._log_size())
            self._forks.discard(pid)

    def _is_own_name(self, pid: int, title: str, now: procfs.Stat) -> bool:
        if now.has_execed:
            return True
        # An orphan may have its name from anyone. Theirs are read afresh, as they may have just changed.
        sources = [now.parent] if now.parent in self._names else self._names.keys() - {pid}
        return all(
            procfs.title(source, other.comm) not in (title, None)
            for source in sources
            if (other := procfs.stat(source))
        )

    def _notice_shm(self) -> bool:
        entries, now = set(procfs.shm_entries()), time.monotonic()
        if entries - self._shm_seen:
            self._shm_looks = [now + delay for delay in _SHM_LOOKS]
        self._shm_seen = entries
        if not self._shm_looks or self._shm_looks[0] > now:
            return False
        del self._shm_looks[0]
        return self._journal.claim_shm()

    def _log_size(self) -> int:
        try:
            return os.path.getsize(self._plan["log"])
        except OSError:
            return 0

    def _report(self, **event: object) -> None:
        # If this fails the supervisor ends the tree: an exit that nobody hears of could pass for health.
        with open(self._plan["events"], "a") as file:
            file.write(json.dumps({**event, "at": time.monotonic()}) + "\n")


def _reap() -> dict[int, int]:
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[child[0]] = child[1]
    return statuses


def _status_from_pidfd(pidfd: int) -> int | None:
    """Return the wait status of a process that its own parent has reaped, from Linux 6.15 on."""
    try:
        info = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, struct.pack("Q56x", _PIDFD_INFO_EXIT))
    except OSError:
        return None
    mask, status = struct.unpack("Q52xi", info)
    return int(status) if mask & _PIDFD_INFO_EXIT else None
