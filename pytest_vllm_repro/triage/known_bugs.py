"""The bugs that a log is matched against. The shipped ones are cached, as pytest is slow to list them."""

import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from pytest_vllm_repro.support.paths import PACKAGE_DIR, cache_dir, replace_file, shipped_cases_dir
from pytest_vllm_repro.verdict.bug import Bug, bug_from_json, bug_to_json


@dataclass(frozen=True)
class KnownBug:
    bug: Bug
    explanation: str = ""
    workarounds: Sequence[str] = ()


def known_bugs(paths: Sequence[str] = ()) -> list[KnownBug]:
    if paths:
        return _collect(paths)
    sources = [*sorted(shipped_cases_dir().rglob("*.py")), *sorted((PACKAGE_DIR / "verdict").glob("*.py"))]
    kept = (
        cache_dir() / "known-bugs" / f"{zlib.crc32(b''.join(path.read_bytes() for path in sources)):x}.json"
    )
    with suppress(OSError, ValueError, LookupError, TypeError):
        return [
            KnownBug(**stored | {"bug": bug_from_json(stored["bug"])})
            for stored in json.loads(kept.read_bytes())
        ]
    known = _collect(())
    with suppress(OSError):
        replace_file(
            kept, json.dumps([vars(entry) | {"bug": bug_to_json(entry.bug)} for entry in known]).encode()
        )
    return known


def _collect(paths: Sequence[str]) -> list[KnownBug]:
    from pytest_vllm_repro.catalogue.pytest_runs import catalogue  # It is slow to import.

    found = catalogue(paths)
    return [
        KnownBug(bug, found.docs.get(case) or "", found.workarounds(case)) for case, bug in found.bugs.items()
    ]
