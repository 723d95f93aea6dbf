"""The first process of a container. It says who and where it is, and then keeps a tree or runs a probe.

Its standard input ends when pytest does, so no container waits for a pytest that was killed.
"""

from __future__ import annotations

import json
import os
import sys
import threading

from . import procfs


def place() -> list[str]:
    """Return a value that is equal for processes that share a kernel, their pids and their loopback."""
    return [procfs.boot(), procfs.pid_namespace(), os.readlink("/proc/self/ns/net")]


def main() -> None:
    del sys.argv[:2]
    print(json.dumps({"pid": os.getpid(), "python": sys.executable, "place": place()}), flush=True)
    if sys.argv[0] == "supervise":
        from .supervisor import spawn_root, supervise

        if plan := sys.stdin.buffer.readline():
            supervise(json.loads(plan), spawn_root)
    elif sys.argv[0] == "probe":
        from . import probe

        # A `vllm` folder in the image's working directory must not stand in for the installed one.
        sys.path[:] = filter(None, sys.path)
        threading.Thread(target=_end_with_input, daemon=True).start()
        probe.main()


def _end_with_input() -> None:
    os.read(0, 1)
    os._exit(1)
