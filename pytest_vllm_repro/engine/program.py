"""What the plugin has to know of a program in order to start it and watch it. See `vllm_serve.py`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import httpx

from pytest_vllm_repro.engine.client import Client
from pytest_vllm_repro.engine.vllm_signs import Progress
from pytest_vllm_repro.engine.watched import DeathSigns
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.scenario.launch import Launch


class Program(DeathSigns, Protocol):
    launch: Launch
    module: str
    """It runs as `python -m MODULE` in the build."""
    title: str
    """Its command, as a user would type it."""
    health_path: str | None
    """Answers 200 once it is ready. None for a program that takes no requests."""

    def args(self, model_folder: Path, devices: Sequence[Device], defaults: dict[str, Any]) -> list[str]:
        """`defaults` holds the plugin's choices, among them `host` and `port`."""

    def env(self, platform: str) -> dict[str, str]: ...

    def api_key(self, environment: Mapping[str, str]) -> str | None: ...

    def probes(self) -> Sequence[dict[str, Any]]:
        """Return the arguments of `post` that ask for proof of life. After a 4xx the next one is tried."""

    def shows_life(self, reply: httpx.Response) -> bool: ...

    def lacks(self, reply: httpx.Response) -> str | None:
        """Return what to install, if that is why it refused a probe."""

    def read_progress(self, client: Client, timeout: float) -> Progress | None:
        """Return how far its work on requests has got, or None if it does not tell."""
