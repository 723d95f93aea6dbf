"""Generates the drafter and the adapters that a report's flags name, to suit the case's model."""

import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_vllm_repro import models
from pytest_vllm_repro.guest.replay.player import EVIDENCE
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.models.drafter import drafter_for
from pytest_vllm_repro.models.source import is_hub_name, read_config
from pytest_vllm_repro.reduce.parts import with_launch
from pytest_vllm_repro.scenario.scenario import Scenario
from pytest_vllm_repro.support.errors import ReproError

_MOST_ADAPTERS = 4
# vLLM's dumps put the method where a drafter has no files.
_NEEDS_NO_DRAFTER = re.compile(r"\[?ngram\w*\]?|suffix|extract_hidden_states")


def split_off(options: dict[str, object], target: str | None) -> tuple[dict[str, object], str | None, int]:
    """Return the options without their other models, then the drafter's name and the number of adapters."""
    options = dict(options)
    adapters = options.pop("lora_modules", None) or []
    drafter = None
    if isinstance(config := options.get("speculative_config"), dict):
        name = config.get("model")
        if isinstance(name, str) and not _NEEDS_NO_DRAFTER.fullmatch(name):
            options["speculative_config"] = {key: value for key, value in config.items() if key != "model"}
            drafter = None if name == target else name
    return options, drafter, min(len(adapters) if isinstance(adapters, list) else 1, _MOST_ADAPTERS)


def with_companions(scenario: Scenario, drafter: str | None, adapters: int, folder: str) -> Scenario:
    """Return it with their files in `folder`, beside the case."""
    model, flags, files = scenario.launch.model, dict(scenario.launch.flags), {}
    assert isinstance(model, GeneratedModel)
    if drafter and isinstance(config := flags.get("speculative_config"), dict):
        # vLLM tells the method from the drafter's name if it is not given.
        home = f"{folder}/drafter-{re.sub(r'[^a-z0-9]+', '-', PurePosixPath(drafter).name.lower())[:80]}"
        described = _drafter_config(model, drafter, str(config.get("method") or home))
        files[f"{home}/config.json"] = json.dumps(described, indent=2).encode()
        flags["speculative_config"] = {**config, "model": f"{EVIDENCE}/{home}"}
    if adapters and (adapter := _adapter_files(model)):
        files |= {f"{folder}/adapter/{name}": content for name, content in adapter.items()}
        flags["lora_modules"] = [
            f"adapter-{number}={EVIDENCE}/{folder}/adapter" for number in range(adapters)
        ]
    return with_launch(replace(scenario, files=files), flags=flags)


def _drafter_config(model: GeneratedModel, name: str, method: str) -> dict[str, Any]:
    """The real drafter's config fits only the real model's sizes."""
    if model.is_full_size and is_hub_name(name):
        try:
            return {key: value for key, value in read_config(name).items() if key != "auto_map"}
        except ReproError:
            pass
    return drafter_for(model.config, method)


def _adapter_files(model: GeneratedModel) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            models.lora(model, "o_proj").write(Path(scratch))
        except ReproError:
            return {}
        return {path.name: path.read_bytes() for path in Path(scratch).iterdir()}
