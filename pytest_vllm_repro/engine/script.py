"""A script that uses vLLM offline, as a `Program` that takes no requests and is meant to end."""

import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pytest_vllm_repro.engine.model_checks import prepare_model, require_own_vllm
from pytest_vllm_repro.engine.program import Invocation, Place, Program
from pytest_vllm_repro.engine.signs import ScriptSigns
from pytest_vllm_repro.engine.values import note_values_read
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.guest.script.vllm_repro_script import ENDED
from pytest_vllm_repro.guest.warm_imports import SCRIPT_RUNNER_DIR
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.scenario.given_files import named_paths
from pytest_vllm_repro.scenario.launch import Launch, checked_args, checked_env
from pytest_vllm_repro.scenario.script_file import read_script


class _EndedScript(subprocess.CompletedProcess[str]):
    def __getattribute__(self, name: str) -> Any:
        if name == "stdout":  # It may hold whatever the model generated.
            note_values_read()
        return super().__getattribute__(name)


class Script(Program):
    """A Python script. Its launch has the script's path in place of a model."""

    kind = folder_name = "script"

    def __init__(self, launch: Launch, models: Sequence[Mapping[str, Any]] = ()) -> None:
        """An argument that is the name of one of the stored `models` becomes that model's folder."""
        self._file = read_script(str(launch.model))
        self.launch = replace(launch, model=str(self._file.path))
        self._models = _by_name(Launch.from_json(stored).model for stored in models)
        self.signs = ScriptSigns(self._file.path.name)
        self.needs_ray, self.why_not_warm = "ray" in self._file.words, self._file.why_not_warm

    @classmethod
    def given(cls, path: Path, args: Sequence[object], env: Mapping[str, object] | None) -> Self:
        """Check the arguments of `vllm_script`."""
        words = [arg.name if isinstance(arg, GeneratedModel) else arg for arg in args]
        launch = Launch(str(path), checked_args(words), env=checked_env(env))
        launch.learn_secrets()
        script = cls(launch)
        script._models = _by_name(args)
        return script

    def settings(self) -> dict[str, Any]:
        return {"models": [Launch(model).to_json() for model in self._models.values()]}

    def prepare(self, launcher: Launcher) -> None:
        require_own_vllm(launcher.build)
        for model in self._models.values():
            # A script's options are not known, so it may well ask for no images or sounds.
            prepare_model(Launch(model, flags={"language_model_only": True}), launcher)
        if self._file.checks_values:
            note_values_read()

    def invocation(self, place: Place) -> Invocation:
        for name, model in self._models.items():
            model.write(place.folder / "model" / name)
        words = [
            str(place.folder / "model" / word) if word in self._models else word for word in self.launch.args
        ]
        # It gets the same variables as a server of such a model.
        named: dict[str, bool] = {
            name: True for name in ("kv_cache_memory_bytes", "enforce_eager") if name in self._file.words
        }
        served = Launch(
            next(iter(self._models.values()), self.signs.model),
            self.launch.args,
            flags={"enforce_eager": False, **named},
        )
        env = {**VllmServe(served).env(place), "PYTHONPATH": SCRIPT_RUNNER_DIR}
        return Invocation(
            "vllm_repro_script", [str(place.folder / "progress"), str(self._file.path), *words], env
        )

    def as_typed(self, args: Sequence[str]) -> list[str]:
        return ["python", *args[1:]]

    def given_paths(self) -> dict[str, str]:
        return dict.fromkeys(map(str, self._file.helpers), ".*") | named_paths(self.launch)

    def own_files(self) -> dict[str, Path]:
        return {"runner": Path(SCRIPT_RUNNER_DIR)}

    def source(self) -> Path:
        return self._file.path

    def ended_with(self, log: str) -> subprocess.CompletedProcess[str]:
        """Return what a test gets once the script has ended well."""
        return _EndedScript([self._file.path, *self.launch.args], 0, log.replace(f"\n{ENDED}\n", ""), "")


def _by_name(given: Iterable[object]) -> dict[str, GeneratedModel]:
    return {model.name: model for model in given if isinstance(model, GeneratedModel)}
