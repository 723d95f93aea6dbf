"""What is installed, how large it is, and removing it."""

import contextlib
import os
import platform as host
import shutil
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from uv import find_uv_bin

from pytest_vllm_repro.builds.build import Build, digest
from pytest_vllm_repro.builds.cache.entry import CacheEntry, Manifest, downloads, entries
from pytest_vllm_repro.builds.host import source_build_settings
from pytest_vllm_repro.builds.spec import Kind, Spec, without_credentials
from pytest_vllm_repro.support.commands import capture
from pytest_vllm_repro.support.paths import cache_dir
from pytest_vllm_repro.support.times import iso

State = Literal["ready", "not checked", "does not import", "incomplete", "installing"]

_SITES = ("builds/*/venv/lib/*/site-packages", "extras/*/site")
_METADATA = "*.dist-info/METADATA"
_PRUNE_SECONDS = 900


@dataclass(frozen=True)
class InstalledBuild:
    entry: CacheEntry
    manifest: Manifest | None  # None until the install is whole
    state: State
    in_use: bool
    last_used: str
    size: int  # in bytes, with what it shares
    own_size: int  # what no other build shares, and removing it frees

    @property
    def label(self) -> str:
        return self.manifest.spec if self.manifest else self.entry.folder.name

    @property
    def is_kept(self) -> bool:
        return bool(self.manifest and self.manifest.is_kept)


class DiskMeter:
    """One measurement of folders that share files through hard links. It reads nothing twice."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._measured: dict[str, set[int]] = {}

    def inodes(self, folder: Path) -> set[int]:
        found: set[int] = set()
        self._collect(str(folder), found)
        self._measured[str(folder)] = found
        return found

    def size(self, inodes: Iterable[int]) -> int:
        return sum(self._sizes[inode] for inode in inodes)

    def _collect(self, folder: str, found: set[int]) -> None:
        if folder in self._measured:
            found |= self._measured[folder]
            return
        with contextlib.suppress(OSError), os.scandir(folder) as listing:  # it may be changing
            for item in listing:
                if (inode := item.inode()) not in self._sizes:
                    self._sizes[inode] = item.stat(follow_symlinks=False).st_blocks * 512
                found.add(inode)
                if item.is_dir(follow_symlinks=False):
                    self._collect(item.path, found)


def request_of(spec: Spec, *, slim: bool) -> str:
    """The same for two specs that ask for the same thing on this host."""
    request = [spec.kind, spec.package, spec.extras, without_credentials(spec.target), spec.variant]
    # What today's nightly is now is not what it will be once the day is over.
    unsettled = ["so far"] if spec.kind is Kind.NIGHTLY and spec.moves else []
    settings = source_build_settings() if spec.kind is Kind.GIT else []
    return digest(
        *request, host.machine(), *unsettled, *filter(None, [spec.python]), *settings, *["slim"] * slim
    )


def entries_of(spec: Spec) -> list[CacheEntry]:
    """What this spec has meant so far, the latest first. A full build serves simulated cards too."""
    requests = {request_of(spec, slim=False), request_of(spec, slim=spec.simulated)}
    found = [entry for entry in entries() if (manifest := entry.read()) and requests & set(manifest.answers)]
    return sorted(found, key=lambda entry: _modified(entry.folder / "build.json"), reverse=True)


def is_installed(spec: Spec) -> bool:
    """Whether it can run without an install. Uses no network, so `nightly` may have moved on since."""
    if spec.kind in (Kind.AMBIENT, Kind.INTERPRETER):
        return True
    if spec.base:
        return is_installed(spec.base)
    return any((manifest := entry.read()) and manifest.imports for entry in entries_of(spec))


def installed_builds(meter: DiskMeter | None = None) -> list[InstalledBuild]:
    """The least recently used first. Measuring takes a fraction of a second for each."""
    meter = meter or DiskMeter()
    files = {entry: meter.inodes(entry.folder) for entry in entries()}
    users = Counter(inode for inodes in files.values() for inode in inodes)
    builds = []
    for entry in sorted(files, key=lambda entry: _modified(entry.folder)):
        manifest, busy = entry.read(), in_use(entry)
        state: State = "installing" if busy else "incomplete"
        if manifest and manifest.imports:
            state = "ready"
        elif manifest:
            state = "does not import" if manifest.failed_to_import else "not checked"
        size, own = meter.size(files[entry]), meter.size(inode for inode in files[entry] if users[inode] == 1)
        builds.append(InstalledBuild(entry, manifest, state, busy, last_used(entry), size, own))
    return builds


def disk_used(specs: Iterable[Spec]) -> int:
    """The bytes that removing these builds would free."""
    return freed_by({entry for spec in specs for entry in _installed_by_runs(spec)})


def _installed_by_runs(spec: Spec) -> list[CacheEntry]:
    return [
        entry
        for entry in entries_of(spec)
        if (manifest := entry.read()) and not manifest.is_kept and manifest.slim == spec.simulated
    ]


def freed_by(going: Collection[CacheEntry], meter: DiskMeter | None = None) -> int:
    meter = meter or DiskMeter()
    freed = {inode for entry in going for inode in meter.inodes(entry.folder)}
    for entry in entries() if freed else ():
        if entry not in going:
            freed -= meter.inodes(entry.folder)
    return meter.size(freed)


def cache_size(meter: DiskMeter | None = None) -> int:
    """Bytes on disk, with each shared file counted once."""
    meter = meter or DiskMeter()
    return meter.size(meter.inodes(cache_dir()))


def last_used(entry: CacheEntry) -> str:
    return iso(datetime.fromtimestamp(_modified(entry.folder), UTC))


def in_use(entry: CacheEntry) -> bool:
    with contextlib.suppress(OSError), entry.unused() as unused:
        return not unused
    return False


def keep(build: Build) -> None:
    """Exempt a build from the size limit."""
    entry = CacheEntry(build.python.parents[2])
    if build.managed and (manifest := entry.read()) and not manifest.is_kept:
        with entry.changing(on_wait=lambda: None):
            entry.write(replace(entry.read() or manifest, is_kept=True))


def remove_build(spec: Spec) -> bool:
    """Remove it, unless it is kept, with the downloads that only it needed. False when it is in use."""
    found = _installed_by_runs(spec)
    for entry in found:
        entry.let_go()
    removed = [remove(entry) for entry in found]
    sweep_downloads()
    return all(removed)


def remove(entry: CacheEntry) -> bool:
    """False when it is in use."""
    with entry.unused() as unused:
        if not unused:
            return False
        manifest = entry.read()
        # First, so that an interrupted removal does not leave something that looks whole.
        for mark in ("build.json", "site"):
            with contextlib.suppress(FileNotFoundError):
                (entry.folder / mark).rename(entry.folder / f"removed-{mark}-{os.getpid()}")
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(entry.folder)
    # A slim build and a full one have the same id.
    if manifest and not any((other := rest.read()) and other.id == manifest.id for rest in entries()):
        for companion in (*entries("extras"), *entries("engine-cache")):
            if companion.folder.name.startswith(manifest.id):
                remove(companion)
    return True


def sweep_downloads() -> None:
    """Drop the unpacked wheels that no environment links to. A uv cache of the user's own is left alone."""
    folder = downloads().folder
    with downloads().unused() as unused:
        if not unused or not folder.is_dir():
            return
        if not entries():
            shutil.rmtree(folder, ignore_errors=True)
            return
        linked = {file.stat().st_ino for site in _SITES for file in cache_dir().glob(f"{site}/{_METADATA}")}
        # No uv command drops one version of a package, so an unpacked wheel is known by its contents.
        unpacked = {file.parents[1]: file.stat().st_ino for file in folder.glob(f"*/*/{_METADATA}")}
        for wheel in (wheel for wheel, inode in unpacked.items() if inode not in linked):
            # It is renamed first, or uv would install what an interruption left of it.
            shutil.rmtree(wheel.rename(wheel.with_suffix(".removed")), ignore_errors=True)
        # uv may keep further links to those files, and only it knows where.
        capture([find_uv_bin(), "cache", "prune", "--no-config", "--cache-dir", folder], _PRUNE_SECONDS)


def _modified(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0
