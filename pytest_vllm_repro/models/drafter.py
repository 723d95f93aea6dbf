"""The config of a drafter for speculative decoding that suits a given model."""

from typing import Any

from pytest_vllm_repro.models.source import language_part

_HEAD = 128
# An assistant is narrower than its model, and has no experts and no inputs of its own for each layer.
_GEMMA_ASSISTANT = {
    "hidden_size": 1024,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 4,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "enable_moe_block": False,
    "use_double_wide_mlp": False,
}


def drafter_for(config: dict[str, Any], method: str) -> dict[str, Any]:
    """Return Gemma 4's assistant for that family. Any other model gets one Llama layer of its width."""
    text = language_part(config)
    hidden, vocabulary = text.get("hidden_size", 1024), text.get("vocab_size")
    if config["model_type"].startswith("gemma4") and "eagle" not in method:
        return {
            "architectures": ["Gemma4AssistantForCausalLM"],
            "model_type": "gemma4_assistant",
            "backbone_hidden_size": hidden,
            "text_config": {name: value for name, value in text.items() if name != "per_layer_config"}
            | _GEMMA_ASSISTANT,
        }
    heads = next((count for count in (32, 16, 8, 4, 2) if hidden % count == 0 and count * _HEAD <= hidden), 1)
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": hidden,
        "intermediate_size": 4 * hidden,
        "num_attention_heads": heads,
        "head_dim": _HEAD,
        "max_position_embeddings": text.get("max_position_embeddings", 4096),
        "vocab_size": vocabulary,
        **({"draft_vocab_size": vocabulary} if "eagle3" in method else {}),
    }
