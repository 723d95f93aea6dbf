"""How many devices, and how large a model, a launch's flags ask for."""

import math
from collections.abc import Mapping
from typing import Any

from pytest_vllm_repro import models
from pytest_vllm_repro.models import GeneratedModel

DEVICE_SIZES = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "prefill_context_parallel_size",
)
FAMILIES = {
    "LlamaForCausalLM": models.llama,
    "Qwen3NextForCausalLM": models.qwen3_next,
    "Qwen3_5MoeForConditionalGeneration": models.qwen3_5_moe,
    "GptOssForCausalLM": models.gpt_oss,
}


def device_count(flags: Mapping[str, Any]) -> int:
    return math.prod(size_of(flags, name) for name in DEVICE_SIZES)


def size_of(flags: Mapping[str, Any], name: str) -> int:
    text = str(flags.get(name, 1))
    return max(int(text), 1) if text.isdecimal() else 1


def generated_model_for(architecture: str | None, flags: Mapping[str, Any]) -> GeneratedModel:
    """Return a model of the same family where there is one, large enough for these flags."""
    family = FAMILIES.get(architecture or "", models.llama)
    config = family().config
    config = config.get("text_config", config)
    changes = {}
    if (length := size_of(flags, "max_model_len")) > config["max_position_embeddings"]:
        changes["max_position_embeddings"] = length
    if family is models.llama:
        if config["num_attention_heads"] % (ranks := size_of(flags, "tensor_parallel_size")):
            changes |= {"num_attention_heads": ranks, "num_key_value_heads": ranks}
            changes |= {
                "hidden_size": 64 * ranks,
                "intermediate_size": 128 * ranks,
                "vocab_size": 512 * ranks,
            }
        if (stages := size_of(flags, "pipeline_parallel_size")) > config["num_hidden_layers"]:
            changes["num_hidden_layers"] = stages
    return family(**changes)
