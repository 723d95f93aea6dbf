"""Spec -> Build, installing it if need be."""

import contextlib
import fcntl
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.cache.entry import CacheEntry, entry_for, free_bytes, writing_to_cache
from pytest_vllm_repro.builds.cache.installed import entries_of, request_of
from pytest_vllm_repro.builds.cache.limit import make_room
from pytest_vllm_repro.builds.cache.restored import (
    WAS_KEPT,
    discard_copied_scraps,
    discard_if_damaged,
    note_checksums,
)
from pytest_vllm_repro.builds.edits.nearest import nearest_wheel
from pytest_vllm_repro.builds.edits.overlay import edited_build
from pytest_vllm_repro.builds.existing import existing_build
from pytest_vllm_repro.builds.first_import import confirm_import
from pytest_vllm_repro.builds.image import image_build
from pytest_vllm_repro.builds.installer.environment import borrow_bytecode, make_environment
from pytest_vllm_repro.builds.probe import describe
from pytest_vllm_repro.builds.source import Source
from pytest_vllm_repro.builds.spec import Kind, Spec, cannot_simulate
from pytest_vllm_repro.builds.upstream.direct import git_source, wheel_source
from pytest_vllm_repro.builds.upstream.nightly import commit_source, release_source
from pytest_vllm_repro.builds.upstream.releases import package_source
from pytest_vllm_repro.builds.upstream.web import Unreachable
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import cache_dir

Progress = Callable[[str], None]

_SMALLEST_BUILD = 500_000_000  # bytes, with everything else already downloaded
_RESOLVERS: dict[Kind, Callable[[Spec], Source]] = {
    Kind.RELEASE: release_source,
    Kind.NIGHTLY: commit_source,
    Kind.COMMIT: commit_source,
    Kind.PACKAGE: package_source,
    Kind.WHEEL: wheel_source,
    Kind.GIT: git_source,
}


def ensure_build(spec: Spec, progress: Progress, *, confirms_import: bool = True) -> Build:
    """Raises Unavailable (no vLLM beside pytest), BadInput (no such version) or Blocked.

    No other process can prune the build until this one ends. A caller that is about to import the build
    anyway may call `confirm_import` afterwards.
    """
    with writing_to_cache(spec.label):
        discard_copied_scraps()
        if spec.kind in (Kind.AMBIENT, Kind.INTERPRETER):
            build = existing_build(spec, progress)
        elif spec.is_edit:
            wheel = ensure_build(replace(spec.base or nearest_wheel(spec), python=spec.python), progress)
            build = edited_build(spec, wheel, progress)
        else:
            install = image_build if spec.kind is Kind.IMAGE else _managed_build
            build = install(spec, lambda text: progress(f"{spec.label}: {text}"))
    _check_platform(spec, build.platform)
    if confirms_import:
        confirm_import(build, progress)
    return build


def check_spec(spec: Spec) -> None:
    """Raises BadInput for a version that does not exist, or an environment that cannot be simulated.

    Any other trouble blocks that build later.
    """
    with contextlib.suppress(Blocked, OSError):
        if spec.is_edit:
            check_spec(spec.base or nearest_wheel(spec))
        elif spec.kind in _RESOLVERS and not entries_of(spec):
            _RESOLVERS[spec.kind](spec)
        elif spec.simulated and spec.kind in (Kind.AMBIENT, Kind.INTERPRETER):
            found = describe(Path(spec.target or sys.executable), managed=False)
            if found.folder:
                _check_platform(spec, found.platform)


def _check_platform(spec: Spec, platform: str) -> None:
    if spec.simulated and platform != "cuda":
        raise cannot_simulate(spec, f"a build for {platform}")


def _managed_build(spec: Spec, progress: Progress) -> Build:
    if not spec.moves and (build := _last_installed(spec, progress)):
        return build
    try:
        source = _RESOLVERS[spec.kind](spec)
    except Unreachable as error:
        if (build := _last_installed(spec, progress)) is None:
            wanted = f"{spec.label} ({spec.variant})" if spec.variant else spec.label
            raise Unreachable(f"{wanted} is not installed and cannot be looked up. {error}") from None
        progress(f"cannot be looked up; using the installed {build.version}")
        note = f"{spec.label} could not be looked up, so the installed {build.version} was used."
        return replace(build, notes=(*build.notes, note))
    if spec.python:
        source = replace(source, identity=f"{source.identity} {spec.python}", pythons=(spec.python,))
    entry = entry_for(f"{source.identity} slim" if spec.simulated else source.identity, spec)
    entry.hold()
    discard_if_damaged(entry, progress)
    with contextlib.ExitStack() as locks:
        if entry.read() is None:
            if spec.simulated and source.version:
                # Slim builds share files only with those that are finished.
                turn = CacheEntry(cache_dir() / "slim-builds")
                locks.enter_context(turn.changing(on_wait=lambda: progress("waiting for another install")))
            with entry.changing(on_wait=lambda: progress("waiting for another install of it")):
                if entry.read() is None:
                    _install(entry, spec, source, progress)
    if (build := _build_in(entry, spec, progress)) is None:
        raise Blocked(f"{entry.folder} was deleted while {spec.label} was being installed. Try again.")
    return build


def _last_installed(spec: Spec, progress: Progress) -> Build | None:
    if not (known := entries_of(spec)):
        return None
    known[0].hold()
    discard_if_damaged(known[0], progress)
    return _build_in(known[0], spec, progress)


def _install(entry: CacheEntry, spec: Spec, source: Source, progress: Progress) -> None:
    with contextlib.suppress(OSError), (entry.venv / ".lock").open() as uv_lock:
        # The uv of an installer that was killed may still be writing here.
        fcntl.flock(uv_lock, fcntl.LOCK_SH)
    was_kept = (entry.folder / WAS_KEPT).exists()
    shutil.rmtree(entry.folder, ignore_errors=True)
    if free_bytes() < _SMALLEST_BUILD:
        make_room(spec.label, lambda others: _SMALLEST_BUILD, progress)
    entry.folder.mkdir(parents=True, exist_ok=True)
    try:
        manifest = make_environment(entry.venv, spec, source, progress)
        note_checksums(entry.venv, entry.build(spec, manifest).site_packages)
        entry.write(replace(manifest, is_kept=was_kept, place=entry.place()))
    except BaseException:
        shutil.rmtree(entry.folder, ignore_errors=True)
        raise


def _build_in(entry: CacheEntry, spec: Spec, progress: Progress) -> Build | None:
    """None when the entry was pruned before it could be held."""
    manifest = entry.read()
    if manifest and not (manifest.imports and request_of(spec, slim=manifest.slim) in manifest.answers):
        with entry.changing(on_wait=lambda: progress("waiting for another install of it")):
            manifest = entry.read() or manifest
            answers = dict.fromkeys([*manifest.answers, request_of(spec, slim=manifest.slim)])
            entry.write(replace(manifest, answers=list(answers)))
            if not manifest.imports:
                borrow_bytecode(entry, manifest)
    return entry.build(spec, manifest) if manifest else None
