"""Collects a script as a module with one plain test. pytest never imports the script itself."""

import subprocess
from collections.abc import Callable
from types import ModuleType

import pytest

from pytest_vllm_repro.scenario.script_file import read_script


class ScriptModule(pytest.Module):
    def _getobj(self) -> ModuleType:
        script = read_script(self.path)

        @pytest.mark.gpu(count=script.devices, cpu=True)
        def test_script(vllm_script: Callable[..., subprocess.CompletedProcess[str]]) -> None:
            vllm_script(script.path)

        module = ModuleType(self.path.stem)
        vars(module).update(test_script=test_script)
        return module
