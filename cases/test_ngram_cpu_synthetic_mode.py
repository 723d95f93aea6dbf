"""Speculative decoding cannot start on a CPU build: `SYNTHETIC_MODE`.

CPU builds replace the rejection sampler's Triton kernels with Python wrappers of the same signature.
Two kernels gained arguments for synthetic acceptance, their wrappers did not, and the warm-up calls them.
The same slip, with another kernel, came back three releases later as `ngram-cpu-startup-typeerror`.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="ngram-cpu-synthetic-mode",
    title="Speculative decoding on CPU fails at start-up on SYNTHETIC_MODE",
    url="https://github.com/vllm-project/vllm/pull/41932",
    symptom=Crash("TypeError", match="unexpected keyword argument 'SYNTHETIC_MODE'"),
    affects=">=0.20,<0.21",
)
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 1}

pytestmark = [
    pytest.mark.gpu(count=0, cpu=True),
    pytest.mark.needs_vllm(">=0.20", reason="CPU builds have no rejection sampler before 0.20"),
]


@pytest.mark.workaround(BUG, "Serve without --speculative-config")
@pytest.mark.vllm(models.llama())
def test_no_speculation(vllm_engine):
    assert vllm_engine.complete("aaaa", max_tokens=8).status_code == 200


@pytest.mark.bug(BUG)
def test_ngram_speculation(vllm_serve):
    engine = vllm_serve(models.llama(), speculative_config=NGRAM)
    # An answer that can only repeat the prompt gives the n-gram lookup something to propose.
    assert engine.complete("aaaa", max_tokens=8, allowed_token_ids=[ord("a")]).status_code == 200
    assert engine.metric("vllm:spec_decode_num_draft_tokens_total") > 0
