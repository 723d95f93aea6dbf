"""Estimates the size of a model's weights from its config."""

from typing import Any

from pytest_vllm_repro.models.depth import DEPTH
from pytest_vllm_repro.models.source import language_part

HIDDEN = ("hidden_size", "d_model", "n_embd")
EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_WIDTH = ("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner", "d_ff")


def least_weight_bytes(config: dict[str, Any]) -> int:
    """Return a low estimate, so that a model which is refused for its size surely does not fit."""
    text = language_part(config)

    def number(*names: str, default: int = 0) -> int:
        return next((text[name] for name in names if type(text.get(name)) is int and text[name]), default)

    hidden, layers = number(*HIDDEN), number(*DEPTH)
    dense = 3 * hidden * number(*_WIDTH)
    sparse = 3 * hidden * number("moe_intermediate_size", *_WIDTH) * number(*EXPERTS)
    sparse_layers = (layers - number("first_k_dense_replace")) // number(
        "moe_layer_freq", "interleave_moe_layer_step", default=1
    )
    weights = layers * 2 * hidden * hidden + (sparse_layers * sparse if sparse else layers * dense)
    if "hybrid_override_pattern" in text or "layers_block_type" in text:
        weights //= 4  # Each of these layers is one kind of block, and not attention with an MLP.
    quantization = config.get("quantization_config") or text.get("quantization_config")
    bits = 16 if not quantization else 8 if "'fp8'" in str(quantization) else 4
    return weights * bits // 8 + 2 * hidden * number("vocab_size")
