"""Checks, before vLLM starts, that it is the build's own, knows its model, and fits in the host's RAM."""

import importlib.metadata
import re
from pathlib import Path
from typing import Any

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.facts.names import ARCHITECTURES_TABLE, MODEL_TYPES_TABLE
from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.hardware.device import GIB
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.models.size import least_weight_bytes
from pytest_vllm_repro.models.source import read_config
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.support.errors import BadInput, Blocked

# vLLM falls back on what transformers has, so a name in either one's tables may work.
_TABLES = {
    "architectures": (ARCHITECTURES_TABLE, "transformers/models/auto/modeling_auto.py"),
    "model_type": (MODEL_TYPES_TABLE, "transformers/models/auto/*.py"),
}
# vLLM converts a model to another task, so it knows an architecture under any of these endings.
_TASK = r"(?:For[A-Z]\w*|\w*Model)"
_ENDING = re.compile(r"(?<=.)(?:For[A-Z]\w*|(?:LMHead|Chat)?Model)$")
_PLUGINS = "vllm.general_plugins"
_CHANGES_THE_CONFIG = ("hf_overrides", "hf_config_path", "config_format", "model_class_overrides")
# This fork of openai-harmony, which vLLM 0.36 depends on, holds the vocabulary that the original downloads.
_OFFLINE_HARMONY = "oss-harmony"


class UnknownModel(BadInput):
    """The build has no class for the model."""


def require_own_vllm(build: Build) -> None:
    """Block if `python -m` would take a `vllm` folder here for the build's, as it does before 3.11."""
    shadow = Path("vllm", "__init__.py")
    is_old = tuple(map(int, build.python_version.split(".")[:2])) < (3, 11)
    if is_old and not build.image and shadow.exists() and (build.site_packages / shadow).exists():
        raise Blocked(
            f"Python {build.python_version} would import {shadow.parent.absolute()} in place of "
            f"{build.spec.label}. Run pytest from another folder."
        )


def prepare_model(launch: Launch, launcher: Launcher) -> None:
    """Raise an error that names the fix if the model cannot be served here, and add what it needs."""
    model = launch.model
    if isinstance(model, GeneratedModel):
        config = model.config
    elif Path(model, "config.json").is_file():
        try:
            config = read_config(Path(model))
        except BadInput:
            return  # What vLLM makes of a user's own folder may be what is tested.
    else:
        return
    is_full_size = isinstance(model, GeneratedModel) and model.is_full_size
    if not any(map(launch.sets, _CHANGES_THE_CONFIG)):
        if is_full_size and not _may_add_models(launch, launcher):
            _require_known(config, launcher.build)
        if launcher.build.platform == "cpu" or (launcher.simulation and not is_full_size):
            _require_ram(config, simulated=launcher.simulation is not None)
    if is_full_size:
        _require_processor(launch)
    if (
        launcher.simulation
        and config["model_type"] == "gpt_oss"
        and "openai-harmony" in launcher.build.packages
    ):
        launcher.add_package(_OFFLINE_HARMONY)


def _may_add_models(launch: Launch, launcher: Launcher) -> bool:
    """Return whether a plugin of vLLM could register a model that the tables lack."""
    folders = [launcher.build.site_packages, launcher.extras, *launch.env.get("PYTHONPATH", "").split(":")]
    installed = importlib.metadata.distributions(path=[str(folder) for folder in folders if folder])
    plugins = (plugin for package in installed for plugin in package.entry_points.select(group=_PLUGINS))
    return any(not plugin.module.startswith("vllm.") for plugin in plugins)


def _require_known(config: dict[str, Any], build: Build) -> None:
    """The tables are read as text, since importing vLLM takes as long as a warm start."""
    if "auto_map" in config or build.image:
        return
    stems = (re.escape(_ENDING.sub("", str(name))) for name in config.get("architectures") or ())
    wanted = {
        "architectures": rf'"(?:{"|".join(stems)}){_TASK}?"',
        "model_type": rf'\b{re.escape(config["model_type"])}["=]',
    }
    for field, patterns in _TABLES.items():
        tables = [[*build.vllm_site.glob(patterns[0])], [*build.site_packages.glob(patterns[1])]]
        text = "".join(path.read_text("utf-8") for files in tables for path in files)
        if config.get(field) and all(tables) and not re.search(wanted[field], text):
            raise UnknownModel(
                f"vLLM {build.version} does not know this model, nor does the transformers beside it: "
                f"its config has {field}={config[field]!r}. Correct that, or use a release that has the model"
            )


def _require_ram(config: dict[str, Any], *, simulated: bool) -> None:
    weights, total = least_weight_bytes(config) / GIB, cpu.total_ram_gib()
    if weights + cpu.least_ram_gib(1) > total:
        way = "models.full_size() of it" if simulated else "models.full_size() with --vllm-simulate"
        raise Blocked(
            f"this {config['model_type']} model's weights take at least {weights:.0f} GiB of RAM, the engine "
            f"takes {cpu.least_ram_gib(1):g} more, and this host has {total:.0f} GiB. "
            f"Use {way}, whose weights cost no RAM, or a miniature from models.like()"
        )


def _require_processor(launch: Launch) -> None:
    model = launch.model
    assert isinstance(model, GeneratedModel)
    reads_media = model.config.get("vision_config") or model.config.get("audio_config")
    if (
        reads_media
        and not model.has_processor
        and not any(map(launch.sets, ("language_model_only", "limit_mm_per_prompt")))
    ):
        raise BadInput(
            f"a {model.config['model_type']} config does not say how large the model's images or sounds are. "
            "Give models.full_size its hub name or a folder that has its preprocessor_config.json, "
            "or serve it with language_model_only=True"
        )
