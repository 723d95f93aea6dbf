"""A script that uses vLLM offline, as a `Program` that takes no requests and is meant to end."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_vllm_repro.engine.signs import ScriptSigns, Signs
from pytest_vllm_repro.engine.values import note_values_read
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.guest.script.vllm_repro_script import ENDED
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.scenario.launch import Launch, checked_args, checked_env
from pytest_vllm_repro.scenario.script_file import read_script
from pytest_vllm_repro.support.paths import GUEST_DIR

RUNNER_DIR = GUEST_DIR / "script"


class _EndedScript(subprocess.CompletedProcess[str]):
    def __getattribute__(self, name: str) -> Any:
        if name == "stdout":  # It may hold whatever the model generated.
            note_values_read()
        return super().__getattribute__(name)


class Script:
    module = "vllm_repro_script"
    title = "python"

    def __init__(
        self, path: str | os.PathLike[str], args: Sequence[object], env: Mapping[str, object] | None
    ) -> None:
        self.file = read_script(path)
        self.signs: Signs = ScriptSigns(self.file.path.name)
        self.models = {arg.name: arg for arg in args if isinstance(arg, GeneratedModel)}
        words = [arg.name if isinstance(arg, GeneratedModel) else arg for arg in args]
        self.launch = Launch(str(self.file.path), checked_args(words), env=checked_env(env), is_script=True)
        self.launch.learn_secrets()
        # The same defaults as for a server of such a model.
        named: list[str] = [
            name for name in ("kv_cache_memory_bytes", "enforce_eager") if name in self.file.words
        ]
        flags: dict[str, bool] = {"enforce_eager": False, **dict.fromkeys(named, True)}
        self._server = VllmServe(Launch(next(iter(self.models.values()), self.signs.model), flags=flags))

    def args(self, model_folder: Path, devices: Sequence[Device], defaults: dict[str, Any]) -> list[str]:
        """The first is for the runner alone."""
        for name, model in self.models.items():
            model.write(model_folder / name)
        words = [str(model_folder / word) if word in self.models else word for word in self.launch.args]
        return [str(model_folder.with_name("progress")), str(self.file.path), *words]

    def ended_with(self, log: str) -> subprocess.CompletedProcess[str]:
        """Return what a test gets once the script has ended well."""
        return _EndedScript([self.file.path, *self.launch.args], 0, log.replace(f"\n{ENDED}\n", ""), "")

    def env(self, platform: str) -> dict[str, str]:
        return {**self._server.env(platform), "PYTHONPATH": str(RUNNER_DIR)}

    def api_key(self, environment: Mapping[str, str]) -> None:
        return None
