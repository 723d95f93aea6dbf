"""A dense FP8 layer whose width is no multiple of 64 fails at start-up on Ampere: "Invalid thread config".

These cards have no FP8 arithmetic, so the layer runs on Marlin, which works in tiles of 64. The first MLP of
DeepSeek-V2-Lite is 10944 wide, which is 5472 at TP=2. The padding that fixed
`mxfp4-lm-head-marlin-thread-config` fixed this too.
"""

import re

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="marlin-fp8-linear-unaligned",
    title="Marlin has no thread config for an FP8 layer that is 5472 wide",
    url="https://github.com/vllm-project/vllm/issues/28363",
    symptom=Crash(
        "RuntimeError",
        match=r"Invalid thread config: .* MKN = \[\d+, 5472, \d+\]",
        frame="apply_fp8_marlin_linear",
    ),
    affects=">=0.17,<0.24",
)
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}

pytestmark = pytest.mark.gpu(vendor="nvidia", capability=">=8.0,<8.9")


def assert_serves_on_marlin(vllm_serve, width):
    engine = vllm_serve(models.llama(num_hidden_layers=1, intermediate_size=width, quantization_config=FP8))
    assert re.search(r"(?i)MarlinFp8\w*Kernel", engine.log)
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG)
def test_half_of_the_width(vllm_serve):
    assert_serves_on_marlin(vllm_serve, 10944 // 2)


@pytest.mark.workaround(BUG, "Lower --tensor-parallel-size until each rank's share is a multiple of 64")
def test_whole_width(vllm_serve):
    assert_serves_on_marlin(vllm_serve, 10944)
