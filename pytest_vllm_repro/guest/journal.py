"""What one process tree owns, kept on disk so that someone else can clean up if its supervisor is killed."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time

from . import procfs

TOKEN_VARIABLE = "PYTEST_VLLM_REPRO_TREE"
_CLEANUP_SECONDS = 30
# OpenMP writes `<this><pid>_<uid>` and closes it, so only its name tells whose it is.
_OPENMP_NOTE = "__KMP_REGISTERED_LIB_"


def write_json(path: str, data: object) -> None:
    """Write a file whole or not at all, readable by every user."""
    with open(path + ".new", "w") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(json.dumps(data))
    os.replace(path + ".new", path)


class Journal:
    def __init__(self, path: str, token: str, scratch: str | None, cleanup: list[list[str]]) -> None:
        self.path = path
        self.token = token  # "<lease>/<tree>", in the environment of the tree's processes
        self.scratch = scratch
        self.cleanup = cleanup
        self.place = [procfs.boot(), procfs.pid_namespace()]  # where the pids mean something
        self.shm_device = procfs.shm_device()
        self.processes: dict[int, int] = {}  # pid -> start time
        self.shm_before = set(procfs.shm_entries())
        self.shm: dict[int, str] = {}  # inode -> name

    @classmethod
    def load(cls, path: str, *, trusted: bool) -> Journal | None:
        """Read a journal. With `trusted`, take only one that nobody but this user can have written."""
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                status = os.fstat(file.fileno())
                if trusted and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
                    return None
                data = json.load(file)
            journal = cls(path, data["token"], data["scratch"], data["cleanup"])
            if data["place"] == journal.place:
                journal.processes = {int(pid): int(start) for pid, start in data["processes"]}
            if (data["place"][0], data.get("shm_device")) == (procfs.boot(), journal.shm_device):
                journal.shm_before, journal.shm = set(data["shm_before"]), dict(data["shm"])
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return journal

    def save(self) -> None:
        sets = {"shm": list(self.shm.items()), "shm_before": sorted(self.shm_before)}
        write_json(self.path, {**vars(self), **sets, "processes": list(self.processes.items())})

    def survivors(self) -> dict[int, int]:
        return {pid: start for pid, start in self.processes.items() if procfs.is_running(pid, start)}

    def claim_shm(self) -> bool:
        """Note the entries of /dev/shm that are newer than the tree and in its use.

        Return True on a change.
        """
        entries = procfs.shm_entries()
        unclaimed = entries.keys() - self.shm_before - self.shm.keys()
        known = self.shm
        self.shm = {inode: entries[inode] for inode in known if inode in entries}  # Names can change.
        for pid in self.survivors() if unclaimed else ():
            self.shm.update((inode, entries[inode]) for inode in unclaimed & procfs.shm_in_use(pid))
        for inode in unclaimed:
            owner = entries[inode].removeprefix(_OPENMP_NOTE).partition("_")[0]
            if entries[inode].startswith(_OPENMP_NOTE) and owner in map(str, self.processes):
                self.shm[inode] = entries[inode]
        return self.shm != known

    def sweep(self, patience: float, reaper: int | None = None) -> bool:
        """End the tree and remove what it leaves. Return False if a process has not died in time.

        Every child of `reaper` belongs to the tree.
        """
        deadline = time.monotonic() + patience
        while self._freeze(reaper):
            self.claim_shm()
            with contextlib.suppress(OSError):
                self.save()
            for pid, start in self.processes.items():
                procfs.send(pid, start, signal.SIGKILL)
            while self.survivors():
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.005)
        self._run_cleanup()
        self._remove_shm()
        if self.scratch:
            _remove_own(self.scratch)
        with contextlib.suppress(OSError):
            os.unlink(self.path)
        return True

    def _freeze(self, reaper: int | None) -> bool:
        """Stop the whole tree, so that nothing forks or creates files behind our back."""
        self.processes = self.survivors()
        frozen: set[int] = set()
        while True:
            for pid in self.processes.keys() - frozen:
                procfs.send(pid, self.processes[pid], signal.SIGSTOP)
                frozen.add(pid)
            for pid in sorted(set(procfs.pids()) - frozen - {os.getpid()}):
                now = procfs.stat(pid)
                if now is None or now.ended:
                    continue
                if reaper is None:
                    ours = now.parent in self.processes or procfs.variable(pid, TOKEN_VARIABLE) == self.token
                else:
                    ours = now.parent in self.processes or now.parent == reaper
                if ours:
                    self.processes[pid] = now.start
            if len(frozen) == len(self.processes):
                return bool(frozen)

    def _run_cleanup(self) -> None:
        for command in self.cleanup:
            import subprocess  # slow to import, and seldom needed

            with contextlib.suppress(OSError, subprocess.SubprocessError):
                null = subprocess.DEVNULL
                subprocess.run(command, stdin=null, stdout=null, stderr=null, timeout=_CLEANUP_SECONDS)

    def _remove_shm(self) -> None:
        left = dict(procfs.shm_entries().items() & self.shm.items())
        lease = self.token.partition("/")[0]
        for pid in procfs.pids() if left else ():
            # An entry that a stranger uses may be the stranger's. The lease's other trees are no strangers.
            shared = left.keys() & procfs.shm_in_use(pid)
            if shared and procfs.variable(pid, TOKEN_VARIABLE).partition("/")[0] != lease:
                left = {inode: name for inode, name in left.items() if inode not in shared}
        for name in left.values():
            _remove_own(os.path.join(procfs.SHM, name))


def _remove_own(path: str) -> None:
    with contextlib.suppress(OSError):
        if os.lstat(path).st_uid != os.geteuid():
            return
        if os.path.isdir(path):
            import shutil  # slow to import

            shutil.rmtree(path, ignore_errors=True)
        else:
            os.unlink(path)
