"""Writes and reads `DIR/<run id>/results.jsonl`."""

import errno
import io
import json
import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import webencodings

from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.records.validate import Damaged, parse_record
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.reading import STORED, read_bytes

RESULTS_FILE = "results.jsonl"
MOST_RECORDS = 500_000
_SHORTEST_RECORD = 200  # bytes
_RECORD_START = '{"format"'

Warn = Callable[[str], None]


def new_run_id() -> str:
    """Return an id that sorts by time, differs between machines, and is a valid file name everywhere."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(3)}"


class RunWriter:
    def __init__(self, results_dir: Path, run_id: str, name: str = RESULTS_FILE) -> None:
        self.folder = results_dir / run_id
        self.path = self.folder / name
        self._torn = False

    def append(self, record: Mapping[str, object]) -> None:
        # Space may come back after a failed write, and the fragment must not spoil the next line.
        line = "\n" * self._torn + json.dumps(record) + "\n"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="ascii") as file:
                file.write(line)
        except OSError as error:
            self._torn = True
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            fix = "The disk is full: free some space, or choose" if full else "Choose"
            raise Blocked(
                f"cannot write {self.path}: {error.strerror}. {fix} another folder with --vllm-results=DIR."
            ) from error
        self._torn = False


class Stored(NamedTuple):
    record: Record
    folder: Path
    """The run's folder, to which `record["evidence"]` is relative."""


def read_records(paths: Iterable[Path], warn: Warn) -> Iterator[Stored]:
    """Yield every sound record at or below `paths`, once, however many copies of its run there are.

    Raises BadInput for a path that does not exist, for too many records, and for one of a newer format.
    """
    seen: set[int] = set()
    files = find_result_files(paths, warn)
    _check_amount(files)
    for path in files:
        folder = path.absolute().parent
        run = folder.resolve().name
        repeats: Counter[int] = Counter()
        for record in _read_file(path, warn):
            identity = _identity(record, run)
            repeats[identity] += 1
            key = hash((identity, repeats[identity]))
            if key not in seen:
                seen.add(key)
                yield Stored(record, folder)


def _check_amount(files: Sequence[Path]) -> None:
    """Refuse too many records. Counting lines is far quicker than parsing them."""
    readable = [file for file in files if os.path.isfile(file) and os.access(file, os.R_OK)]
    if sum(file.stat().st_size for file in readable) < MOST_RECORDS * _SHORTEST_RECORD:
        return
    lines = 0
    for file in readable:
        with file.open("rb") as opened:
            while chunk := opened.read(1 << 20):
                lines += chunk.count(b"\n")
                if lines > MOST_RECORDS:
                    raise BadInput(
                        f"these folders hold more than {MOST_RECORDS:,} records, which is the limit. "
                        "Name fewer runs: their folders' names begin with the date."
                    )


def _identity(record: Record, run: str) -> int:
    build = record["build"]
    what = (record["test"], record["case"], record["digest"], record["hardware"]["label"])
    when = (record.get("run") or run, record["started"], record["seconds"], record["evidence"])
    return hash((what, when, build["id"], build["spec"], record["verdict"]))


def find_result_files(paths: Iterable[Path], warn: Warn) -> list[Path]:
    found: list[Path] = []
    visited: set[str] = set()
    for path in paths:
        if not os.path.exists(path):
            raise BadInput(f"{path} does not exist. Name a folder that pytest wrote with --vllm-results.")
        if path.is_dir():
            found += _walk(path, visited, warn)
        elif path.name.lower().endswith((".zip", ".tar", ".tgz", ".gz")):
            raise BadInput(f"{path} is an archive. Unpack it, and name the folder.")
        else:
            found.append(path)
    return found


def _walk(top: Path, visited: set[str], warn: Warn) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        warn(f"{error.filename}: {error.strerror}; folder left out")

    for folder, subfolders, files in os.walk(top, onerror=unreadable, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(set(subfolders) - {"__MACOSX", ".git"})
        if RESULTS_FILE in files:
            yield Path(folder, RESULTS_FILE)
            if Path(folder) != top:
                subfolders.clear()  # only evidence lies below a run


def _read_file(path: Path, warn: Warn) -> Iterator[Record]:
    try:
        text, _ = webencodings.decode(read_bytes(path, STORED), "utf-8")  # A byte order mark goes over that.
    except BadInput as refusal:
        if not isinstance(error := refusal.__context__, OSError):
            raise
        warn(f"{path}: {error.strerror}; file left out")
        return
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if record := _read_line(line, path, number, warn):
                yield record
        except BadInput as newer:
            raise BadInput(f"{path}:{number}: {newer}") from None


def _read_line(line: str, path: Path, number: int, warn: Warn) -> Record | None:
    line = line.lstrip("\ufeff").strip()
    if not line:
        return None
    try:
        return parse_record(line)
    except Damaged as damage:
        warn(f"{path}:{number}: {damage}; record left out")
    # Joining files puts a whole record right behind a torn one.
    start = line.rfind(_RECORD_START)
    try:
        return parse_record(line[start:]) if start > 0 else None
    except Damaged:
        return None
