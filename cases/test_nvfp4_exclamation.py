"""Qwen3.5 in NVFP4 answers only `!!!!` on a GB10, with or without MTP.

No cause is confirmed. "!" is token 0, which is what the sampler picks from NaN logits. Random weights cannot
show this, so name the checkpoint, as a folder or a hub name, in PYTEST_VLLM_REPRO_NVFP4_CHECKPOINT.
"""

import os

import pytest

from pytest_vllm_repro import Bug, Garbage, assert_no_garbage

BUG = Bug(
    id="nvfp4-exclamation-output",
    title="An NVFP4 checkpoint answers only with exclamation marks",
    url="https://github.com/Avarok-Cybersecurity/dgx-vllm/issues/5",
    symptom=Garbage(),
)
CHECKPOINT = os.environ.get("PYTEST_VLLM_REPRO_NVFP4_CHECKPOINT")
QUESTIONS = ["What is the capital of France?", "Explain why the sky is blue.", "Write a haiku about rain."]


@pytest.mark.skipif(not CHECKPOINT, reason="needs real weights: set PYTEST_VLLM_REPRO_NVFP4_CHECKPOINT")
@pytest.mark.gpu(vendor="nvidia", capability=">=10.0")
@pytest.mark.bug(BUG)
def test_answers_are_words(vllm_serve):
    engine = vllm_serve(CHECKPOINT, max_model_len=4096, gpu_memory_utilization=0.8)
    assert "nvfp4" in engine.log.replace(CHECKPOINT, "").lower(), "no NVFP4 kernel was chosen for this model"
    for question in QUESTIONS:
        assert_no_garbage(engine.chat([{"role": "user", "content": question}], max_tokens=64, temperature=0))
