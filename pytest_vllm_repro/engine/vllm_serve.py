"""`vllm serve` as a `Program`. A test's own options go over the plugin's defaults."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pytest_vllm_repro.engine.model_checks import prepare_model, require_own_vllm
from pytest_vllm_repro.engine.program import Invocation, Place, Program, equal_share
from pytest_vllm_repro.engine.signs import VllmSigns
from pytest_vllm_repro.facts import names
from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.process.environment import merge
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import VLLM_SERVE
from pytest_vllm_repro.scenario.sizes import device_count
from pytest_vllm_repro.support.errors import BadInput

_BACKEND_FLAGS = ("distributed_executor_backend", "data_parallel_backend")
# Left alone, vLLM fills the device with KV cache, which is slow and hides stray writes.
_GENERATED_GPU_GIB = 8
_GENERATED_CPU_GIB = 1
_REAL_CPU_GIB = 4
# vLLM warms up on its largest batch, which it sizes for a real card's speed.
_SIMULATED_BATCH = {"max_num_batched_tokens": 512, "max_num_seqs": 32}


class VllmServe(Program):
    kind, folder_name, takes_vllm_options = VLLM_SERVE, "engine", True
    module = names.COMMAND

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        own_name = launch.model.name if isinstance(launch.model, GeneratedModel) else launch.model
        # A headless engine has no HTTP server; the engine that it follows answers for it.
        health_path = "/health" if launch.value("headless") is None else None
        self.signs = VllmSigns(launch.value("served_model_name") or own_name, health_path)
        self.needs_ray = any(launch.value(flag) == "ray" for flag in _BACKEND_FLAGS)

    def prepare(self, launcher: Launcher) -> None:
        require_own_vllm(launcher.build)
        prepare_model(self.launch, launcher)

    def share_of(self, leased: Sequence[Device]) -> Sequence[Device]:
        """Return the devices of the node that this engine plays with `--nnodes`, and otherwise all."""
        nodes, rank = self.launch.value("nnodes") or "1", self.launch.value("node_rank") or "0"
        if not (nodes.isdigit() and rank.isdigit() and int(rank) < int(nodes) <= len(leased)):
            raise BadInput(
                f"nnodes={nodes}, node_rank={rank} does not fit {len(leased)} leased device(s); "
                "the gpu marker's count is the total over all nodes"
            )
        return equal_share(leased, int(rank), int(nodes))

    def invocation(self, place: Place) -> Invocation:
        defaults: dict[str, Any] = {"host": "127.0.0.1", "port": place.port}
        if place.cluster is not None:
            defaults["distributed_executor_backend"] = "ray"
        if has_nodes := self.launch.sets("nnodes"):
            defaults["master_port"] = place.peer_port
        plays_nodes = has_nodes or (place.cluster is not None and len(place.cluster.running) > 1)
        if plays_nodes and place.devices[0].vendor != "cpu":
            # vLLM drops it across real nodes. Here it would see one host, and reach for GPUs of other nodes.
            defaults["disable_custom_all_reduce"] = True
        return Invocation(
            self.module, self.args(place.folder / "model", place.devices, defaults), self.env(place)
        )

    def as_typed(self, args: Sequence[str]) -> list[str]:
        return ["vllm", *args]

    def args(self, model_folder: Path, devices: Sequence[Device], defaults: dict[str, Any]) -> list[str]:
        """Return the arguments of `vllm`, and write a generated model to `model_folder`."""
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

    def env(self, place: Place) -> dict[str, str]:
        # With `-m`, a `vllm` folder in the working directory would otherwise stand in for the build's.
        env, launch, platform = {"PYTHONSAFEPATH": "1"}, self.launch, place.platform
        is_small = isinstance(launch.model, GeneratedModel) and not launch.model.is_full_size
        if platform == "cpu" and not launch.sets("kv_cache_memory_bytes"):
            env["VLLM_CPU_KVCACHE_SPACE"] = str(_GENERATED_CPU_GIB if is_small else _REAL_CPU_GIB)
        is_eager = not launch.sets("enforce_eager") or launch.value("enforce_eager") == ""
        if platform == "cpu" and is_small and is_eager:
            # Even in eager mode a CPU build compiles its sampler, which needs g++ and half a minute.
            env["TORCHDYNAMO_DISABLE"] = "1"
        return merge(cpu.for_workers(place.env, device_count(launch.options)), env)

    def api_key(self, environment: Mapping[str, str]) -> str | None:
        return self.launch.value("api_key") or environment.get("VLLM_API_KEY")
