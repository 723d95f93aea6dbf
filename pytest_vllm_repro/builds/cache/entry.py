"""One folder of the cache: `builds/<name>/` holds `venv/` and, once that is whole, `build.json`."""

import contextlib
import errno
import fcntl
import json
import os
import platform as host
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

import msgspec
from filelock import FileLock, Timeout
from packaging.version import Version

from pytest_vllm_repro.builds.build import Build, digest
from pytest_vllm_repro.builds.host import Platform
from pytest_vllm_repro.builds.probe import engine_env
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import cache_dir, nearest_existing, replace_file

FORMAT = 1
# A slim build has this file in its virtual environment, wherever that is copied or linked to.
SLIM_MARK = "slim"
MORE_SPACE = (
    "Free some with `vllm-repro builds prune`, or set PYTEST_VLLM_REPRO_CACHE to a folder on a larger disk."
)

_held: dict[Path, IO[bytes]] = {}
_held_guard = threading.Lock()


@dataclass(frozen=True)
class Manifest:
    """`build.json`. The fields that are not explained here are those of Build."""

    id: str
    spec: str  # the label that it was first installed for
    version: str
    platform: Platform
    release: str | None
    packages: dict[str, str]
    commit: str | None
    committed: str | None
    published: str | None
    releases_before: list[str]
    notes: tuple[str, ...]
    python_version: str
    distribution: str
    urls: dict[str, str]
    find_links: tuple[str, ...]
    as_of: str | None  # the date of its dependencies
    imports: bool = False
    failed_to_import: bool = False  # It is kept, since the cause is often a library that the user then adds.
    answers: list[str] = field(default_factory=list)  # the requests that have led to it
    slim: bool = False  # It lacks libraries that only a real GPU needs.
    is_kept: bool = True  # It was installed by name, so the size limit does not remove it.
    place: str | None = None  # what `CacheEntry.place` was when its files were last known to be whole
    format: int = FORMAT


@dataclass(frozen=True)
class CacheEntry:
    """One build's folder. Its locks lie outside it, and are never deleted."""

    folder: Path

    @property
    def venv(self) -> Path:
        return self.folder / "venv"

    @property
    def python(self) -> Path:
        return self.venv / "bin" / "python"

    def read(self) -> Manifest | None:
        """None when the install was interrupted, or its base interpreter is gone."""
        try:
            manifest = msgspec.json.decode((self.folder / "build.json").read_bytes(), type=Manifest)
        except (OSError, msgspec.DecodeError):
            return None
        return manifest if manifest.format == FORMAT and self.python.exists() else None

    def place(self) -> str:
        return place_of(self.venv / "pyvenv.cfg")

    def was_copied(self, manifest: Manifest) -> bool:
        return manifest.place not in (None, self.place())

    def write(self, manifest: Manifest) -> None:
        replace_file(self.folder / "build.json", json.dumps(asdict(manifest), indent=1).encode())

    def build(self, spec: Spec, manifest: Manifest) -> Build:
        same = {name: value for name, value in vars(manifest).items() if name in Build.__dataclass_fields__}
        same["spec"], same["release"] = spec, Version(manifest.release) if manifest.release else None
        same["releases_before"] = tuple(map(Version, manifest.releases_before))
        env = engine_env(self.venv, manifest.platform)
        return Build(**same, python=self.python, env=env, dependencies_as_of=manifest.as_of, managed=True)

    @contextlib.contextmanager
    def changing(self, on_wait: Callable[[], None]) -> Iterator[None]:
        """Excludes other installers."""
        lock = FileLock(self._lock_path("install"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_wait()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def hold(self) -> None:
        """Keep it from being removed by others until this process ends."""
        with _held_guard, contextlib.suppress(OSError):  # a read-only cache cannot be pruned either
            if self.folder not in _held:
                file = self._lock_path("use").open("a+b")
                fcntl.flock(file, fcntl.LOCK_SH)
                _held[self.folder] = file
            os.utime(self.folder)

    def let_go(self) -> None:
        with _held_guard:
            if file := _held.pop(self.folder, None):
                file.close()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock_path("use").open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    @contextlib.contextmanager
    def unused(self) -> Iterator[bool]:
        """Whether nobody holds it; if so, nobody can until the block ends."""
        with self._lock_path("use").open("a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield False
            else:
                yield True

    def _lock_path(self, purpose: str) -> Path:
        folder = cache_dir() / "locks"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{self.folder.name}.{purpose}"


def place_of(file: Path) -> str:
    """Return a mark of a file that never changes, which no copy of it has."""
    with contextlib.suppress(OSError):
        return f"{file.stat().st_ino} {file.stat().st_ctime_ns}"
    return "lost"


def entry_for(identity: str, spec: Spec) -> CacheEntry:
    readable = re.sub(r"[^\w.]+", "-", identity.partition(" ")[0])[:40]
    return CacheEntry(cache_dir() / "builds" / f"{readable}-{digest(identity, spec.extras, host.machine())}")


def entries(shelf: str = "builds") -> list[CacheEntry]:
    return [CacheEntry(folder) for folder in sorted((cache_dir() / shelf).glob("*")) if folder.is_dir()]


def downloads() -> CacheEntry:
    """uv's cache, which installs hold so that it is not swept under them."""
    return CacheEntry(cache_dir() / "uv")


def free_bytes() -> int:
    return shutil.disk_usage(nearest_existing(cache_dir())).free


def disk_full() -> str:
    return (
        f"The disk of {cache_dir()} is full ({free_bytes() / 1e9:.1f} GB free; a build with a new torch "
        f"takes up to 10 GB). {MORE_SPACE}"
    )


@contextlib.contextmanager
def writing_to_cache(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Blocked(f"Cannot install {label}. {disk_full()}") from error
        raise Blocked(
            f"Cannot install {label} in {cache_dir()}: {error}. "
            "Set PYTEST_VLLM_REPRO_CACHE to a folder that you can write to."
        ) from error
