"""The way out for everything that is printed or stored, which is where secrets are redacted.

Standard output holds a command's answer, and everything else goes to standard error.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, cast

from pytest_vllm_repro.support.redact import redact, redact_data
from pytest_vllm_repro.support.text import printable


def say(text: str) -> None:
    print(printable(redact(text)), file=sys.stderr, flush=True)


def show(text: str) -> None:
    print(printable(redact(text)), flush=True)


def emit_json(data: object) -> None:
    print(as_json(data))


def as_json(data: object, indent: int | None = 2) -> str:
    return json.dumps(redact_data(data), indent=indent)


def write_text(path: Path, text: str, *, must_be_new: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x" if must_be_new else "w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(redact(text))


def write_json(path: Path, data: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(as_json(data) + "\n", encoding="ascii")


@contextmanager
def redacted_streams() -> Iterator[None]:
    """Redact whatever this process prints in the block, usage errors and tracebacks included."""
    out, err = (cast(TextIO, _Redacting(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        try:
            yield
        except Exception:
            sys.excepthook(*sys.exc_info())
            sys.exit(1)


class _Redacting:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = self._stream.encoding or "utf-8"  # A terminal in the C locale takes only ASCII.
        self._stream.write(redact(text).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
