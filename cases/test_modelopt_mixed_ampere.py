"""A ModelOpt checkpoint that mixes NVFP4 and FP8 layers, such as Nemotron 3 Super, is refused on Ampere.

The format asks for compute capability 8.9, although Marlin runs both kinds of layer on older cards.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="modelopt-mixed-refused-on-ampere",
    title="ModelOpt's mixed precision is refused on Ampere",
    url="https://github.com/vllm-project/vllm/pull/45306",
    symptom=Crash(match=r"modelopt_mixed is not supported for the current GPU\. Minimum capability: 89"),
    affects=">=0.17,<0.24",
)
NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}

pytestmark = pytest.mark.gpu(vendor="nvidia", capability=">=8.0,<8.9")


def assert_serves_on_marlin(vllm_serve, **scheme):
    model = models.llama(num_hidden_layers=1, quantization_config={"quant_method": "modelopt", **scheme})
    engine = vllm_serve(model)
    assert "Marlin" in engine.log
    assert engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG)
def test_mixed_precision(vllm_serve):
    # The FP8 layer is left out, because it meets `cutlass-fp8-on-ampere` on later releases.
    layers = {"model.layers.0.mlp.down_proj": NVFP4}
    assert_serves_on_marlin(vllm_serve, quant_algo="MIXED_PRECISION", quantized_layers=layers)


@pytest.mark.workaround(BUG, "Serve a checkpoint that is NVFP4 throughout")
def test_one_precision(vllm_serve):
    assert_serves_on_marlin(vllm_serve, **NVFP4, ignore=["lm_head"])
