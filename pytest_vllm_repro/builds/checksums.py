"""The checksums of installed files, in the form that a package's RECORD has them."""

import base64
import csv
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path


def checksum_of(path: str | Path) -> str:
    with open(path, "rb", buffering=0) as file:
        checksum = hashlib.file_digest(file, "sha256").digest()
    return f"sha256={base64.urlsafe_b64encode(checksum).decode().rstrip('=')}"


def rows_of(record: Path) -> Iterator[list[str]]:
    """Yield each file's name, checksum and size. The last two are empty for some files."""
    return (row for row in csv.reader(record.read_text("utf-8").splitlines()) if len(row) == 3)


def recorded_checksums(site: Path) -> dict[str, str]:
    """Map paths to the checksums that their packages state. A file that two packages wrote is left out."""
    stated: dict[str, set[str]] = {}
    for record in site.glob("*.dist-info/RECORD"):
        for name, checksum, size in rows_of(record):
            path = os.path.normpath(f"{site}/{name}")
            fits = (
                checksum.startswith("sha256=") and os.path.isfile(path) and str(os.path.getsize(path)) == size
            )
            stated.setdefault(path, set()).add(checksum.rstrip("=") if fits else "")
    return {
        path: checksums.pop() for path, checksums in stated.items() if len(checksums) == 1 and all(checksums)
    }
