"""On a T4 or an RTX 20 card, the first prompt of more than a few tokens kills the engine.

FlashAttention needs a newer card, so vLLM takes FlashInfer. With heads of 128, its prefill picks a tile that
fills the card's 64 KiB of shared memory exactly, and forgets the few bytes of scales beside it. The driver
refuses the launch. From 0.24 on, vLLM no longer uses FlashInfer on these cards.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="flashinfer-prefill-on-turing",
    title="FlashInfer's prefill needs more shared memory than a T4 has",
    url="https://github.com/flashinfer-ai/flashinfer/issues/3620",
    symptom=Crash("RuntimeError", match="BatchPrefillWithPagedKVCache failed with error invalid argument"),
    affects=">=0.22,<0.24",
)
PROMPT = [ord("a")] * 100

pytestmark = pytest.mark.gpu(vendor="nvidia", capability="==7.5")


def assert_answers(vllm_serve, head_dim, **flags):
    engine = vllm_serve(models.llama(hidden_size=512, head_dim=head_dim), dtype="float16", **flags)
    assert engine.complete(PROMPT, max_tokens=2).status_code == 200


@pytest.mark.bug(BUG)
def test_heads_of_128(vllm_serve):
    assert_answers(vllm_serve, 128)


@pytest.mark.control(BUG)
def test_heads_of_64(vllm_serve):
    assert_answers(vllm_serve, 64)


@pytest.mark.workaround(BUG, "Pass --attention-backend TRITON_ATTN.")
def test_triton_attention(vllm_serve):
    assert_answers(vllm_serve, 128, attention_backend="TRITON_ATTN")
