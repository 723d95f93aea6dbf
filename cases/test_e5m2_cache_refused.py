"""An INT4 checkpoint is refused an `fp8_e5m2` KV cache, as if it were an FP8 checkpoint.

The check is meant for checkpoints that store scales for their KV cache. It fires for every compressed-tensors
checkpoint, because that format always registers a method for such scales, even where it has none.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="e5m2-cache-refused-for-int4",
    title="A weight-only checkpoint cannot have an fp8_e5m2 KV cache",
    url="https://github.com/vllm-project/vllm/pull/45040",
    symptom=Crash("ValueError", match="fp8_e5m2 kv-cache is not supported with fp8 checkpoints"),
    affects=">=0.17,<0.24",
)
WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128, "symmetric": True}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}},
}

# Newer cards are refused too, but they have fp8_e4m3 to turn to.
pytestmark = pytest.mark.gpu(vendor="nvidia", capability=">=8.0,<8.9")


def assert_serves_with_e5m2(vllm_serve, **config):
    engine = vllm_serve(models.llama(num_hidden_layers=1, **config), kv_cache_dtype="fp8_e5m2")
    assert engine.complete("Hello", max_tokens=4).status_code == 200
    assert 'cache_dtype="fp8_e5m2"' in engine.get("/metrics").text


@pytest.mark.bug(BUG)
def test_int4_weights(vllm_serve):
    assert_serves_with_e5m2(vllm_serve, quantization_config=INT4)


@pytest.mark.control(BUG)
def test_unquantised_weights(vllm_serve):
    assert_serves_with_e5m2(vllm_serve)
