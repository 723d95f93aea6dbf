"""The source files that go into vLLM's wheel, read from a checkout, a commit or a source distribution."""

import hashlib
import json
import re
import tarfile
import tempfile
from pathlib import Path

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.upstream.git import run_git
from pytest_vllm_repro.builds.upstream.history import full_version
from pytest_vllm_repro.builds.upstream.index import download_sources
from pytest_vllm_repro.builds.upstream.web import Unreachable
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.paths import cache_dir, replace_file
from pytest_vllm_repro.support.text import one_line

Files = dict[str, bytes]
"""Contents by path, from the top of vLLM's repository."""

COMPILED = ("csrc", "cmake", "CMakeLists.txt", "rust")
_NO_SOURCE = re.compile(r"vllm/_version\.py|.*\.(md|pyc|so)")


def is_packaged(name: str) -> bool:
    return name.startswith("vllm/") and not _NO_SOURCE.fullmatch(name)


def is_compiled(name: str) -> bool:
    return name.partition("/")[0] in COMPILED and not _NO_SOURCE.fullmatch(name)


def fingerprint(content: bytes) -> str:
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def is_clone(checkout: Path) -> bool:
    """Return whether it has a history of its own. Git would otherwise answer for a folder above it."""
    return (checkout / ".git").exists()


def files_in_folder(checkout: Path) -> Files:
    """Return the files as they are saved now. What git ignores is left out, since a build made it."""
    if is_clone(checkout):
        listed = run_git(checkout, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        if listed.returncode:
            raise BadInput(f"git cannot read the checkout {checkout}: {one_line(listed.stderr)}")
        names = listed.stdout.split("\0")
    else:
        paths = (
            path for top in ("vllm", *COMPILED) for path in (checkout / top, *(checkout / top).rglob("*"))
        )
        names = [path.relative_to(checkout).as_posix() for path in paths]
    wanted = (name for name in names if is_packaged(name) or is_compiled(name))
    return {name: (checkout / name).read_bytes() for name in wanted if (checkout / name).is_file()}


def files_at(checkout: Path, revision: str) -> Files | None:
    """Return the files of a commit, or None if the checkout does not have it."""
    if not is_clone(checkout):
        return None
    tops = run_git(checkout, "ls-tree", "--name-only", revision, "--", "vllm", *COMPILED).stdout.split()
    with tempfile.NamedTemporaryFile() as archive:
        done = run_git(checkout, "archive", "--prefix=top/", "--output", archive.name, revision, "--", *tops)
        return None if done.returncode else _files_in_archive(Path(archive.name))


def revision_of(wheel: Build) -> str | None:
    return wheel.commit or (f"v{full_version(wheel.release)}" if wheel.release else None)


def fingerprints_of(wheel: Build, checkout: Path) -> dict[str, str] | None:
    """Return the fingerprints of the sources that the wheel was built from, if those can be had."""
    revision = revision_of(wheel)
    files = files_at(checkout, revision) if revision else None
    if files is not None:
        return {name: fingerprint(content) for name, content in files.items()}
    return _published_fingerprints(full_version(wheel.release)) if wheel.release else None


def _published_fingerprints(release: str) -> dict[str, str] | None:
    kept = cache_dir() / "sources" / f"{release}.json"
    if not kept.exists():
        with tempfile.TemporaryDirectory() as folder:
            try:
                files = _files_in_archive(download_sources(release, Path(folder)))
            except Unreachable:
                return None
        replace_file(kept, json.dumps({name: fingerprint(data) for name, data in files.items()}).encode())
    return dict(json.loads(kept.read_bytes()))


def _files_in_archive(path: Path) -> Files:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = member.name.partition("/")[2]
            if member.isfile() and (is_packaged(name) or is_compiled(name)):
                content = archive.extractfile(member)
                assert content
                files[name] = content.read()
    return files
