"""The launches to try where a report does not crash as it was made. They leave less to chance."""

import re
from dataclasses import replace

from packaging.version import Version

from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.reduce.parts import with_launch
from pytest_vllm_repro.scenario.scenario import Scenario
from pytest_vllm_repro.scenario.sizes import DEVICE_SIZES, device_count, size_of
from pytest_vllm_repro.support.command_line import flag_of

# These are chosen for the real model on the real card.
_LIMITS = (
    *("max_model_len", "max_num_batched_tokens", "max_num_seqs"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes"),
)
_TEXT_ONLY_SINCE = Version("0.17")
_MEDIA = re.compile(r"multimodal|vision|visual|audio|mm_encoder|_vl\.py")
_SMALL_CACHE_BLOCKS = 64
_SMALL_BATCH = {"max_num_seqs": 4, "max_num_batched_tokens": 128}


def attempts(scenario: Scenario, *, gpu_fault: bool) -> dict[str, Scenario]:
    """Return the launches to try, each under a short label. The last is as the log states it."""
    flags = scenario.launch.flags
    # On Ray, the pipeline's stages are what usually lie on different nodes.
    parallel = sorted(
        (name for name in DEVICE_SIZES if size_of(flags, name) > 1), key=lambda name: "pipeline" not in name
    )
    small = {name: value for name, value in flags.items() if name not in (*_LIMITS, *DEVICE_SIZES)}
    small.pop("enforce_eager", None)  # A miniature is eager unless told otherwise.
    if gpu_fault:
        # A stray write that lands inside a large cache does its harm in silence.
        small.setdefault("num_gpu_blocks_override", _SMALL_CACHE_BLOCKS)
        if small.get("enable_chunked_prefill") is not False:  # Otherwise a batch must hold a whole prompt.
            small |= _SMALL_BATCH
    found = {}
    for names in [*([name] for name in parallel), parallel]:
        sizes = dict.fromkeys(names, 2)
        label = " and ".join(["small limits", *(f"{flag_of(name)} 2" for name in names)])
        candidate = with_launch(scenario, flags=small | sizes)
        if scenario.nodes and names:
            label, candidate = f"{label}, on Ray nodes in reverse order", _placed_in_reverse(candidate)
        found[label] = candidate
    return found if scenario in found.values() else found | {"the log's own sizes": scenario}


def _placed_in_reverse(scenario: Scenario) -> Scenario:
    """Reverse the workers' places. A real cluster's order varies, and a private one's hardly does."""
    count = device_count(scenario.launch.options)
    env = {**scenario.launch.env, "VLLM_RAY_BUNDLE_INDICES": ",".join(map(str, reversed(range(count))))}
    return replace(with_launch(scenario, env=env), ray_nodes=dict.fromkeys(scenario.ray_nodes, count))


def text_only(scenario: Scenario, release: Version | None, frames: str) -> Scenario:
    """Turn off an encoder that the crash did not pass through, since a drafted request holds no media."""
    model = scenario.launch.model
    has_encoder = isinstance(model, GeneratedModel) and {"vision_config", "audio_config"} & set(model.config)
    if not has_encoder or _MEDIA.search(frames) or (release and release < _TEXT_ONLY_SINCE):
        return scenario
    return with_launch(scenario, flags={"language_model_only": True, **scenario.launch.flags})


def as_reported(scenario: Scenario) -> Scenario:
    """Give a small stand-in for the model vLLM's own default, which is to compile and capture."""
    model = scenario.launch.model
    if isinstance(model, GeneratedModel) and model.is_full_size:
        return scenario
    return with_launch(scenario, flags={"enforce_eager": False, **scenario.launch.flags})
