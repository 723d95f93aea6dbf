"""With many draft tokens and a large vocabulary, the warm-up ends in an illegal memory access.

The V2 model runner's sampling kernels find a row of logits by multiplying its number by the vocabulary's
size, in 32 bits. Each request has a row for each draft token and one more. With 1,024 requests, 15 drafts and
Qwen's vocabulary the product passes 2**31 and turns negative, so the kernels go gigabytes astray. The report
drafts with DFlash; any drafter will do.
"""

import json

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="sampler-offset-overflow",
    title="The sampler's 32-bit offsets overflow with many draft tokens",
    url="https://github.com/vllm-project/vllm/pull/46560",
    symptom=Crash(match="illegal memory access", frame="apply_sampling_params"),
    affects=">=0.23,<0.25",
)
MODEL = models.full_size(models.llama().config, num_hidden_layers=1, vocab_size=151936)
DRAFTS = 15

# A GB10's memory is its host's, which the warm-up's copies of these logits could fill.
pytestmark = pytest.mark.gpu(vendor="nvidia", capability=">=8.0,!=12.1", memory_gib=70)


def assert_drafts(vllm_serve, folder, requests):
    (folder / "config.json").write_text(json.dumps(MODEL.config))
    engine = vllm_serve(
        MODEL,
        speculative_config={"method": "eagle", "model": str(folder), "num_speculative_tokens": DRAFTS},
        enforce_eager=True,
        max_num_seqs=requests,
        # The warm-up fills every place only if its prompts and their cache fit.
        max_num_batched_tokens=32768,
        kv_cache_memory_bytes=2**30,
        # With blocking launches the fault cannot surface later, outside the sampler.
        env={"CUDA_LAUNCH_BLOCKING": "1"},
    )
    assert engine.complete("Hello", max_tokens=4, ignore_eos=True).status_code == 200
    assert engine.metric("vllm:spec_decode_num_draft_tokens_total") >= DRAFTS


@pytest.mark.bug(BUG)
def test_default_batch_of_an_h100(vllm_serve, tmp_path):
    assert_drafts(vllm_serve, tmp_path, 1024)


@pytest.mark.workaround(BUG, "Keep --max-num-seqs x (draft tokens + 1) x the vocabulary under 2**31")
def test_smaller_batch(vllm_serve, tmp_path):
    assert_drafts(vllm_serve, tmp_path, 64)
