"""An INT8 (W8A8) checkpoint fails at start-up on Blackwell: "Int8 not supported".

CUTLASS's INT8 layer claims every NVIDIA card, but has no kernel from sm_100 on. Triton's kernel, which is
next in the list and works there, is never asked. No fix is released.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="int8-on-blackwell",
    title="Blackwell is given CUTLASS's INT8 kernel, which it cannot run",
    url="https://github.com/vllm-project/vllm/issues/54311",
    symptom=Crash("RuntimeError", match=r"Int8 not supported on SM1\d\d"),
    affects=">=0.17",
)
INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
SCHEME = {
    "targets": ["Linear"],
    "weights": {**INT8, "strategy": "channel"},
    "input_activations": {**INT8, "strategy": "token", "dynamic": True},
}
MODEL = models.llama(
    num_hidden_layers=1,
    quantization_config={
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": SCHEME},
    },
)

pytestmark = pytest.mark.gpu(vendor="nvidia", capability=">=10.0")


def assert_serves_in_int8(engine):
    assert "Int8" in engine.log
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG)
def test_default_kernel(vllm_serve):
    assert_serves_in_int8(vllm_serve(MODEL))


@pytest.mark.workaround(BUG, "From 0.22, set --linear-backend triton")
@pytest.mark.needs_flags("--linear-backend")
def test_triton_chosen(vllm_serve):
    assert_serves_in_int8(vllm_serve(MODEL, linear_backend="triton"))
