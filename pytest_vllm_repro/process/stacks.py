"""Where the processes of a hung tree are."""

import contextlib
import functools
import os
import resource
import shutil
import signal
import subprocess
import sysconfig
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pytest_vllm_repro.guest import procfs

_SECONDS = 5
_MOST_PROCESSES = 64
_MOST_BYTES = 200_000


def collect_stacks(members: dict[int, int], before_abort: Callable[[], None]) -> str:
    """Ask py-spy for the stacks. Where it may not attach, abort the process so that faulthandler speaks."""
    headings = {}
    for pid in list(members)[:_MOST_PROCESSES]:
        if now := procfs.stat(pid):
            wait = procfs.read(f"/proc/{pid}/wchan").decode().strip("0")
            state = f"state {now.state}" + (f", in {wait}" if wait else "")
            headings[pid] = f"== {procfs.title(pid, now.comm) or now.comm} (pid {pid}, {state})"
    pythons = [pid for pid in headings if _is_python(pid)]
    with ThreadPoolExecutor(4) as pool:
        stacks = dict(zip(pythons, pool.map(_py_spy, pythons), strict=True))
    if silent := [pid for pid in pythons if not stacks[pid] and _handles_abort(pid)]:
        before_abort()
        # All are stopped first, so that none moves on when its peer dies.
        for pid, start in members.items():
            procfs.send(pid, start, signal.SIGSTOP)
        for pid in silent:
            stacks[pid] = _abort(pid, members[pid])
    return "".join(
        f"{heading}\n{stacks.get(pid) or 'no Python stack'}\n\n" for pid, heading in headings.items()
    )


def peek_stacks(pids: Iterable[int]) -> str:
    """Return the stacks that py-spy can read, without disturbing any process."""
    with ThreadPoolExecutor(4) as pool:
        return "\n".join(filter(None, pool.map(_py_spy, filter(_is_python, pids))))


@functools.cache
def can_peek() -> bool:
    """Return whether py-spy may read a process that it did not start. By default Ubuntu lets only root."""
    return bool(_py_spy(os.getpid()))


def _is_python(pid: int) -> bool:
    try:
        return "python" in Path(f"/proc/{pid}/exe").readlink().name
    except OSError:
        return False


def _py_spy(pid: int) -> str:
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if not program:
        return ""
    try:
        command = [program, "dump", "--nonblocking", "--full-filenames", "--pid", str(pid)]
        dump = subprocess.run(command, capture_output=True, timeout=_SECONDS).stdout.decode(errors="replace")
    except (OSError, subprocess.SubprocessError):
        return ""
    # Its heading has the command line, which can hold keys.
    return dump[dump.index("\nThread ") :].strip() if "\nThread " in dump else ""


def _handles_abort(pid: int) -> bool:
    return bool(procfs.variable(pid, "PYTHONFAULTHANDLER"))


def _abort(pid: int, start: int) -> str:
    stderr = f"/proc/{pid}/fd/2"
    if not os.path.isfile(stderr):
        return ""
    with contextlib.suppress(OSError), open(stderr, "ab+", buffering=0) as output:
        resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
        output.write(f"\n[pytest-vllm-repro] aborting hung process {pid} to get its stack\n".encode())
        offset = output.tell()
        procfs.send(pid, start, signal.SIGABRT)
        procfs.send(pid, start, signal.SIGCONT)
        deadline = time.monotonic() + _SECONDS
        while procfs.is_running(pid, start) and time.monotonic() < deadline:
            time.sleep(0.01)
        return os.pread(output.fileno(), _MOST_BYTES, offset).decode(errors="replace").strip()
    return ""
