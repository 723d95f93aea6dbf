"""Generated models: a config and a tokenizer, served with random weights. No weights are downloaded."""

from pytest_vllm_repro.models.adapter import GeneratedAdapter, lora
from pytest_vllm_repro.models.families import (
    audio,
    embedding,
    gpt_oss,
    llama,
    mxfp4,
    qwen3_5_moe,
    qwen3_next,
    reranker,
    saying,
    vision,
)
from pytest_vllm_repro.models.generated import GeneratedModel
from pytest_vllm_repro.models.media import audio_part, image_part, silence
from pytest_vllm_repro.models.miniature import like
from pytest_vllm_repro.models.whole import full_size

__all__ = [
    "GeneratedAdapter",
    "GeneratedModel",
    "audio",
    "audio_part",
    "embedding",
    "full_size",
    "gpt_oss",
    "image_part",
    "like",
    "llama",
    "lora",
    "mxfp4",
    "qwen3_5_moe",
    "qwen3_next",
    "reranker",
    "saying",
    "silence",
    "vision",
]
