"""`vllm serve` as a `Program`. A test's own options go over the plugin's defaults."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx

from pytest_vllm_repro.engine import vllm_signs
from pytest_vllm_repro.engine.client import Client
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.models import GeneratedModel, silence
from pytest_vllm_repro.process.tree import Exit
from pytest_vllm_repro.scenario.launch import Launch

# Anchored to the logger's `file:line] ` or to a line's start, since logged prompts may quote anything.
_LAST_WORDS = re.compile(
    rb"(?:\d\] |\n)(?:EngineCore (?:encountered a fatal error|failed to start|hit an exception)"
    rb"|WorkerProc (?:failed to start|initialization failed)|Engine background task failed"
    rb"|(?:Worker|Engine core) proc \S+ died unexpectedly|Worker \S+ pid \d+ died"
    rb"|RayWorkerProc rank=[^\n]{1,80} died unexpectedly"
    rb"|\w*LLMEngine is already dead|[\w.]*EngineDeadError: )"
)
# Left alone, vLLM fills the device with KV cache, which is slow and hides stray writes.
_GENERATED_GPU_GIB = 8
_GENERATED_CPU_GIB = 1
_REAL_CPU_GIB = 4
# vLLM warms up on its largest batch, which it sizes for a real card's speed.
_SIMULATED_BATCH = {"max_num_batched_tokens": 512, "max_num_seqs": 32}


class VllmServe:
    module = "vllm.entrypoints.cli.main"
    title = "vllm"
    last_words = _LAST_WORDS

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        own_name = launch.model.name if isinstance(launch.model, GeneratedModel) else launch.model
        self.model = launch.value("served_model_name") or own_name
        # A headless engine has no HTTP server; the engine that it follows answers for it.
        self.health_path = "/health" if launch.value("headless") is None else None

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

    def is_vital(self, child: Exit) -> bool:
        return vllm_signs.is_vital(child)

    def probes(self) -> Sequence[dict[str, Any]]:
        # Two tokens, so that a decode step runs as well as the prefill. Other models have other routes.
        generation = {"prompt": "Hello", "max_tokens": 2, "temperature": 0, "ignore_eos": True}
        return [
            {"path": "/v1/completions", "json": {"model": self.model, **generation}},
            {"path": "/pooling", "json": {"model": self.model, "input": "Hello"}},
            {
                "path": "/v1/audio/transcriptions",
                "data": {"language": "en", "max_completion_tokens": 2},
                "files": {"file": ("silence.wav", silence(0.2))},
            },
        ]

    def shows_life(self, reply: httpx.Response) -> bool:
        try:
            answer = reply.json()
            has_output = "text" in answer or answer.get("data") or answer["usage"]["completion_tokens"]
            return reply.is_success and bool(has_output)
        except (ValueError, LookupError, TypeError, AttributeError):
            return False

    def lacks(self, reply: httpx.Response) -> str | None:
        # The probe's audio is valid. This is also what vLLM says when it has no library to read any.
        if reply.is_client_error and "unsupported audio file" in reply.text:
            return 'this build cannot read audio; mark the test with needs_packages("soundfile")'
        return None

    def read_progress(self, client: Client, timeout: float) -> vllm_signs.Progress | None:
        return vllm_signs.progress_in(client.get("/metrics", timeout=timeout).text)
