"""Gemma 4 26B-A4B does not start with its MTP assistant: "mat1 and mat2 shapes cannot be multiplied".

The assistant is narrower than its model, but its first projection expects the model's own embeddings. A check
that was meant for EAGLE stops the V1 model runner from sharing embeddings of another width, so the assistant
keeps its narrow ones. Dense models escape, because they get the V2 runner. Under torch.compile the message is
"a and b must have same reduction dim".
"""

import json

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="gemma4-assistant-embedding-width",
    title="Gemma 4's MTP assistant is refused its model's embeddings",
    url="https://github.com/vllm-project/vllm/issues/47794",
    # Only the widths tell it from other drafters' mismatches: 1024 + 2816 are given, and 2 * 2816 expected.
    symptom=Crash(match=r"cannot be multiplied \(\d+x3840 and 5632x1024\)|3840\] X \[5632, 1024\]"),
    affects=">=0.25,<0.27",
)
DENSE = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
WIDTH = 2816
MODEL = models.llama(**DENSE, **EXPERTS, hidden_size=WIDTH)

pytestmark = [
    pytest.mark.gpu(vendor="nvidia", capability=">=8.0"),
    pytest.mark.needs_vllm(">=0.21", reason="Gemma 4's assistants"),
]


def assert_drafts(vllm_serve, folder, width, **env):
    assistant = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": WIDTH,
        "text_config": models.llama(**DENSE, hidden_size=width, num_kv_shared_layers=2).config,
    }
    (folder / "config.json").write_text(json.dumps(assistant))
    engine = vllm_serve(
        MODEL,
        speculative_config={"method": "mtp", "model": str(folder), "num_speculative_tokens": 1},
        attention_backend="TRITON_ATTN",
        moe_backend="triton",
        max_num_batched_tokens=64,
        max_num_seqs=2,
        env=env,
    )
    assert engine.complete("Hello", max_tokens=4, ignore_eos=True).status_code == 200
    assert engine.metric("vllm:spec_decode_num_drafts_total") > 0


@pytest.mark.bug(BUG)
def test_narrow_assistant(vllm_serve, tmp_path):
    assert_drafts(vllm_serve, tmp_path, 1024)


@pytest.mark.control(BUG)
def test_assistant_as_wide_as_its_model(vllm_serve, tmp_path):
    assert_drafts(vllm_serve, tmp_path, WIDTH)


@pytest.mark.needs_vllm(">=0.23", reason="Gemma 4's assistants on the V2 model runner")
@pytest.mark.workaround(BUG, "Set VLLM_USE_V2_MODEL_RUNNER=1")
def test_v2_runner(vllm_serve, tmp_path):
    assert_drafts(vllm_serve, tmp_path, 1024, VLLM_USE_V2_MODEL_RUNNER="1")
