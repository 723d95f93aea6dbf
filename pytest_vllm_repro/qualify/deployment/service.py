"""What every kind of deployment file describes: a command, with its variables and the files that it sees."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, refusal, why_unknown
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import Limits, in_units, read_text
from pytest_vllm_repro.support.redact import learn_secrets_in

TEXT_LIMITS = Limits(size=256 << 10)
"""For a script, a unit, a file of variables, and any one value."""
_MOST_STEPS = 10_000
_DEEPEST = 60
_IMAGE_WORKDIR = "/vllm-workspace"


@dataclass(frozen=True)
class Mount:
    target: str
    source: Path | None = None
    """The path on this host."""
    origin: str = ""
    """A description, for a mount that is no path of this host."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Contents that the deployment file spells out, by their paths below `target`. "" is `target` itself."""
    hub_model: str | None = None
    """The model that the cluster downloads to `target`."""


@dataclass
class Context:
    """What the reading of one deployment shares: the user's mounts, and the limits on its work."""

    mounts: list[Mount] = field(default_factory=list)
    _steps: float = 0
    _depth: int = 0

    def spend(self, steps: float = 1, size: int = 0) -> None:
        """Count work, such as one command. `size` is that of the value being made."""
        self._steps += steps
        if size > TEXT_LIMITS.size:
            raise _past_limit(f"a value grows past {in_units(TEXT_LIMITS.size)}")
        if self._steps > _MOST_STEPS:
            raise _past_limit(f"reading it takes more than {_MOST_STEPS:,} steps")

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.spend()
        if self._depth >= _DEEPEST:
            raise _past_limit(f"it is nested more than {_DEEPEST} levels deep")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def read(self, path: Path, limits: Limits = TEXT_LIMITS) -> str:
        """Return the text of a file that the deployment names, and learn its secrets."""
        text = read_text(path, limits)
        # Many small values cost more to parse than their size shows.
        self.spend(20 + len(text) / 500 + sum(map(text.count, ",:[\n")) / 5)
        learn_secrets_in(text[: TEXT_LIMITS.size])
        return text


class PastLimit(BadInput):
    """The whole reading ends, whichever service it came from."""


def _past_limit(problem: str) -> BadInput:
    return PastLimit(str(refusal(f"{problem}, which is the limit", "Give only the server's command")))


@dataclass
class Service:
    context: Context
    folder: Path
    """The deployment file's folder."""
    name: str = "vllm"
    image: str | None = None
    entrypoint: list[str] = field(default_factory=list)
    """Empty for the image's own."""
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    """The variables that the file gives it."""
    inherits_env: bool = False
    """It also gets the variables of whoever starts it."""
    unread_env: str = ""
    """A source of further variables that this host lacks."""
    unread: Mapping[str, str] = field(default_factory=dict)
    """Every such source, with the way to supply it."""
    mounts: list[Mount] = field(default_factory=list)
    written: Mapping[str, str] = field(default_factory=dict)
    """The files that a script writes before it starts the command, by their absolute paths."""
    workdir: str = ""
    """Relative to where the service starts, unless it is absolute."""
    gpus: str | None = None
    in_container: bool = False
    module: str | None = None
    """What `python -m` runs, where that starts the server."""
    version: str | None = None
    """The release that a log states."""
    merged_files: list[str] = field(default_factory=list)
    where: str = "its command"
    """The line that starts it, for messages."""
    problem: BadInput | None = None
    """Why it cannot be read. That matters only if it is the chosen service."""
    left_out: list[str] = field(default_factory=list)

    def lack_variables(self, source: str, fix: str) -> None:
        self.unread_env, self.unread = source, {**self.unread, f"the variables of {source}": fix}

    def absolute(self, path: str) -> str:
        """Return the path as the command sees it. A script may start in its own folder or in ours."""
        path = posixpath.join(self.workdir, path if self.in_container else os.path.expanduser(path))
        if is_unknown(path):
            return path
        if self.in_container:
            return posixpath.normpath(posixpath.join(_IMAGE_WORKDIR, path))
        beside, here = os.path.abspath(self.folder / path), os.path.abspath(path)
        if os.path.isfile(beside) and os.path.isfile(here) and not os.path.samefile(beside, here):
            raise BadInput(f"{path} can mean {beside} or {here}. Run this in the deployment file's folder.")
        return here if os.path.exists(here) and not os.path.exists(beside) else beside

    def mount_over(self, path: str) -> tuple[Mount, str] | None:
        """Return the innermost mount that holds `path`, and the path below its target."""
        inside = PurePosixPath(self.absolute(path))
        over = [
            mount for mount in (*self.context.mounts, *self.mounts) if inside.is_relative_to(mount.target)
        ]
        mount = max(over, key=lambda mount: len(PurePosixPath(mount.target).parts), default=None)
        return (mount, "/".join(inside.relative_to(mount.target).parts)) if mount else None

    def on_this_host(self, path: str) -> Path | None:
        """Return where this host would have `path`, whether or not it exists."""
        if is_unknown(self.absolute(path)):
            return None
        if found := self.mount_over(path):
            return found[0].source and found[0].source / found[1]
        return None if self.in_container else Path(self.absolute(path))

    def written_to(self, path: str) -> str | None:
        return self.written.get(self.absolute(path), self.written.get(str(self.on_this_host(path))))

    def text_of(self, path: str) -> str | None:
        """Return the contents of a file that the command sees, or None if this host lacks it."""
        if (text := self.written_to(path)) is not None:
            return text
        if (file := self.on_this_host(path)) and os.path.isfile(file):
            return self.context.read(file)
        found = self.mount_over(path)
        return found and found[0].files.get(found[1])


def short_mount(text: str, folder: Path) -> Mount:
    """Read `SOURCE:TARGET[:MODE]`, or only the target."""
    parts = re.fullmatch(r"(?:([^:]*):)?([/\0][^:]*)(?::[\w,]+)?", text)
    source, target = (parts[1] or "", parts[2]) if parts else ("", text)
    return mount_of(source, target, folder, is_path=source.startswith(("/", ".", "~")))


def mount_of(source: str, target: str, folder: Path, *, is_path: bool) -> Mount:
    if is_unknown(source):
        return Mount(target, origin=f"a mount for which {why_unknown(source)}")
    if not is_path:
        return Mount(target, origin=f"the volume {source}".strip())
    return Mount(target, Path(os.path.abspath(folder / os.path.expanduser(source))))


def own_settings(names: list[str]) -> list[str]:
    """Return the line for `Service.left_out` that names a container's other settings."""
    return [f"the container's own settings: {', '.join(dict.fromkeys(names))}"] if names else []


def not_set(names: list[str]) -> list[str]:
    """Return the line for `Service.left_out` that names the variables that were taken to be unset."""
    return [f"what depends on {', '.join(dict.fromkeys(names))}: not set here"] if names else []
