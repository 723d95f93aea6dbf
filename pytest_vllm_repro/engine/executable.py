"""A server of the user's own as a `Program`: any command that listens on the port that it is given."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from pytest_vllm_repro.engine.program import Invocation, Place, Program
from pytest_vllm_repro.engine.signs import GivenSigns
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.scenario.given_files import named_paths
from pytest_vllm_repro.scenario.launch import Launch, checked_args, checked_env
from pytest_vllm_repro.support.errors import BadInput, Blocked, Unavailable

_PORT = "{port}"


class Executable(Program):
    """A command of the test's own. Its launch has all the words as arguments."""

    kind, folder_name = "executable", "program"
    why_not_warm = "only vLLM can be forked"

    def __init__(self, launch: Launch, **signs: Any) -> None:
        self.launch, self._settings = launch, signs
        self.signs = GivenSigns(str(launch.model), **signs)

    @classmethod
    def given(
        cls,
        *command: object,
        model: str = "model",
        health: str = "/health",
        probe: Mapping[str, Any] | None = None,
        counters: Sequence[str] = (),
        fatal: str | None = None,
        env: Mapping[str, object] | None = None,
    ) -> Self:
        """Check the arguments of `vllm_program`."""
        words = checked_args(command)
        if not any(_PORT in word for word in words[1:]):
            raise BadInput(f'give the command word by word, with "{_PORT}" where it takes its port')
        if not (isinstance(model, str) and _is_path(health)):
            raise BadInput(f"model={model!r}, health={health!r}: give a name, and a path such as '/health'")
        if probe is not None and not (
            isinstance(probe, Mapping)
            and _is_path(probe.get("path"))
            and {"path", "method", "body"} >= {*probe}
        ):
            raise BadInput(
                f"probe={probe!r}: give a dict with 'path', and optionally 'method' and a JSON 'body'"
            )
        if not (isinstance(counters, list | tuple) and all(isinstance(name, str) for name in counters)):
            raise BadInput(f"counters={counters!r}: give a list of names from its /metrics")
        _check_fatal(fatal)
        program = os.path.abspath(words[0]) if os.sep in words[0] else words[0]
        launch = Launch(model, (program, *words[1:]), env=checked_env(env))
        launch.learn_secrets()
        return cls(
            launch, health_path=health, probe=probe and dict(probe), counters=list(counters), fatal=fatal
        )

    def prepare(self, launcher: Launcher) -> None:
        program, build = self.launch.args[0], launcher.build
        if build.image:
            raise Unavailable(f"{program} runs on the host, and {build.spec.label} is an image")
        path = launcher.environment(launcher.command("", "", [], dict(self.launch.env)))["PATH"]
        if not shutil.which(program, path=path):
            raise Blocked(f"there is no program {program}. Install it, or give its whole path.")
        launcher.notes.append(f"ran {program}, which the test chose, and which need not be this build's vLLM")

    def invocation(self, place: Place) -> Invocation:
        return Invocation("", [word.replace(_PORT, str(place.port)) for word in self.launch.args], place.env)

    def api_key(self, environment: Mapping[str, str]) -> str | None:
        return self.launch.value("api_key")

    def given_paths(self) -> dict[str, str]:
        """The executable stays where it is, beside its libraries."""
        return named_paths(replace(self.launch, model="", args=self.launch.args[1:]))

    def settings(self) -> dict[str, Any]:
        return self._settings


def _is_path(path: object) -> bool:
    return isinstance(path, str) and re.fullmatch(r"/[!-~]*", path) is not None


def _check_fatal(pattern: str | None) -> None:
    try:
        if pattern is not None and re.search(pattern.encode(), b""):
            raise BadInput(f"fatal={pattern!r} matches any log; give words that only a dying program prints")
    except (re.error, AttributeError) as error:
        raise BadInput(f"fatal={pattern!r} is not a regular expression in a string ({error})") from None
