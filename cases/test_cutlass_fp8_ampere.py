"""A ModelOpt FP8 checkpoint fails at start-up on Ampere, in CUTLASS's kernel for INT8.

CUTLASS's FP8 layer claims every NVIDIA card. That did no harm while Marlin came first in the list of kernels,
but 0.29 moved Marlin down. Ampere has no FP8 arithmetic, so its CUTLASS code takes only INT8.
"""

import re

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="cutlass-fp8-on-ampere",
    title="Ampere is given CUTLASS's FP8 kernel, which it cannot run",
    url="https://github.com/vllm-project/vllm/issues/55008",
    symptom=Crash("RuntimeError", match="cutlass_scaled_mm_sm80", frame="apply_scaled_mm"),
    affects=">=0.29,<0.31",
)
FP8 = {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}

pytestmark = [
    pytest.mark.gpu(vendor="nvidia", capability=">=8.0,<8.9"),
    pytest.mark.needs_vllm(">=0.27", reason="Ampere is refused ModelOpt's FP8 before 0.27"),
]


def assert_serves_on_marlin(vllm_serve, **flags):
    engine = vllm_serve(models.llama(num_hidden_layers=1, quantization_config=FP8), **flags)
    assert re.search(r"(?i)MarlinFp8\w*Kernel", engine.log)
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG)
def test_default_kernel(vllm_serve):
    assert_serves_on_marlin(vllm_serve)


@pytest.mark.workaround(BUG, "Set --linear-backend marlin")
def test_marlin_chosen(vllm_serve):
    assert_serves_on_marlin(vllm_serve, linear_backend="marlin")
