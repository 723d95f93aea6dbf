"""With `min_tokens=N`, a reply that wants to stop is made to go on for N + 1 tokens.

The V2 model runner masks the stop tokens in a Triton kernel, which takes the last token's position for the
sequence's length. That runner serves Qwen3 by default from 0.22, and Llama and Mistral from 0.23.
"""

import pytest

from pytest_vllm_repro import Bug, WrongAnswer, models

BUG = Bug(
    id="min-tokens-one-too-many",
    title="min_tokens holds back the end of a reply for one token too many",
    url="https://github.com/vllm-project/vllm/pull/46243",
    symptom=WrongAnswer(match="the end came one token late"),
    affects=">=0.22,<0.24",
)
MODEL = models.llama(architectures=["Qwen3ForCausalLM"], model_type="qwen3")

pytestmark = [pytest.mark.gpu(vendor="nvidia"), pytest.mark.needs_values]


def assert_ends_after(engine, min_tokens):
    # With this bias the model ends its reply as soon as it may.
    bias = {MODEL.config["eos_token_id"]: 100}
    reply = engine.complete("Hello", min_tokens=min_tokens, max_tokens=16, temperature=0, logit_bias=bias)
    assert reply.json()["choices"][0]["finish_reason"] == "stop"
    before_the_end = reply.json()["usage"]["completion_tokens"] - 1
    assert before_the_end != min_tokens + 1, "the end came one token late"
    assert before_the_end == min_tokens


@pytest.mark.bug(BUG)
def test_four_tokens_at_least(vllm_serve):
    assert_ends_after(vllm_serve(MODEL), 4)


@pytest.mark.control(BUG)
def test_no_minimum(vllm_serve):
    assert_ends_after(vllm_serve(MODEL), 0)


@pytest.mark.needs_vllm("<0.34", reason="the V1 model runner")
@pytest.mark.workaround(BUG, "Set VLLM_USE_V2_MODEL_RUNNER=0")
def test_v1_runner(vllm_serve):
    assert_ends_after(vllm_serve(MODEL, env={"VLLM_USE_V2_MODEL_RUNNER": "0"}), 4)
