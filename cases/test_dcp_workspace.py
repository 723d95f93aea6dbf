"""With decode context parallelism, a prompt that is longer than any captured CUDA graph kills the engine.

FlashAttention's path for it takes scratch space for each token from a shared workspace. The profile run skips
attention, so only the captured batches size that space. The V1 model runner then locks it, and the first
longer step fails an assertion. The V2 runner of those releases has no lock, and so does not say that the
workspace has moved. The report has a drafter, which is not needed. The fix asks for the largest step's space
from the start.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="dcp-workspace-too-small",
    title="Decode context parallelism outgrows its workspace after CUDA graphs are captured",
    url="https://github.com/vllm-project/vllm/issues/40791",
    symptom=Crash("AssertionError", match="Workspace is locked", frame="_forward_with_dcp"),
    affects=">=0.20,<0.26",
)
# Two ranks can share out a context only if they have the same KV head.
MODEL = models.llama(num_hidden_layers=1, num_key_value_heads=1)
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 8]}

pytestmark = [
    pytest.mark.gpu(count=2, vendor="nvidia", capability=">=8.0"),
    pytest.mark.needs_vllm("<0.34", reason="the V1 model runner"),
]


def assert_answers(vllm_serve, tokens):
    engine = vllm_serve(
        MODEL,
        tensor_parallel_size=2,
        decode_context_parallel_size=2,
        attention_backend="FLASH_ATTN",
        enforce_eager=False,
        compilation_config=GRAPHS,
        env={"VLLM_USE_V2_MODEL_RUNNER": "0"},
    )
    assert "Graph capturing finished" in engine.log
    reply = engine.complete([100] * tokens, max_tokens=4, ignore_eos=True)
    assert reply.status_code == 200
    assert reply.json()["usage"]["total_tokens"] == tokens + 4


@pytest.mark.bug(BUG)
def test_prompt_longer_than_the_graphs(vllm_serve):
    assert_answers(vllm_serve, 100)


@pytest.mark.control(BUG)
def test_prompt_as_long_as_a_graph(vllm_serve):
    assert_answers(vllm_serve, 8)
