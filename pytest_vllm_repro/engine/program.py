"""What the plugin has to know of a program in order to start it and watch it. See `vllm_serve.py`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from pytest_vllm_repro.engine.signs import Signs
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.scenario.launch import Launch


class Program(Protocol):
    launch: Launch
    module: str
    """It runs as `python -m MODULE` in the build."""
    title: str
    """Its command, as a user would type it."""
    signs: Signs

    def args(self, model_folder: Path, devices: Sequence[Device], defaults: dict[str, Any]) -> list[str]:
        """`defaults` holds the plugin's choices, among them `host` and `port`."""

    def env(self, platform: str) -> dict[str, str]: ...

    def api_key(self, environment: Mapping[str, str]) -> str | None: ...
