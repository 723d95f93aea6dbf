"""Checks what was copied into the cache, as by a CI system, before its first use."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from pytest_vllm_repro.builds.build import Edit
from pytest_vllm_repro.builds.cache.entry import CacheEntry, downloads, entries, place_of
from pytest_vllm_repro.builds.checksums import checksum_of, recorded_checksums
from pytest_vllm_repro.support.paths import cache_dir, replace_file

WAS_KEPT = "was-kept"
_CHECKSUMS = "checksums.json"
_CODE = (".py", ".pth", ".so")


def note_checksums(files: Path, site: Path) -> None:
    """Most checksums come from the packages in `site`, which saves reading gigabytes."""
    checksums = _checksums(files, recorded_checksums(site))
    replace_file(files.with_name(_CHECKSUMS), json.dumps(checksums).encode())


def note_new_code(files: Path) -> None:
    """Add the checksums of what imports have written since, which is mostly bytecode."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        noted = json.loads(files.with_name(_CHECKSUMS).read_bytes())
        found = _checksums(files, {f"{files}/{name}": checksum for name, checksum in noted.items()})
        new = {name: checksum for name, checksum in found.items() if name.endswith((*_CODE, ".pyc"))}
        replace_file(files.with_name(_CHECKSUMS), json.dumps(new | noted).encode())


def discard_if_damaged(entry: CacheEntry, progress: Callable[[str], None]) -> None:
    """Afterwards the entry is whole, or counts as not installed."""
    # Nothing can be noted in a read-only cache, nor installed again there.
    if not ((manifest := entry.read()) and entry.was_copied(manifest) and os.access(entry.folder, os.W_OK)):
        return
    with entry.changing(on_wait=lambda: None):
        if not (manifest := entry.read()) or not entry.was_copied(manifest):
            return
        progress("checking its files, since it was copied here")
        if (damaged := _first_damaged(entry.venv)) is None:
            entry.write(replace(manifest, place=entry.place()))
            return
        progress(f"{damaged} is not as it was installed, so the build is installed again")
        if manifest.is_kept:
            (entry.folder / WAS_KEPT).touch()
        (entry.folder / "build.json").unlink()


def discard_copied_scraps() -> None:
    """Remove damaged extra packages, and the downloads and edits, which have no checksums."""
    anchor, mark = cache_dir() / "anchor", cache_dir() / "anchor.place"
    with contextlib.suppress(OSError), downloads().changing(on_wait=lambda: None):
        if mark.exists():
            if mark.read_bytes() == place_of(anchor).encode():
                return
            for scrap in (downloads(), *filter(_is_in_doubt, entries("extras"))):
                shutil.rmtree(scrap.folder, ignore_errors=True)
        anchor.touch()
        replace_file(mark, place_of(anchor).encode())


def _is_in_doubt(extra: CacheEntry) -> bool:
    site = extra.folder / "site"
    is_edit = (site / Edit.PATCH_FILE).exists()
    return is_edit or (site.with_name(_CHECKSUMS).exists() and _first_damaged(site) is not None)


def _first_damaged(files: Path) -> str | None:
    try:
        wanted = dict(json.loads(files.with_name(_CHECKSUMS).read_bytes()))
    except (OSError, ValueError, TypeError):
        return _CHECKSUMS
    found = _checksums(files, {})
    for name in sorted(name for name in wanted | found if wanted.get(name) != found.get(name)):
        if name.endswith(".pyc"):
            (files / name).unlink(missing_ok=True)  # Python compiles it again.
        elif name in wanted or name.endswith(_CODE):
            return name
    return None


def _checksums(files: Path, known: Mapping[str, str]) -> dict[str, str]:
    """Links to files are followed, so another Python on this host counts as damage too."""
    checksums = {}
    for folder, _, names in os.walk(files):
        for path in (f"{folder}/{name}" for name in names):
            with contextlib.suppress(OSError):
                checksums[path.removeprefix(f"{files}/")] = known.get(path) or checksum_of(path)
    return checksums
