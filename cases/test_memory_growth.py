"""A server's memory grows with every request, or stays held after the server is gone.

This was reported for llama.cpp's RPC server, and no vLLM release is known to have it: the case is the same
check for vLLM. It watches the host memory of the engine's processes and the memory of its devices.
"""

import math

import pytest

from pytest_vllm_repro import Bug, Leak, Load, assert_memory_released, assert_no_leak, models

BUG = Bug(
    id="memory-growth-under-load",
    title="Memory grows with every request, or stays held after the server is gone",
    url="https://github.com/ggml-org/llama.cpp/issues/20315",
    symptom=Leak(),
)
BURST = Load(rate=math.inf, count=32, input_tokens=64, output_tokens=8)

pytestmark = [pytest.mark.gpu(cpu=True), pytest.mark.bug(BUG)]


def test_memory_settles(vllm_serve):
    assert_no_leak(vllm_serve(models.llama()), BURST)


def test_memory_is_released(vllm_serve):
    engine = vllm_serve(models.llama())
    BURST.run(engine)
    assert_memory_released(engine)
