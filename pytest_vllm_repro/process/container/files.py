"""Which of the host's files a container needs. Each is mounted at its own path, so no argument changes."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pytest_vllm_repro.builds.build import Image

# Every container has the host's.
_SHARED = (Path("/tmp"), Path("/dev/shm"))
# A path in these means the image's.
_SYSTEM = {"bin", "dev", "etc", "lib", "lib64", "proc", "sbin", "sys", "usr"}


def needed_paths(image: Image, words: Iterable[str]) -> list[Path]:
    """Return the files and folders that these arguments and values name, and what their links lead to."""
    named = {Path(os.path.abspath(text)) for word in words for text in _texts(word) if os.path.exists(text)}
    wanted = {
        path_or_target
        for path in named
        if _may_mount(image, path)
        for path_or_target in _with_link_targets(path)
    }
    chosen: list[Path] = []
    for path in sorted(wanted):
        if _may_mount(image, path) and not any(map(path.is_relative_to, (*_SHARED, *chosen))):
            chosen.append(path)
    return chosen


def working_directory(image: Image, words: Iterable[str]) -> Path | None:
    """Return the caller's folder if an argument is a relative path, or None for the image's own."""
    relative = any(
        not os.path.isabs(text) and os.path.exists(text) for word in words for text in _texts(word)
    )
    return Path.cwd() if relative and _may_mount(image, Path.cwd()) else None


def _texts(word: str) -> Iterator[str]:
    """Yield the possible paths in a word, which may be NAME=PATH, a search path or JSON."""
    yield word
    if word.startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            yield from _strings(json.loads(word))
    elif "=" in word:
        yield from _texts(word.partition("=")[2])
    elif word.startswith("/"):
        yield from word.split(os.pathsep)


def _strings(data: object) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for inner in data.values() if isinstance(data, dict) else data:
            yield from _strings(inner)


def _with_link_targets(path: Path) -> Iterator[Path]:
    """Yield a path and its links' targets. A model from the hub is a folder of links to blobs."""
    yield from (path, path.resolve())
    with contextlib.suppress(OSError):
        for link in filter(Path.is_symlink, list(path.iterdir()) if path not in _SHARED else ()):
            if link.is_file():
                # Inside, a relative link starts from the path that was mounted.
                written = Path(os.path.normpath(path / link.readlink()))
                yield from (target.parent for target in (written, link.resolve()) if target.exists())


def _may_mount(image: Image, path: Path) -> bool:
    """Return whether a mount would leave the image's system, its Python and its vLLM in view."""
    hides = any(Path(own).is_relative_to(path) or path.is_relative_to(own) for own in image.own_folders)
    return len(path.parts) > 1 and path.parts[1] not in _SYSTEM and not hides
