"""The part of an engine's log that a page shows."""

import os
from pathlib import Path

from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.support.text import printable

# A flood is searched for the cause only at its two ends.
_SEARCHED = 2 * 1024 * 1024
_CUT = "[...]\n"


def find_log(run: Path, evidence_name: str | None, log_name: str | None) -> Path | None:
    """Return a record's log, unless its path or a link leads outside the run's folder."""
    if not evidence_name:
        return None
    evidence = os.path.join(run, evidence_name.replace("\\", "/"))
    try:
        if not os.path.isdir(evidence):
            return None
        if log_name:
            logs = [Path(evidence, log_name)]
        else:
            logs = sorted(Path(evidence).glob("*/engine.log"))[-1:] or sorted(Path(evidence).glob("*.log"))
        run = run.resolve()
        return next((log for log in logs if log.is_file() and log.resolve().is_relative_to(run)), None)
    except (OSError, ValueError):
        return None


def cause_line(why: str) -> str:
    """Return text by which the line of a log that names the cause is known."""
    return why.partition("\n")[0][:80]


def read_excerpt(log: Path, needle: str, size: int) -> str | None:
    """Return about `size` bytes of whole lines that lead up to the first `needle`, or else to the end."""
    try:
        with log.open("rb") as file:
            length = file.seek(0, os.SEEK_END)
            end = length
            for offset in dict.fromkeys((0, max(length - _SEARCHED, 0))) if needle else ():
                file.seek(offset)
                if (found := file.read(_SEARCHED).find(needle.encode(errors="replace"))) >= 0:
                    end = min(max(offset + found + size // 4, size), length)
                    break
            start = max(end - size, 0)
            file.seek(start)
            text = file.read(end - start).decode(errors="replace")
    except OSError:
        return None
    # Whole lines only: half of a secret would no longer be recognised as one.
    if start:
        text = _CUT + (text.partition("\n")[2] or text)
    if end < length:
        text = (text.rpartition("\n")[0] or text) + "\n" + _CUT
    return printable(redact(text).replace("\r\n", "\n").replace("\r", "\n"))
