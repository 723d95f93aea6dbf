"""The services of a compose file, with its override, `include` and `extends`."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pytest_vllm_repro.qualify.deployment.documents import (
    Replacing,
    Unquoted,
    as_text,
    listed,
    yaml_documents,
)
from pytest_vllm_repro.qualify.deployment.service import (
    Context,
    Mount,
    PastLimit,
    Service,
    mount_of,
    not_set,
    own_settings,
    short_mount,
)
from pytest_vllm_repro.qualify.deployment.unknown import is_unknown, known, with_reasons
from pytest_vllm_repro.qualify.deployment.variables import compose_variables, docker_variables, interpolate
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import USUAL
from pytest_vllm_repro.support.redact import learn_secrets

Entry = dict[str, Any]

_READ = (
    "image entrypoint command environment env_file volumes configs deploy gpus extends working_dir".split()
)
_QUOTING = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_WORD = re.compile(rf"""(?:[^\s"'\\;&|<>]|{_QUOTING.pattern})++|(?P<stray>\S)""", re.DOTALL)
# Compose merges the first override that it finds into a file with one of its default names.
_DEFAULT_NAME = re.compile(r"(?:docker-)?compose\.ya?ml")
_OVERRIDES = [
    f"{prefix}compose.override.{ending}" for prefix in ("", "docker-") for ending in ("yml", "yaml")
]


def compose_services(document: Entry, path: Path, context: Context) -> Iterator[Service]:
    project = _Project(path.parent, context, os.environ, [".env"])
    files = project.files_with(path)
    documents = [document if file == path else project.load(file) for file in files]
    yield from project.services(documents, [file.name for file in files if file != path])


class _Project:
    def __init__(
        self, folder: Path, context: Context, outer: Mapping[str, str], env_files: list[str]
    ) -> None:
        self._folder, self._context = folder, context
        self._variables = dict(outer)
        for file in (folder / name for name in env_files if os.path.isfile(folder / name)):
            self._variables = compose_variables(context.read(file), file, outer, context) | self._variables
        learn_secrets({name: value for name, value in self._variables.items() if not is_unknown(value)})

    def files_with(self, path: Path) -> list[Path]:
        """Return the files that a plain `docker compose up` would merge, if `path` is one of them."""
        chosen = [self._folder / name for name in self._variables.get("COMPOSE_FILE", "").split(":") if name]
        if path in chosen:
            return chosen
        overrides = [self._folder / name for name in _OVERRIDES if os.path.isfile(self._folder / name)]
        if path in overrides:
            return [
                *sorted(file for file in self._folder.iterdir() if _DEFAULT_NAME.fullmatch(file.name))[:1],
                path,
            ]
        return [path, *overrides[:1]] if _DEFAULT_NAME.fullmatch(path.name) else [path]

    def load(self, path: Path) -> Entry:
        return dict(next(iter(yaml_documents(self._context.read(path, USUAL), path)), {}))

    def services(self, documents: list[Entry], merged_files: list[str]) -> Iterator[Service]:
        entries: dict[str, Entry] = {}
        configs: Entry = {}
        for document in documents:
            for included in listed(self._filled(document.get("include"))):
                with self._context.nested():
                    yield from list(self._included(included))
            configs |= self._filled(document.get("configs") or {})
            for name in (services := document.get("services") or {}):
                entries[name] = _merged(entries.get(name, {}), self._extended(services, name, self._folder))
        for name, entry in entries.items():
            service = Service(
                self._context, self._folder, str(name), in_container=True, merged_files=merged_files
            )
            try:
                self._fill_in(service, _plain(entry), configs)
            except PastLimit:
                raise
            except BadInput as problem:
                service.problem = problem
            yield service

    def _included(self, included: str | Entry) -> Iterator[Service]:
        settings = included if isinstance(included, dict) else {"path": included}
        files = [self._folder / known(name, "an included file") for name in listed(settings["path"])]
        folder = self._folder / settings.get("project_directory", files[0].parent)
        env_files = [str(self._folder / name) for name in listed(settings.get("env_file"))] or [".env"]
        project = _Project(folder, self._context, self._variables, env_files)
        return project.services([project.load(file) for file in files], [file.name for file in files])

    def _filled(self, data: Any) -> Any:
        """Return `data` with the project's variables filled in."""
        self._context.spend(0.02, size=len(data) if isinstance(data, str) else 0)
        if isinstance(data, Replacing):
            return Replacing(self._filled(data.value))
        if isinstance(data, dict):
            return {name: self._filled(value) for name, value in data.items()}
        if isinstance(data, list):
            return [self._filled(value) for value in data]
        return interpolate(data, self._variables, self._context) if "$" in (data or "") else data

    def _extended(self, services: Entry, name: str, folder: Path) -> Entry:
        entry = {
            key: _normal(key, value, folder) for key, value in self._filled(services[name] or {}).items()
        }
        if not (base := entry.get("extends")):
            return entry
        base = base if isinstance(base, dict) else {"service": base}
        if "file" in base:
            file = folder / known(base["file"], f"the file that {name} extends")
            services, folder = self.load(file)["services"], file.parent
        with self._context.nested():
            return dict(_merged(self._extended(services, base["service"], folder), entry))

    def _fill_in(self, service: Service, entry: Entry, configs: Entry) -> None:
        service.image, service.gpus = entry.get("image"), _gpus(entry)
        service.workdir = as_text(entry.get("working_dir"))
        service.entrypoint, service.command = _words(entry.get("entrypoint")), _words(entry.get("command"))
        if entry.get("entrypoint") is not None and not service.entrypoint:  # It clears the image's.
            service.entrypoint, service.command = service.command[:1], service.command[1:]
        for file in entry.get("env_file") or ():
            self._read_env_file(service, file)
        unset = []
        for name, value in (entry.get("environment") or {}).items():
            known(name, f"the name of a variable of {service.name}")
            if (value := self._variables.get(name) if value is None else _variable_text(value)) is None:
                unset.append(name)
                service.env.pop(name, None)
            else:
                service.env[name] = value
        service.mounts = list((entry.get("volumes") or {}).values())
        service.mounts += [_config(config, configs, self._folder) for config in listed(entry.get("configs"))]
        service.left_out += own_settings([str(key) for key in entry if key not in _READ]) + not_set(unset)

    def _read_env_file(self, service: Service, file: Entry) -> None:
        path = Service(self._context, self._folder).on_this_host(file["path"])
        if not (path and os.path.isfile(path)):
            name = f"the env_file {with_reasons(file['path'])}, which does not exist"
            if as_text(file.get("required")).lower() == "false":
                service.left_out.append(name)
            else:
                service.lack_variables(name, "Copy it there")
        elif file.get("format") == "raw":
            values = docker_variables(self._context.read(path))
            service.env |= {name: value for name, value in values.items() if value is not None}
        else:
            outer = service.env | self._variables
            service.env |= compose_variables(self._context.read(path), path, outer, self._context)


def _normal(key: str, value: Any, folder: Path) -> Any:
    """Return a setting in the one form in which it is merged, with its paths from `folder`."""
    if isinstance(value, Replacing):
        return Replacing(_normal(key, value.value, folder))
    if key == "environment" and isinstance(value, list):
        pairs = (as_text(item).partition("=") for item in value)
        return {name: text if equals else None for name, equals, text in pairs}
    if key == "volumes":
        return {mount.target: mount for mount in map(partial(_volume, folder=folder), listed(value))}
    if key == "env_file":
        files = (file if isinstance(file, dict) else {"path": file} for file in listed(value))
        return [file | {"path": os.path.join(folder, os.path.expanduser(file["path"]))} for file in files]
    return Replacing(value) if key in ("command", "entrypoint") else value


def _merged(base: Any, over: Any) -> Any:
    """Merge mappings and join lists. A tag stays, since the result may be merged over another."""
    earlier = base.value if isinstance(base, Replacing) else base
    if isinstance(earlier, dict) and isinstance(over, dict):
        return earlier | {name: _merged(earlier.get(name), value) for name, value in over.items()}
    return earlier + over if isinstance(earlier, list) and isinstance(over, list) else over


def _plain(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _plain(value) for name, value in data.items() if value != Replacing(None)}
    return _plain(data.value) if isinstance(data, Replacing) else data


def _variable_text(value: object) -> str:
    """Return a value as Compose does: `yes` and `12:30` stay as typed, and a number is printed anew."""
    text = as_text(value)
    if isinstance(value, Unquoted):
        if text.lower() in ("true", "false"):
            return text.lower()
        with suppress(ValueError):
            return str(int(text, 8 if re.fullmatch(r"[-+]?0\d+", text) else 0))
        with suppress(ValueError):
            return repr(float(text)).removesuffix(".0")
    return text


def _words(command: object) -> list[str]:
    if not isinstance(command, str):
        return [*map(as_text, listed(command))]
    # A folded YAML block leaves a backslash and a space where the line ended.
    words = list(_WORD.finditer(re.sub(r"\\[ \t]*\n|(?<!\S)\\(?=\s|\Z)", "", command)))
    if stray := next((word["stray"] for word in words if word["stray"]), None):
        if stray in "\"'":
            raise BadInput("a quote in its command is never closed. Correct it.")
        raise BadInput(
            f"Compose ends its command at `{stray}`, as no shell reads it. Quote that, or use `sh -c`."
        )
    return [_QUOTING.sub(_unquoted, word[0]) for word in words]


def _unquoted(found: re.Match[str]) -> str:
    """Remove quotes as Compose does, for which any backslash in double quotes is an escape."""
    text = found[0]
    return (
        text[1:-1] if text[0] == "'" else re.sub(r"(?s)\\(.)", r"\1", text[1:-1] if text[0] == '"' else text)
    )


def _volume(volume: Any, folder: Path) -> Mount:
    if isinstance(volume, str):
        return short_mount(volume, folder)
    return mount_of(volume.get("source", ""), volume["target"], folder, is_path=volume.get("type") == "bind")


def _config(config: Any, configs: Entry, folder: Path) -> Mount:
    name = config if isinstance(config, str) else config["source"]
    target = f"/{name}" if isinstance(config, str) else config.get("target", f"/{name}")
    defined = configs.get(name) or {}
    if "file" in defined:
        return mount_of(defined["file"], target, folder, is_path=True)
    return Mount(
        target, origin=f"the config {name}", files={"": defined["content"]} if "content" in defined else {}
    )


def _gpus(entry: Entry) -> str | None:
    reserved = ((entry.get("deploy") or {}).get("resources") or {}).get("reservations") or {}
    for device in reversed(listed(reserved.get("devices")) + listed(entry.get("gpus"))):
        if not isinstance(device, dict):
            return as_text(device)
        ids = ",".join(map(as_text, listed(device.get("device_ids"))))
        return str(ids.count(",") + 1) if ids else as_text(device.get("count", "all"))
    return None
