"""A long prompt with `prompt_logprobs` runs the card out of memory, which kills the engine.

The V1 model runner computes the logits of every prompt token in a step at once, and then their logarithms in
float32. For 8,000 tokens and Qwen's vocabulary that is 7 GiB. The profile run asks for no logprobs, so the KV
cache has taken that memory. Evaluation harnesses send such requests, as does `echo` with `logprobs`.

That runner was never repaired. The V2 runner takes 1,024 tokens at a time. It is the default for all dense
models from 0.25 and for the others from 0.29, and 0.34 removed V1.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="prompt-logprobs-oom",
    title="prompt_logprobs on a long prompt runs the card out of memory",
    url="https://github.com/vllm-project/vllm/issues/5907",
    symptom=Crash("OutOfMemoryError", frame="_get_prompt_logprobs_dict"),
    affects=">=0.8,<0.34",
)
# One layer of Qwen2.5-7B.
MODEL = models.full_size(
    models.llama(architectures=["Qwen2ForCausalLM"], model_type="qwen2").config,
    num_hidden_layers=1,
    hidden_size=3584,
    intermediate_size=18944,
    num_attention_heads=28,
    head_dim=128,
    vocab_size=152064,
    max_position_embeddings=8192,
)
TOKENS = 8000
SPARE_GIB = 4  # About what the default utilisation leaves on a card of 48 GB.

# A GB10's memory is its host's, which must not be filled.
pytestmark = pytest.mark.gpu(vendor="nvidia", capability=">=8.0,!=12.1", memory_gib=16)


@pytest.fixture
def serve(vllm_serve, vllm_gpus):
    def start(batch=8192, **env):
        share = round(1 - SPARE_GIB / vllm_gpus[0].memory_gib, 3)
        flags = {"max_num_batched_tokens": batch, "max_num_seqs": 16, "gpu_memory_utilization": share}
        return vllm_serve(MODEL, enforce_eager=True, env=env, **flags)

    return start


def assert_takes_long_prompt(engine, **fields):
    reply = engine.complete([100] * TOKENS, max_tokens=1, **fields)
    assert reply.status_code == 200
    assert reply.json()["usage"]["prompt_tokens"] == TOKENS


@pytest.mark.bug(BUG, affects=">=0.8,<0.25")
def test_default_runner(serve):
    assert_takes_long_prompt(serve(), prompt_logprobs=1)


@pytest.mark.needs_vllm(">=0.25,<0.34", reason="the V1 model runner as a choice")
@pytest.mark.bug(BUG)
def test_v1_runner(serve):
    assert_takes_long_prompt(serve(VLLM_USE_V2_MODEL_RUNNER="0"), prompt_logprobs=1)


@pytest.mark.control(BUG)
def test_without_logprobs(serve):
    assert_takes_long_prompt(serve())


@pytest.mark.workaround(BUG, "Lower --max-num-batched-tokens")
def test_short_steps(serve):
    assert_takes_long_prompt(serve(batch=1024), prompt_logprobs=1)
