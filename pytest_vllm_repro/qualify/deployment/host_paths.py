"""Finds on this host the files that a server's flags and variables name."""

import os
import re
from pathlib import Path

from pytest_vllm_repro.qualify.deployment.service import Mount, Service
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, known, why_unknown
from pytest_vllm_repro.support.errors import BadInput

IN_THE_IMAGE = "is in no mount, so only the image can have it"
_NOT_HERE = "does not exist"
_PATH = re.compile(r"""(?:^|(?<=[="]))(?:(?:~|\.\.?)?/[^"=]+|[\w./-]+\.(?:jinja2?|ya?ml|py|gguf))(?=$|")""")


class HostPaths:
    def __init__(self, service: Service, folder: Path) -> None:
        """The files that the deployment spells out get paths below `folder`."""
        self._service, self._folder = service, folder
        self.unused = [*service.context.mounts, *service.mounts]
        self.mounts: dict[str, str] = {}
        self.missing: dict[str, str] = {}
        self.files: dict[Path, str] = {}

    def model(self, name: str) -> str:
        found = self._service.mount_over(name)
        if found and found[0].hub_model and not found[1]:
            self._use(found[0], found[0].hub_model)
            return found[0].hub_model
        return self.in_word(name) if _PATH.fullmatch(name) else self.find(name) or name

    def in_word(self, word: str) -> str:
        """Return `word` with this host's paths. It may be a path, NAME=PATH, or JSON that holds some."""
        return _PATH.sub(lambda found: self.find(found[0]) or self._lacking(found[0]), word)

    def read(self, path: str) -> str:
        """Return the text of a config file. It may hold a key, so no copy of it is written."""
        if (text := self._service.text_of(path)) is None:
            why = self.missing[self._lacking(path)]
            raise BadInput(f"{path} {why}. {how_to_supply(path, why)}")
        if found := self._service.mount_over(path):
            self._use(found[0])
        return known(text, f"the config file {path}")

    def find(self, path: str) -> str | None:
        written, found = self._service.written_to(path), self._service.mount_over(path)
        if written is not None and not is_unknown(written):
            copy = self._folder / _as_name(self._service.absolute(path))
            self.files[copy] = written
            return str(copy)
        if (file := self._service.on_this_host(path)) is None and found:
            base = self._folder / _as_name(found[0].target)
            spelled_out = {base / name: text for name, text in found[0].files.items() if ".." not in name}
            named = {
                name: known(text, path)
                for name, text in spelled_out.items()
                if name.is_relative_to(base / found[1])
            }
            self.files |= named
            file = base / found[1] if named else None
        elif file and not os.path.exists(file):
            file = None
        if file and found:
            self._use(found[0])
        return str(file) if file else None

    def _use(self, mount: Mount, description: str = "") -> None:
        self.unused = [other for other in self.unused if other.target != mount.target]
        self.mounts[mount.target] = description or str(mount.source or mount.origin)

    def _lacking(self, path: str) -> str:
        why = IN_THE_IMAGE if self._service.in_container else _NOT_HERE
        if is_unknown(absolute := self._service.absolute(path)):
            why = f"lies in a folder that is not known, since {why_unknown(absolute)}"
        elif found := self._service.mount_over(path):
            mount, inside = found
            self.unused = [other for other in self.unused if other.target != mount.target]
            why = (
                f"is {mount.source / inside}, which does not exist"
                if mount.source
                else f"is on {mount.origin}"
            )
        self.missing[path] = why
        return path


def how_to_supply(path: str, why: str) -> str:
    mount = f"--mount ./COPY:{path if path.startswith('/') else '/ITS/ABSOLUTE/PATH'}"
    start = "Correct the path, say" if why == _NOT_HERE else "Say"
    return f"{start} where this host has it with {mount}, or name a model with --model."


def _as_name(path: str) -> str:
    return re.sub(r"[^\w.-]+", "-", path).strip("-.")
