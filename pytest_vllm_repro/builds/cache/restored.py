"""Checks a build that was copied here, as from a CI system's cache, before its first use."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace

from pytest_vllm_repro.builds.cache.entry import CacheEntry, downloads
from pytest_vllm_repro.builds.probe import find_damage


def discard_if_damaged(entry: CacheEntry, progress: Callable[[str], None]) -> None:
    """Afterwards the entry is whole, or counts as not installed."""
    # Nothing can be noted in a read-only cache, nor installed again there.
    if not ((manifest := entry.read()) and entry.was_copied(manifest) and os.access(entry.folder, os.W_OK)):
        return
    with entry.changing(on_wait=lambda: None):
        if not (manifest := entry.read()) or not entry.was_copied(manifest):
            return
        progress("checking its files, since it was copied here")
        if (damage := find_damage(entry.python, manifest.python_version, manifest.packages)) is None:
            entry.write(replace(manifest, place=entry.place()))
            return
        progress(f"is damaged, and is installed again: {damage}")
        (entry.folder / "build.json").unlink()
        # The downloads are hard links to the same files.
        shutil.rmtree(downloads().folder, ignore_errors=True)
