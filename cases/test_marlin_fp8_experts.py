"""FP8 experts whose width is no multiple of 64 fail at start-up on Ampere: "Invalid thread config".

These cards have no FP8 arithmetic, so the experts run on Marlin, which works in tiles of 64. Tensor
parallelism makes such widths: Nemotron 3 Super's 2688 is 672 at TP=4. The fix pads the experts.
"""

import re

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="marlin-fp8-experts-unaligned",
    title="Marlin has no thread config for FP8 experts that are 672 wide",
    url="https://github.com/vllm-project/vllm/pull/45703",
    symptom=Crash(
        "RuntimeError",
        match=r"Invalid thread config: .* MKN = \[\d+, 672, \d+\] and num_bits = 8",
        frame="fused_marlin_moe",
    ),
    affects=">=0.17,<0.25",
)
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ["model.layers.0.mlp.gate"]}

pytestmark = pytest.mark.gpu(vendor="nvidia", capability=">=8.0,<8.9")


def assert_serves_on_marlin(vllm_serve, width):
    model = models.llama(
        architectures=["Qwen3MoeForCausalLM"],
        model_type="qwen3_moe",
        num_hidden_layers=1,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=width,
        quantization_config=FP8,
    )
    engine = vllm_serve(model)
    assert re.search(r"Using MARLIN Fp8 MoE backend|MarlinExperts", engine.log)
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG)
def test_quarter_of_the_experts_width(vllm_serve):
    assert_serves_on_marlin(vllm_serve, 2688 // 4)


@pytest.mark.workaround(BUG, "Lower --tensor-parallel-size until each rank's share is a multiple of 64")
def test_half_of_the_experts_width(vllm_serve):
    assert_serves_on_marlin(vllm_serve, 2688 // 2)
