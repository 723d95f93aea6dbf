"""What a test asks an engine to be, and how that is spelled on a command line."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.support.command_line import Option, option_values, split_options, write_options
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import parse_yaml, read_text
from pytest_vllm_repro.support.redact import learn_secrets, public_variables, redact_data, redact_words

BACKEND = "distributed_executor_backend"

_OWNED_FLAGS = ("host", "port", "uds")
_DEVICE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")

Model = GeneratedModel | str | os.PathLike[str]


# On a GPU a thread may wait minutes for a kernel to be tuned. Work on the CPU shows in the stacks.
HANG_SECONDS_ON_GPU, HANG_SECONDS_ON_CPU = 300, 60


@dataclass(frozen=True)
class Deadlines:
    """The seconds that an engine has to begin serving, and for its next token."""

    start: float
    hang: float

    def for_real_cards(self) -> "Deadlines":
        """Return those of a simulated trial, as its evidence needs them."""
        return Deadlines(self.start, HANG_SECONDS_ON_GPU) if self.hang == HANG_SECONDS_ON_CPU else self


@dataclass(frozen=True)
class Launch:
    model: GeneratedModel | str
    args: tuple[str, ...] = ()
    flags: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    """What its `--config` file holds. The command line goes over it."""

    @property
    def options(self) -> dict[str, Any]:
        """Every option that the test gives, in its arguments, flags and config file, by its long name."""
        return option_values(self._given())

    def sets(self, flag: str) -> bool:
        """Return whether the test itself decides this option, in any spelling."""
        named = (option.name for option in self._given())
        return flag in self.flags or flag in self._configured() or flag in named

    def value(self, flag: str) -> str | None:
        """Return the first value of the option's last use: `""` for a switch, None if absent or off."""
        last = next((option for option in reversed(self._given()) if option.name == flag), None)
        return None if last is None or last.negated else "".join(last.values[:1])

    def words(self, defaults: Mapping[str, Any] | None = None) -> list[str]:
        unset = {name: value for name, value in (defaults or {}).items() if not self.sets(name)}
        return [*self.args, *write_options({**unset, **self.flags})]

    def _given(self) -> list[Option]:
        return split_options([*write_options(self._configured()), *self.words()], has_model=True)

    def _configured(self) -> dict[str, Any]:
        """Return the config file as flags. vLLM passes over a false value, and the address is ours."""
        flags = {
            name.replace("-", "_"): None if value is False else value for name, value in self.config.items()
        }
        return {name: value for name, value in flags.items() if name not in ("model", *_OWNED_FLAGS)}

    def inlined(self) -> "Launch":
        """Return this launch with flags in place of its `--config` file."""
        if not self.config:
            return self
        options = split_options(self.args, has_model=True)
        args = tuple(word for option in options if option.name != "config" for word in option.words)
        own = Launch(
            self.model, args, {name: value for name, value in self.flags.items() if name != "config"}
        )
        configured = {name: value for name, value in self._configured().items() if not own.sets(name)}
        return replace(own, flags={**configured, **own.flags}, env=self.env)

    def learn_secrets(self) -> None:
        """Have the secrets of this launch redacted in all output from now on."""
        learn_secrets(self.env, all_unknown=True)
        redact_words([str(self.model)] if isinstance(self.model, str) else [])
        redact_words([*write_options(self.config), *self.words()])

    def without_secrets(self) -> "Launch":
        """Return a copy that can be stored."""
        self.learn_secrets()
        data = self.to_json()
        flags, config = (redact_data(data[name], learn=True) for name in ("flags", "config"))
        args, env = tuple(redact_words(self.args)), public_variables(self.env)
        return replace(self, args=args, flags=flags, env=env, config=config)

    def to_json(self) -> dict[str, Any]:
        model: object = self.model
        if isinstance(model, GeneratedModel):
            model = {"generated": model.config, **model.parts}
        flags, config = json.loads(json.dumps([self.flags, self.config], default=str))
        return {
            "model": model,
            "args": list(self.args),
            "flags": flags,
            "env": dict(self.env),
            "config": config,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Launch":
        if not isinstance(model := data["model"], str):
            parts = dict(model)
            model = GeneratedModel(parts.pop("generated"), **parts)
        return cls(model, tuple(data["args"]), data["flags"], data["env"], data.get("config", {}))


def describe_launch(
    model: Model | None = None, /, *args: object, env: Mapping[str, object] | None = None, **flags: Any
) -> Launch:
    """Check the arguments of `vllm_serve` and of the `vllm` marker."""
    if isinstance(model, str) and model.startswith("--"):
        model, args = None, (model, *args)
    launch = Launch("", checked_args(args), flags, checked_env(env))
    config = parse_config(read_text(Path(path)), path) if (path := launch.value("config")) else {}
    model = config.get("model") if model is None else model
    if not isinstance(model, GeneratedModel | str | os.PathLike) or model == "":
        raise BadInput(
            f"{model!r} is not a model: give models.llama(), a folder's path or a hub name, "
            "as the first argument or as `model:` in the config= file"
        )
    launch = replace(
        launch, model=model if isinstance(model, GeneratedModel) else os.fspath(model), config=config
    )
    for owned in _OWNED_FLAGS:
        if launch.value(owned) is not None or (owned == "uds" and owned in config):
            raise BadInput(f"the plugin chooses --{owned}; remove it and read engine.url")
    launch.learn_secrets()
    return launch


def parse_config(text: str, path: str) -> dict[str, Any]:
    """Return the options in the text of a `--config` file, as JSON data."""
    config = next(iter(parse_yaml(text, f"the config file {path}")), None)
    if not isinstance(config, dict):
        raise BadInput(f"the config file {path} holds no options. Write one `name: value` to a line.")
    return dict(json.loads(json.dumps(config, default=str, skipkeys=True)))


def checked_args(args: Sequence[object]) -> tuple[str, ...]:
    for arg in args:
        if isinstance(arg, bool) or not isinstance(arg, str | int | float | os.PathLike):
            raise BadInput(f"{arg!r} is not a command-line word: pass each word as a string of its own")
    return tuple(map(str, args))


def checked_env(env: Mapping[str, object] | None) -> dict[str, str]:
    if env is None:
        return {}
    if not isinstance(env, Mapping):
        raise BadInput(f"env={env!r}: give a dict of variable names and values")
    for name, value in env.items():
        if not isinstance(name, str) or not (name.isascii() and name.isidentifier()):
            raise BadInput(f"env: {name!r} is not a variable name")
        if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike):
            raise BadInput(f"env[{name!r}] is {value!r}: give the value as a string")
        if name in _DEVICE_VARIABLES:
            raise BadInput(f"the plugin sets {name} to the leased devices; ask for them with the gpu marker")
    return {name: str(value) for name, value in env.items()}
