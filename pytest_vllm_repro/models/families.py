"""The smallest config of each model family that vLLM's kernels accept. Keywords override its fields."""

from typing import Any

from pytest_vllm_repro.models import tokenizer
from pytest_vllm_repro.models.generated import GeneratedModel

_DECODER = {
    "torch_dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "hidden_act": "silu",
    # Four layers and four heads split evenly over up to four pipeline stages or tensor-parallel ranks.
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "pad_token_id": tokenizer.PAD_ID,
    "bos_token_id": tokenizer.BEGIN_ID,
    "eos_token_id": tokenizer.END_ID,
}


def llama(**config: Any) -> GeneratedModel:
    """A dense Llama of about three million parameters."""
    return GeneratedModel(
        {**_DECODER, "architectures": ["LlamaForCausalLM"], "model_type": "llama", **config}
    )
