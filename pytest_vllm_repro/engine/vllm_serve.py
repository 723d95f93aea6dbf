"""`vllm serve` as a `Program`. A test's own options go over the plugin's defaults."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_vllm_repro.engine.signs import Signs, VllmSigns
from pytest_vllm_repro.facts import names
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.scenario.launch import Launch

# Left alone, vLLM fills the device with KV cache, which is slow and hides stray writes.
_GENERATED_GPU_GIB = 8
_GENERATED_CPU_GIB = 1
_REAL_CPU_GIB = 4
# vLLM warms up on its largest batch, which it sizes for a real card's speed.
_SIMULATED_BATCH = {"max_num_batched_tokens": 512, "max_num_seqs": 32}


class VllmServe:
    module = names.COMMAND
    title = "vllm"

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        own_name = launch.model.name if isinstance(launch.model, GeneratedModel) else launch.model
        # A headless engine has no HTTP server; the engine that it follows answers for it.
        health_path = "/health" if launch.value("headless") is None else None
        self.signs: Signs = VllmSigns(launch.value("served_model_name") or own_name, health_path)

    def args(self, model_folder: Path, devices: Sequence[Device], defaults: dict[str, Any]) -> list[str]:
        """Writes a generated model to `model_folder`."""
        model = self.launch.model
        if not isinstance(model, GeneratedModel):
            return ["serve", model, *self.launch.words(defaults)]
        model.write(model_folder)
        own = {**model.flags, "served_model_name": model.name}
        own |= {} if model.is_full_size else self._small_sizes(devices)
        return ["serve", str(model_folder), *self.launch.words({**own, **defaults})]

    def _small_sizes(self, devices: Sequence[Device]) -> dict[str, object]:
        flags: dict[str, object] = {}
        if sizes := [device.memory_gib for device in devices if device.vendor != "cpu" and device.memory_gib]:
            flags["gpu_memory_utilization"] = round(min(0.8, _GENERATED_GPU_GIB / min(sizes)), 2)
        sizes_batches = any(map(self.launch.sets, [*_SIMULATED_BATCH, "max_model_len", "config"]))
        if any(device.simulated for device in devices) and not sizes_batches:
            flags |= _SIMULATED_BATCH
        return flags

    def env(self, platform: str) -> dict[str, str]:
        # With `-m`, a `vllm` folder in the working directory would otherwise stand in for the build's.
        env, launch = {"PYTHONSAFEPATH": "1"}, self.launch
        is_small = isinstance(launch.model, GeneratedModel) and not launch.model.is_full_size
        if platform == "cpu" and not launch.sets("kv_cache_memory_bytes"):
            env["VLLM_CPU_KVCACHE_SPACE"] = str(_GENERATED_CPU_GIB if is_small else _REAL_CPU_GIB)
        is_eager = not launch.sets("enforce_eager") or launch.value("enforce_eager") == ""
        if platform == "cpu" and is_small and is_eager:
            # Even in eager mode a CPU build compiles its sampler, which needs g++ and half a minute.
            env["TORCHDYNAMO_DISABLE"] = "1"
        return env

    def api_key(self, environment: Mapping[str, str]) -> str | None:
        return self.launch.value("api_key") or environment.get("VLLM_API_KEY")
