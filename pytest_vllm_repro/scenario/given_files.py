"""The files that an engine was given: finding them, and pointing a scenario at their copies."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pytest_vllm_repro.guest.replay.player import EVIDENCE
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.support.command_line import split_options, typed
from pytest_vllm_repro.support.redact import READ_BY_ENGINES, may_name_secret

_MOST_BYTES = 64 << 20
_MOST_FILES = 500
# Any other folder is one that the engine writes to, or holds who knows what.
_MARKS_OF_INPUT = ("config.json", "adapter_config.json", "params.json", "tokenizer_config.json")
_EVERYTHING = r".*"
# A model's folder can also hold checkpoints, training data and the trainer's settings with its tokens.
_MODEL_FILES = (
    r"(?:\d+_\w+/)?(?:(?:\w*config|tokenizer|vocab|added_tokens|special_tokens_map|params|modules|tekken"
    r"|chat_template|[^/]*\.index)[\w.]*\.json|[^/]*\.(?:safetensors|gguf|jinja|py|tiktoken|model(?:\.v\w+)?)"
    r"|(?:pytorch_model|adapter_model|new_embeddings|consolidated|model)[^/]*\.(?:bin|pth?)|(?:merges|vocab)\.txt)"
    r"|additional_chat_templates/[^/]*"
)
# Of a folder of media, only the files that requests name are copied.
_MEDIA_FOLDER, _MEDIA_FILE = "media folder", "media file"
# On a search path, tests and data are not the engine's.
_MODULES = r"(?:.*/)?(?:(?!test_|conftest)[^/]*\.(?:py|so)|[^/]*\.(?:dist|egg)-info/[^/]*)"


def named_paths(launch: Launch) -> dict[str, str]:
    """Map each path that a launch names, as it was written, to the pattern of its files that count."""
    named = dict(_inputs(launch.model)) if isinstance(launch.model, str) else {}
    if isinstance(launch.model, GeneratedModel) and os.path.isdir((own := launch.model.own_files).source):
        named[own.source] = "|".join(map(re.escape, own.names))
    for option in split_options([*launch.words(), *launch.inlined().words()], has_model=True):
        for value in option.values:
            if option.name == "allowed_local_media_path" and len(Path(value).parts) > 2:
                named[value] = _MEDIA_FOLDER
            elif not may_name_secret(".".join([option.name, *option.keys])):
                named.update(_inputs(value))
    for name, value in launch.env.items():
        if name == "PYTHONPATH":
            named.update((path, _MODULES) for path in value.split(os.pathsep) if os.path.isdir(path))
        elif READ_BY_ENGINES.match(name) and not may_name_secret(name) and not name.startswith("LD_"):
            named.update(_inputs(value))
    return named


def _inputs(data: object) -> Iterator[tuple[str, str]]:
    """Yield the paths in a word, which may be a path, NAME=PATH, or JSON that holds some."""
    if isinstance(data, dict):
        for name, value in data.items():
            yield from () if may_name_secret(name) else _inputs(value)
    elif isinstance(data, list):
        for value in data:
            yield from _inputs(value)
    elif isinstance(data, str):
        if os.path.isfile(data) and re.search(r"[./]", data):
            yield data, _EVERYTHING
        elif data and any(os.path.isfile(os.path.join(data, mark)) for mark in _MARKS_OF_INPUT):
            yield data, _MODEL_FILES
        elif data.startswith(("{", "[")) and not isinstance(parsed := typed(data), str):
            yield from _inputs(parsed)
        elif "=" in data:
            yield from _inputs(data.partition("=")[2])


def paths_in_request(body: object) -> dict[str, str]:
    """Return the adapter and the media files that a request names, as `named_paths` does."""
    named = dict(_inputs(body.get("lora_path"))) if isinstance(body, dict) else {}

    def note_media(text: str) -> str:
        if text.startswith("file://"):
            named[unquote(text.removeprefix("file://"))] = _MEDIA_FILE
        return text

    with_texts(body, note_media)
    return named


class GivenFiles:
    def __init__(self, results: Path) -> None:
        self._results = results.resolve()
        self.contents: dict[str, bytes] = {}
        """The copies, by their paths in the evidence folder."""
        self.left_in_place: list[str] = []
        """Too large to copy, or gone."""
        self._new_paths: dict[str, str] = {}
        self._media_folders: dict[Path, str] = {}

    def add(self, named: Mapping[str, str]) -> None:
        for written, pattern in named.items():
            if pattern == _MEDIA_FILE:
                self._add_media(written)
            if pattern == _MEDIA_FILE or written in self._new_paths:
                continue
            source = Path(os.path.abspath(written))
            name = f"files/{source.name}"
            if f"{EVIDENCE}/{name}" in self._new_paths.values():
                name = f"files/{len(self._new_paths)}-{source.name}"
            try:
                self.contents |= self._read(source, pattern, name)
                self._new_paths[written] = f"{EVIDENCE}/{name}"
            except OSError:
                self.left_in_place.append(str(source))
                self._new_paths[written] = str(source)

    def _add_media(self, written: str) -> None:
        """Copy a media file. One outside the allowed folders was refused by the engine, so it stays out."""
        for folder, name in self._media_folders.items():
            source = Path(os.path.abspath(written))
            is_inside = os.path.isfile(source) and source.resolve().is_relative_to(folder.resolve())
            if is_inside and source.is_relative_to(folder):
                copy = f"{name}/{source.relative_to(folder)}"
                try:
                    self.contents |= {} if copy in self.contents else self._read(source, _EVERYTHING, copy)
                except OSError:
                    self.left_in_place.append(str(source))

    def _read(self, source: Path, pattern: str, name: str) -> dict[str, bytes]:
        if pattern == _MEDIA_FOLDER and source.is_dir():
            self._media_folders[source] = name
            return {f"{name}/README": b"This folder holds the media files that the requests named.\n"}
        found = list(islice(source.rglob("*"), 10 * _MOST_FILES)) if source.is_dir() else [source]
        files = [
            path
            for path in found
            if path.is_file()
            and re.fullmatch(pattern, str(path.relative_to(source)))
            and not any(part.startswith(".") for part in path.relative_to(source).parts)
            and (
                path == source
                or not path.is_relative_to(self._results)
                or source.is_relative_to(self._results)
            )
        ]
        size = sum(map(len, self.contents.values())) + sum(path.stat().st_size for path in files)
        if not 0 < len(files) <= _MOST_FILES or len(found) == 10 * _MOST_FILES or size > _MOST_BYTES:
            raise OSError(f"{source} is not copied")
        return {str(name / path.relative_to(source)): path.read_bytes() for path in files}

    def pointing_at_copies(self, data: Any) -> Any:
        if not self._new_paths:
            return data
        paths = "|".join(map(re.escape, sorted(self._new_paths, key=len, reverse=True)))
        whole_path = re.compile(rf"""(?:(?<![^"=:])|(?<=file://))(?:{paths})(?![^"/:])""")
        return with_texts(data, lambda text: whole_path.sub(lambda found: self._new_paths[found[0]], text))


def with_texts(data: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of JSON-like `data` in which every string is changed."""
    if isinstance(data, Mapping):
        return {name: with_texts(value, change) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [with_texts(value, change) for value in data]
    return change(data) if isinstance(data, str) else data
