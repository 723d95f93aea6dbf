"""What triage is given: a file, compressed or not, standard input, a folder of logs, or an issue."""

import importlib
import io
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pytest_vllm_repro.logs.reader import Reading, chunks_of, read_excerpts
from pytest_vllm_repro.logs.text.excerpts import Excerpt, excerpts
from pytest_vllm_repro.logs.text.exports import restored
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.support.reading import read_json
from pytest_vllm_repro.support.redact import learn_secrets_in, redact_data
from pytest_vllm_repro.triage.github import issue_text
from pytest_vllm_repro.verdict.faults import Fault, FaultKind
from pytest_vllm_repro.verdict.judge import Judgement, Verdict
from pytest_vllm_repro.verdict.same_failure import Signature, signature_of

LARGEST_LOG = 1 << 30

_MODULE_THAT_OPENS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd",
}
_ARCHIVE = "is an archive; unpack it, and name the log or the folder"
_PICTURE = "is a picture; triage needs the log as text"
# By where the mark stands, and the mark.
_NOT_TEXT = {
    (0, b"PK\x03\x04"): _ARCHIVE,
    (0, b"7z\xbc\xaf"): _ARCHIVE,
    (257, b"ustar"): _ARCHIVE,
    (0, b"\x89PNG"): _PICTURE,
    (0, b"\xff\xd8\xff"): _PICTURE,
    (0, b"%PDF-"): "is a PDF; triage needs the log as text",
    (0, b"LPKSHHRH"): "is a binary journal; run: journalctl --file FILE | vllm-repro triage -",
    (0, b"\x04\x22\x4d\x18"): "is compressed; run: lz4cat FILE | vllm-repro triage -",
    (0, b'{"format"'): "holds this plugin's results, not a log; name its folder",
}


@dataclass(frozen=True)
class Log:
    reading: Reading
    found_at: str | None = None
    """Its path, where a folder was named."""
    recorded: str | None = None
    """In an evidence folder, the trial's verdict and reason."""


def read_logs(name: str) -> list[Log]:
    """Return one log or, for a folder, the newest log of each distinct failure in it, newest first."""
    if re.match(r"https?://", name):
        return [Log(_read(list(excerpts([issue_text(name).encode(errors="replace")]))))]
    if name == "-" or not os.path.isdir(name):
        return [Log(read_file(name))]
    paths = sorted(Path(name).rglob("engine.log")) or sorted(Path(name).rglob("*.log"))
    paths = [path for path in paths if path.is_file() and path.stat().st_size]
    # Where a warm start failed, the cold start that followed it is the one that counts.
    paths = [path for path in paths if "warm-attempt" not in path.relative_to(name).parts]
    if not paths:
        raise BadInput(
            f"{name} holds no engine.log or other .log file (a skipped test leaves none); name a log, or a "
            "results folder in which a test ran"
        )
    paths.sort(key=lambda path: path.stat().st_mtime, reverse=True)
    logs = [Log(read_file(str(path)), str(path), _recorded(path)) for path in paths]
    distinct: dict[Signature, Log] = {}
    for log in sorted(logs, key=lambda log: log.reading.cause is None):
        cause, said = log.reading.cause or log.reading.survived, log.reading.finding or log.recorded
        if cause or said:
            failure = Judgement(Verdict.FAILED, said, Fault(FaultKind.CRASH, "", cause=cause))
            distinct.setdefault(signature_of(failure), log)
    return list(distinct.values()) or logs[:1]


def read_file(name: str) -> Reading:
    if name == "-" and sys.stdin.isatty():
        say("Paste the log, then press Ctrl-D.")
    label = "standard input" if name == "-" else name
    try:
        with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and status.st_size > LARGEST_LOG:
                raise _too_large(label)
            parts = list(excerpts(_checked(_unpacked(file, label), label)))
    except OSError as error:
        raise BadInput(
            f"cannot read {label}: {error.strerror}; name a log file, or - for standard input"
        ) from None
    return _read(restored(parts, lambda form: say(f"Read {label} as an export: {form}.")))


def _read(parts: list[Excerpt]) -> Reading:
    """Learn the secrets that any line names, since another can repeat one under no name."""
    for part in parts:
        learn_secrets_in(part.text)
    reading = read_excerpts(parts)
    for launch in filter(None, (reading.launch, *reading.commands)):
        redact_data([launch.options, launch.env], learn=True)
    return reading


def _unpacked(file: io.BufferedReader, name: str) -> Iterator[bytes]:
    start = file.peek(8)
    module = next((module for mark, module in _MODULE_THAT_OPENS.items() if start.startswith(mark)), None)
    if module is None:
        yield from chunks_of(file)
        return
    unpacking: IO[bytes] = importlib.import_module(module).open(file, "rb")
    try:
        yield from chunks_of(unpacking)
    except Exception as error:  # Each of these modules has errors of its own.
        raise BadInput(
            f"{name} is a damaged or incomplete compressed file ({error}); fetch it again"
        ) from None


def _checked(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        for (offset, mark), problem in _NOT_TEXT.items():
            if size == 0 and chunk.startswith(mark, offset):
                raise BadInput(f"{name} {problem}")
        size += len(chunk)
        if size > LARGEST_LOG:
            raise _too_large(name)
        yield chunk
    if size == 0:
        raise BadInput(
            f"{name} is empty; vLLM writes its errors to standard error, so capture them with 2>&1"
        )


def _too_large(name: str) -> BadInput:
    return BadInput(f"{name} is larger than 1 GiB; give its end: tail -c 100M FILE | vllm-repro triage -")


def _recorded(log: Path) -> str | None:
    """Return the trial's verdict. The plugin sees hangs and wrong answers that no log shows."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        judged = read_json(log.absolute().parent.parent / "verdict.json")
        return f"{judged['verdict']}: {judged['reason']}" if judged["reason"] else None
    return None
