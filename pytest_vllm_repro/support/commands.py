"""Runs helper programs such as git, uv and Docker, and reads what they print as text."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Words = Sequence[str | Path]


def capture(command: Words, timeout: float, **options: Any) -> subprocess.CompletedProcess[str]:
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run(command, text=True, errors="replace", timeout=timeout, **options)


@contextmanager
def follow(command: Words, **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Run a command with both of its streams in `stdout`. An exception in the block ends it."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, errors="replace", **pipes | options) as process:
        try:
            yield process
        except BaseException:
            process.terminate()
            raise
