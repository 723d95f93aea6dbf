"""Speculative decoding cannot start on a CPU build: `USE_FP64_GUMBEL`.

CPU builds replace the rejection sampler's Triton kernels with Python wrappers of the same signature.
The kernel that samples recovered tokens gained this argument, its wrapper did not, and the warm-up calls it.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="ngram-cpu-startup-typeerror",
    title="Speculative decoding on CPU fails at start-up on USE_FP64_GUMBEL",
    url="https://github.com/vllm-project/vllm/pull/46069",
    symptom=Crash("TypeError", match="unexpected keyword argument 'USE_FP64_GUMBEL'"),
    affects=">=0.23,<0.25",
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
