"""Generated models: a config and a tokenizer, served with random weights. Nothing is downloaded."""

from pytest_vllm_repro.models.families import llama
from pytest_vllm_repro.models.generated import GeneratedModel

__all__ = ["GeneratedModel", "llama"]
