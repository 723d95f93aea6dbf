"""Spec -> Build, installing it if need be."""

import contextlib
import errno
import shutil
from collections.abc import Callable
from dataclasses import replace

from pytest_vllm_repro.builds import cache
from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.environment import make_environment
from pytest_vllm_repro.builds.existing import existing_build
from pytest_vllm_repro.builds.probe import check_import, engine_env
from pytest_vllm_repro.builds.resolve import moves, resolve
from pytest_vllm_repro.builds.source import Source
from pytest_vllm_repro.builds.spec import Kind, Spec
from pytest_vllm_repro.builds.uv import disk_full
from pytest_vllm_repro.builds.web import Unreachable
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import cache_dir

Progress = Callable[[str], None]


def ensure_build(spec: Spec, progress: Progress) -> Build:
    """Raises Unavailable (no vLLM beside pytest), BadInput (no such version) or Blocked."""
    try:
        if spec.kind in (Kind.AMBIENT, Kind.INTERPRETER):
            return existing_build(spec, progress)
        if spec.kind is Kind.IMAGE:
            return _image_build(spec, progress)
        return _managed_build(spec, lambda text: progress(f"{spec.label}: {text}"))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Blocked(f"Cannot install {spec.label}. {disk_full()}") from error
        raise Blocked(
            f"Cannot install {spec.label} in {cache_dir()}: {error}. "
            "Set PYTEST_VLLM_REPRO_CACHE to a folder that you can write to."
        ) from error


def check_spec(spec: Spec) -> None:
    """Raises BadInput for a version that does not exist. Any other trouble blocks that build later."""
    if spec.kind not in (Kind.AMBIENT, Kind.INTERPRETER, Kind.IMAGE) and not cache.entries_of(spec):
        with contextlib.suppress(Blocked, OSError):
            resolve(spec)


def _image_build(spec: Spec, progress: Progress) -> Build:
    raise Blocked(f"{spec.label}: images are not supported. Name a release or an environment.")


def _managed_build(spec: Spec, progress: Progress) -> Build:
    known = cache.entries_of(spec)
    if known and not moves(spec) and (build := _ready(known[0], spec, None, progress)):
        return build
    try:
        source = resolve(spec)
    except Unreachable:
        if not known or not (build := _ready(known[0], spec, None, progress)):
            raise
        note = f"{spec.label} could not be looked up, so the installed {build.version} was used."
        progress(f"cannot be looked up; using the installed {build.version}")
        return replace(build, notes=(*build.notes, note))
    build = _ready(cache.entry_for(source.identity, spec), spec, source, progress)
    assert build
    return build


def _ready(entry: cache.Entry, spec: Spec, source: Source | None, progress: Progress) -> Build | None:
    """The entry's build, after any steps that it lacks. None when it is gone and there is no source."""
    request = cache.request_of(spec)
    entry.hold()
    manifest = entry.read()
    if manifest and manifest.imports and request in manifest.answers:
        return entry.build(spec, manifest)
    with entry.changing(on_wait=lambda: progress("waiting for another install of it")):
        manifest = entry.read()
        if manifest is None:
            if source is None:
                return None
            manifest = _install(entry, spec, source, progress)
        if request not in manifest.answers:
            manifest = replace(manifest, answers=[*manifest.answers, request])
            entry.write(manifest)
        if not manifest.imports:
            progress("checking that it imports")
            check_import(entry.python, spec.label, engine_env(entry.venv, manifest.platform), managed=True)
            manifest = replace(manifest, imports=True)
            entry.write(manifest)
    return entry.build(spec, manifest)


def _install(entry: cache.Entry, spec: Spec, source: Source, progress: Progress) -> cache.Manifest:
    shutil.rmtree(entry.folder, ignore_errors=True)
    entry.folder.mkdir(parents=True, exist_ok=True)
    try:
        return make_environment(entry.venv, spec, source, progress)
    except BaseException:
        shutil.rmtree(entry.folder, ignore_errors=True)
        raise
