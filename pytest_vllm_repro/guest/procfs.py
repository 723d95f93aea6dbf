"""Processes, as /proc shows them. A process is a pid and a start time, because pids are reused."""

from __future__ import annotations

import contextlib
import os

SHM = "/dev/shm"
_PF_FORKNOEXEC = 0x40
_SPAWNED = "--multiprocessing-fork"  # marks a child of multiprocessing that has no title yet


class Stat:
    def __init__(self, text: bytes) -> None:
        head, _, tail = text.rpartition(b")")
        fields = tail.split()
        self.comm = head.partition(b"(")[2].decode(errors="replace")
        self.state = fields[0].decode()
        self.parent = int(fields[1])
        self.has_execed = not int(fields[6]) & _PF_FORKNOEXEC
        self.start = int(fields[19])
        # A zombie whose other threads are still exiting holds its memory and files.
        self.ended = self.state in "ZX" and int(fields[17]) <= 1
        self.status = int(fields[49]) if len(fields) > 49 else None


def read(path: str) -> bytes:
    """Return a file's bytes, or none if its process is gone or not ours."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def listing(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except OSError:
        return []


def pids() -> list[int]:
    return [int(name) for name in listing("/proc") if name.isdigit()]


def stat(pid: int) -> Stat | None:
    text = read(f"/proc/{pid}/stat")
    return Stat(text) if text else None


def is_running(pid: int, start: int) -> bool:
    now = stat(pid)
    return now is not None and now.start == start and not now.ended


def send(pid: int, start: int, number: int) -> None:
    if is_running(pid, start):
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def title(pid: int, comm: str) -> str | None:
    """Return a title such as "VLLM::EngineCore", but never the arguments, which can hold keys."""
    words = read(f"/proc/{pid}/cmdline").decode(errors="replace").split("\0")
    name = words[0].strip().rpartition("/")[2]
    if not name.startswith("python"):
        return name[:100] or None
    return f"{comm} {_SPAWNED}" if _SPAWNED in words else comm


def variable(pid: int, name: str) -> str:
    """Return a variable's value as it was when the process started."""
    environment = b"\0" + read(f"/proc/{pid}/environ")
    return environment.partition(f"\0{name}=".encode())[2].partition(b"\0")[0].decode(errors="replace")


def open_files(pid: int) -> dict[str, str]:
    """Return each descriptor's path in /proc, and its target."""
    targets = {}
    for name in listing(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            targets[f"/proc/{pid}/fd/{name}"] = os.readlink(f"/proc/{pid}/fd/{name}")
    return targets


def shm_entries() -> dict[int, str]:
    """Return the names in /dev/shm by inode."""
    try:
        with os.scandir(SHM) as entries:
            return {entry.inode(): entry.name for entry in entries}
    except OSError:
        return {}


def shm_device() -> int:
    """Return the device of /dev/shm. A container may have its own, with the same inode numbers."""
    try:
        return os.stat(SHM).st_dev
    except OSError:
        return 0


def shm_in_use(pid: int) -> set[int]:
    """Return the inodes in use, and not names, since a semaphore is mapped under one that is gone."""
    device, folder = shm_device(), os.path.realpath(SHM) + "/"
    column = f" {os.major(device):02x}:{os.minor(device):02x} ".encode()
    inodes = {int(rest.split(None, 1)[0]) for rest in read(f"/proc/{pid}/maps").split(column)[1:]}
    for link, target in open_files(pid).items():
        with contextlib.suppress(OSError):
            if target.startswith(folder) and (status := os.stat(link)).st_dev == device:
                inodes.add(status.st_ino)
    return inodes


def boot() -> str:
    return read("/proc/sys/kernel/random/boot_id").decode().strip()


def pid_namespace() -> str:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""
