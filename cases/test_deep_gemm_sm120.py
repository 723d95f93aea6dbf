"""A block-FP8 model does not load on an RTX PRO 6000 or an RTX 5090.

0.24.0 added these cards to the ones that use DeepGEMM, but the DeepGEMM in its wheel does not know them. It
refuses to rearrange the scales of the first layer. It came back in 0.27.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="deep-gemm-unknown-on-sm120",
    title="Block-FP8 models fail to load in DeepGEMM on sm_120",
    url="https://github.com/vllm-project/vllm/issues/47436",
    symptom=Crash("RuntimeError", match="Unknown SF transformation"),
    affects=[">=0.24,<0.25", ">=0.27,<0.28"],
)
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODEL = models.llama(quantization_config=BLOCK_FP8)

pytestmark = pytest.mark.gpu(vendor="nvidia", capability=">=12.0,<13")


@pytest.mark.bug(BUG)
def test_default_kernel(vllm_serve):
    assert vllm_serve(MODEL).complete("Hello", max_tokens=2).status_code == 200


@pytest.mark.control(BUG)
def test_unquantised(vllm_serve):
    assert vllm_serve(models.llama()).complete("Hello", max_tokens=2).status_code == 200


@pytest.mark.workaround(BUG, "Set VLLM_USE_DEEP_GEMM=0.")
def test_without_deep_gemm(vllm_serve):
    engine = vllm_serve(MODEL, env={"VLLM_USE_DEEP_GEMM": "0"})
    assert engine.complete("Hello", max_tokens=2).status_code == 200
