"""The last step of an install: showing that the build imports."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.cache.entry import CacheEntry, writing_to_cache
from pytest_vllm_repro.builds.cache.restored import note_new_code
from pytest_vllm_repro.builds.probe import check_import, import_failure
from pytest_vllm_repro.support.errors import Blocked


def confirm_import(build: Build, progress: Callable[[str], None], log: Path | None = None) -> None:
    """Raises Blocked. The `log` of an engine that has just imported the build saves importing it again."""
    if not build.managed:
        return
    entry, label = CacheEntry(build.python.parents[2]), build.spec.label
    if (manifest := entry.read()) is None or manifest.imports:
        return
    with (
        writing_to_cache(label),
        entry.changing(on_wait=lambda: progress(f"{label}: waiting for another install of it")),
    ):
        if (manifest := entry.read() or manifest).imports:
            return
        if (
            log is None
            or manifest.failed_to_import
            or import_failure({"error": None}, log.read_text("utf-8", "replace"))
        ):
            progress(f"{label}: checking that it imports")
            try:
                check_import(build.python, label, build.env, managed=True)
            except Blocked:
                entry.write(replace(manifest, failed_to_import=True))
                raise
        note_new_code(entry.venv)
        entry.write(replace(manifest, imports=True, failed_to_import=False))
