"""From a service as its file states it, to a server that can be started on this host."""

import json
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from pytest_vllm_repro.qualify.deployment.host_paths import IN_THE_IMAGE as IN_THE_IMAGE
from pytest_vllm_repro.qualify.deployment.host_paths import HostPaths
from pytest_vllm_repro.qualify.deployment.host_paths import how_to_supply as how_to_supply
from pytest_vllm_repro.qualify.deployment.reader import read_service
from pytest_vllm_repro.qualify.deployment.service import Context, Service, short_mount
from pytest_vllm_repro.qualify.deployment.unknown import (
    is_unknown,
    is_wholly_unknown,
    known,
    why_unknown,
    with_reasons,
)
from pytest_vllm_repro.scenario.launch import parse_config
from pytest_vllm_repro.scenario.sizes import device_count
from pytest_vllm_repro.support.command_line import (
    Option,
    is_switch,
    read_options,
    split_options,
    write_options,
)
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.redact import (
    is_public_variable,
    is_secret_name,
    learn_secrets,
    may_name_secret,
    public_variables,
    redact,
    redact_words,
)

_HUB_CACHE = "/root/.cache/huggingface"
# The trial gives an engine its own address and devices, and talks to it on loopback without a key.
_OF_THE_SITE = re.compile(
    r"host|port|uds|api_key|ssl_\w+|enable_ssl_refresh|root_path|otlp_\w+|device_ids|download_dir"
)
_SITE_VARIABLES = re.compile(
    r"\w+_VISIBLE_DEVICES|(?:NVIDIA|OTEL|SLURM)_\w+|\w+_SOCKET_IFNAME|MASTER_(?:ADDR|PORT)|"
    r"VLLM_(?:HOST_IP|PORT|API_KEY)|PATH|HOME|LD_LIBRARY_PATH"
)
# These only say where things are kept or reached, so a server can be judged without their values.
_ONLY_PLACES = re.compile(r"(?i)\w*(?:_proxy|_home|tmpdir|cache(?:_dir|_root)?|log_(?:dir|file))")
_IN_A_STORE = re.compile("comes from the (?:ConfigMap|Secret) ")
_JOINS_OTHER_SERVERS = re.compile(r"kv_producer|kv_consumer|Nixl|P2p|MooncakeConnector|MoRIIO")
_NAME_NO_FILES = ("served_model_name", "disable_access_log_for_endpoints", "ignore_patterns")
_TYPOGRAPHIC = re.compile("^[\u2013\u2014\u2018\u201c\xa0]|\xa0(?:-|$)|^-[\\w-]+\xa0")
_MOST_WORDS = 2000


@dataclass
class Deployment:
    name: str
    image: str | None
    gpus: str | None
    """As the file reserves them."""
    module: str | None
    """What `python -m` runs, where the file does not use `vllm serve`."""
    version: str | None = None
    """The release that a start-up log states."""
    merged_files: list[str] = field(default_factory=list)
    """The files that were read with the given one, such as a compose override."""
    model: str = ""
    options: list[list[str]] = field(default_factory=list)
    """Each option of `vllm serve`, with its values."""
    env: dict[str, str] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    """Where this host has what the container sees."""
    left_out: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    """The paths that this host lacks, each with what is known of it."""
    unread: dict[str, str] = field(default_factory=dict)
    """The variables that the server gets from elsewhere, each with the way to supply them."""
    files: dict[Path, str] = field(default_factory=dict)
    """What the file spells out, as in a ConfigMap, and a flag names. `write_files` makes these."""
    switched_off: list[str] = field(default_factory=list)
    """The false values of a config file. Older releases ignore them, so each build must read them itself."""

    @property
    def args(self) -> list[str]:
        return [word for option in self.options for word in option]

    @property
    def flags(self) -> dict[str, object]:
        return read_options(self.args, has_model=True)

    @property
    def devices(self) -> int:
        return device_count(self.flags)

    def without(self, names: Sequence[str]) -> "Deployment":
        return replace(self, options=[words for words in self.options if option_name(words[0]) not in names])

    def write_files(self) -> None:
        for path, text in self.files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")

    def to_json(self) -> dict[str, Any]:
        shown = {"args": redact_words(self.args), "env": public_variables(self.env), "devices": self.devices}
        return {name: value for name, value in vars(self).items() if name not in ("options", "files")} | shown

    def lines(self) -> list[str]:
        reserved = f" (the file reserves {self.gpus})" if self.gpus else ""
        rows = [
            ("also read", ", ".join(self.merged_files)),
            ("image", self.image or ""),
            ("version", self.version or ""),
            ("model", self.model),
            ("flags", shlex.join(redact_words(self.args))),
            ("config", ", ".join(f"{name}: false" for name in self.switched_off)),
            ("variables", shlex.join(map("=".join, public_variables(self.env).items()))),
            ("devices", f"{self.devices}{reserved}"),
            *(("mount", f"{inside} is {outside}") for inside, outside in self.paths.items()),
            *(("left out", text) for text in self.left_out),
            *(("missing", f"{path} {why}") for path, why in self.missing.items()),
            *(("missing", f"{variables}. {fix}.") for variables, fix in self.unread.items()),
        ]
        return [redact(f"{heading:<10} {text}") for heading, text in rows if text]


def option_name(word: str) -> str:
    return split_options([word])[0].name


def read_deployment(
    source: str, files: Path, service: str | None = None, model: str | None = None, mounts: Sequence[str] = ()
) -> Deployment:
    """Read a deployment. Files that `source` spells out, such as a ConfigMap's, get paths below `files`."""
    context = Context([short_mount(text, Path.cwd()) for text in mounts])
    for text, mount in zip(mounts, context.mounts, strict=True):
        if not (mount.source and mount.source.exists()):
            raise BadInput(f"--mount {text}: write ./FOLDER:/path/in/container, with a folder that exists.")
    stated = read_service(source, service, context)
    _check_count(stated.name, len(stated.command) + len(stated.env))
    context.spend(size=sum(map(len, [*stated.command, *stated.env.values()])))
    learn_secrets({name: value for name, value in stated.env.items() if not is_unknown(value)})
    redact_words(word for word in stated.command if not is_unknown(word))
    deployment = Deployment(
        stated.name, stated.image, stated.gpus, stated.module, stated.version, stated.merged_files
    )
    deployment.left_out = list(stated.left_out)
    deployment.unread = {with_reasons(source): with_reasons(fix) for source, fix in stated.unread.items()}
    host = HostPaths(stated, files)
    deployment.paths, deployment.missing, deployment.files = host.mounts, host.missing, host.files
    named, options = _with_config(*_model_and_options(stated.command), host, deployment)
    if not (model or named or stated.command[:1] == ["--config"]):
        raise BadInput(f"{stated.name} names no model. Give it with --model.")
    deployment.model = os.path.abspath(model) if model and os.path.exists(model) else model or ""
    deployment.model = deployment.model or (host.model(known(named, "the model")) if named else "")
    _take_options(options, deployment, stated, host)
    _check_is_alone(deployment.flags)
    if deployment.switched_off:
        deployment.files[files / "config.yaml"] = yaml.dump(dict.fromkeys(deployment.switched_off, False))
        deployment.options.append(["--config", str(files / "config.yaml")])
    if named and named != deployment.model and "served_model_name" not in deployment.flags and not model:
        deployment.options.append(["--served-model-name", named])
    _take_variables(stated, deployment, host)
    deployment.left_out += [f"the mount at {mount.target}, which no flag names" for mount in host.unused]
    if is_unknown(image := deployment.image or ""):
        deployment.image = None
        deployment.left_out.append(f"the image, since {why_unknown(image)}")
    deployment.left_out = [*map(with_reasons, deployment.left_out)]
    deployment.gpus = deployment.gpus and with_reasons(deployment.gpus)
    return deployment


def _check_count(name: str, words: int) -> None:
    if words > _MOST_WORDS:
        raise BadInput(f"{name} has over {_MOST_WORDS:,} arguments and variables, which is the limit.")


def _model_and_options(words: list[str]) -> tuple[str, list[Option]]:
    """Return the model, which is a positional word or the last `--model`, and the other options."""
    models: dict[str, str] = {}
    kept: list[str] = []
    last = Option("", (), ())
    if pasted := next(filter(_TYPOGRAPHIC.search, words), None):
        raise BadInput(
            f"{with_reasons(redact(pasted))!a} has a typographic dash, quote or space. Type it again."
        )
    for option in split_options(words):
        word = option.words[0]
        if joined := next(filter(None, (re.match(r"(--[\w-]+)\s", word) for word in option.words)), None):
            raise BadInput(
                f"{joined[1]} and its value are one word. Make them two items, or join them with =."
            )
        if option.name == "model" or not (option.name or models or word.startswith("-")):
            models[option.name], last = "".join(option.values), Option("", (), ())
        elif option.name or (last.values and not is_unknown(word) and not _OF_THE_SITE.fullmatch(last.name)):
            # A further word can be a value of a list option that is newer than this package.
            kept, last = [*kept, *option.words], option if option.name else last
        else:
            hint = f" {last.flag} takes no value." if last.name and is_switch(last.name) else ""
            shown = redact(known(word, "an argument"))
            raise BadInput(f"{shown!r} is neither the model nor an option.{hint} Correct the command.")
    # An unknown word in the model's place can stand for options too, unless its name says otherwise.
    if is_wholly_unknown(first := models.get("", "")):
        is_the_model = "model" not in models and re.search(
            r"(?i)model|ckpt|checkpoint|\$1", why_unknown(first)
        )
        known("" if is_the_model else first, "an argument")
    return models.get("") or models.get("model", ""), split_options(kept, has_model=True)


def _with_config(
    model: str, options: list[Option], host: HostPaths, deployment: Deployment
) -> tuple[str, list[Option]]:
    """Put the options of the `--config` file in its place. The command line goes over the file."""
    own = [option for option in options if option.name != "config"]
    for option in (option for option in options if option.name == "config" and option.values):
        path = known(option.values[0], "--config")
        if option.words[0] != "--config":
            raise BadInput(
                f"vLLM accepts --config={path}, but does not read the file. Write it as two words."
            )
        config = parse_config(host.read(path), path)
        deployment.switched_off = [name for name, value in config.items() if value is False]
        words = write_options(
            {name: value for name, value in config.items() if value is not False and name != "config"}
        )
        _check_count(path, len(words) + len(own))
        redact_words(words)
        configured_model, configured = _model_and_options(words)
        given = {option.name for option in own}
        own[:0] = [option for option in configured if option.name not in given]
        model = model or configured_model
    return model, own


def _take_options(options: list[Option], deployment: Deployment, stated: Service, host: HostPaths) -> None:
    of_the_site = []
    for option in options:
        if _OF_THE_SITE.fullmatch(option.name):
            for further in option.values[1:]:  # An unknown word can stand for other options.
                known(further, f"an argument after {option.flag}")
            of_the_site.append(option.flag)
        elif option.name == "hf_token" and len(option.values) == 1:
            stated.env["HF_TOKEN"] = option.values[0]
        else:
            values = [known(value, f"the value of {option.flag}") for value in option.values]
            is_text = option.name in _NAME_NO_FILES or is_secret_name(option.name)
            deployment.options.append(option.spelled(values if is_text else map(host.in_word, values)))
    if of_the_site:
        deployment.left_out.append(f"options that belong to the host: {', '.join(of_the_site)}")


def _check_is_alone(flags: dict[str, object]) -> None:
    ranks = str(flags.get("data_parallel_size", 1))
    signs = {
        "--nnodes": str(flags.get("nnodes", 1)) != "1",
        "--headless": flags.get("headless"),
        "--data-parallel-address": "data_parallel_address" in flags,
        "--data-parallel-rank": "data_parallel_rank" in flags or flags.get("data_parallel_start_rank"),
        "--data-parallel-size-local": str(flags.get("data_parallel_size_local", ranks)) != ranks,
        "--kv-transfer-config": _JOINS_OTHER_SERVERS.search(json.dumps(flags.get("kv_transfer_config"))),
    }
    if flag := next((flag for flag, is_present in signs.items() if is_present), None):
        raise BadInput(f"{flag} makes this server one of several, and qualify runs one. Leave it out.")


def _take_variables(stated: Service, deployment: Deployment, host: HostPaths) -> None:
    of_the_site, command = [], " ".join(stated.command)
    if stated.in_container and "HF_HOME" not in stated.env and (cache := host.find(_HUB_CACHE)):
        deployment.env["HF_HOME"] = cache
    for name, value in stated.env.items():
        is_needed = not (
            is_secret_name(name) or _ONLY_PLACES.fullmatch(name) or re.search("_(?:TOKEN|KEY)_", name)
        )
        if _SITE_VARIABLES.fullmatch(name) or not name.isidentifier():
            of_the_site.append(name)
        elif is_unknown(value) and is_needed and _IN_A_STORE.search(why := why_unknown(value)):
            deployment.unread[f"the value of {name}, since {why}"] = "Export it, or add that to the file"
        elif is_unknown(value) and (not is_needed or "comes from" in why_unknown(value)):
            deployment.left_out.append(
                f"{name}, since {why_unknown(value)}. Export it if the server needs it."
            )
        elif known(value, f"the value of {name}").startswith("/"):
            if path := host.find(value):
                deployment.env[name] = path
            else:
                of_the_site.append(name)
        # A value that is not known to be safe is hidden wherever it appears, which would hide these flags.
        elif _only_fills_in(name, value, command):
            deployment.left_out.append(f"{name}, which only fills in the command")
        elif value or not may_name_secret(name):
            deployment.env[name] = value
    if of_the_site:
        deployment.left_out.append(f"variables that belong to the host: {', '.join(of_the_site)}")


def _only_fills_in(name: str, value: str, command: str) -> bool:
    is_unlisted = not may_name_secret(name) and not is_public_variable(name, value)
    return is_unlisted and all(word.strip("'\"") in command for word in value.split()[:100])
