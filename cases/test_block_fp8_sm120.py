"""A DeepSeek in block-wise FP8 fails at start-up on sm_120 and sm_121, with CUTLASS's "Invalid status".

CUTLASS's kernel for these cards needs a layer's width to be a multiple of 128. The layer that makes MLA's
latent is 576 wide: 512, and 64 for the rotary part. The fix gives such layers to another kernel.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="block-fp8-sm120-unaligned",
    title="CUTLASS refuses a block-wise FP8 layer that is 576 wide on sm_120",
    url="https://github.com/vllm-project/vllm/issues/47990",
    symptom=Crash("RuntimeError", match="cutlass_gemm_caller.*Invalid status", frame="apply_block_scaled_mm"),
    affects=">=0.20,<0.36",
)
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
DEEPSEEK = models.llama(
    architectures=["DeepseekV2ForCausalLM"],
    model_type="deepseek_v2",
    num_hidden_layers=1,
    first_k_dense_replace=1,
    q_lora_rank=None,
    kv_lora_rank=512,
    qk_rope_head_dim=64,
    qk_nope_head_dim=128,
    v_head_dim=128,
    quantization_config=BLOCK_FP8,
)

pytestmark = pytest.mark.gpu(vendor="nvidia", capability=">=12.0,<13")


def assert_cutlass_serves(vllm_serve, model):
    # Some releases would prefer DeepGEMM, which has bugs of its own on these cards.
    engine = vllm_serve(model, env={"VLLM_USE_DEEP_GEMM": "0"})
    assert "CutlassFp8Block" in engine.log
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG)
def test_latent_of_576(vllm_serve):
    assert_cutlass_serves(vllm_serve, DEEPSEEK)


@pytest.mark.control(BUG)
def test_widths_of_whole_blocks(vllm_serve):
    assert_cutlass_serves(vllm_serve, models.llama(num_hidden_layers=1, quantization_config=BLOCK_FP8))
