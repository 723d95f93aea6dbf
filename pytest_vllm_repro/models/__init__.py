"""Generated models: a config and a tokenizer, served with random weights. Nothing is downloaded."""

from pytest_vllm_repro.models.families import gpt_oss, llama, mxfp4, qwen3_5_moe, qwen3_next
from pytest_vllm_repro.models.generated import GeneratedModel

__all__ = ["GeneratedModel", "gpt_oss", "llama", "mxfp4", "qwen3_5_moe", "qwen3_next"]
