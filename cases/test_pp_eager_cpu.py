"""With pipeline parallelism and `--enforce-eager` on a CPU build, the first request kills the engine.

A later stage makes its input buffer during the warm-up, which eager CPU engines skip from 0.27 on. Its worker
fails an assertion and returns no output, and the scheduler then dies with a `KeyError` on the request's id.
Many other bugs end in that `KeyError`, so the symptom is the assertion. No upstream report is known; 0.34
removed this model runner.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="pp-eager-cpu-missing-buffer",
    title="Eager pipeline parallelism on CPU dies at the first request",
    url="https://github.com/vllm-project/vllm/blob/v0.32.0/vllm/v1/worker/cpu_model_runner.py",
    symptom=Crash("AssertionError", frame="sync_and_gather_intermediate_tensors"),
    affects=">=0.27,<0.34",
)

pytestmark = pytest.mark.gpu(count=0, cpu=True)


@pytest.mark.workaround(BUG, "Serve with one pipeline stage")
@pytest.mark.vllm(models.llama())
def test_one_stage(vllm_engine):
    assert vllm_engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG)
def test_two_stages(vllm_serve):
    engine = vllm_serve(models.llama(), pipeline_parallel_size=2, enforce_eager=True)
    assert "PP rank 1" in engine.log or "Worker_PP1" in engine.log
    assert engine.complete("Hello", max_tokens=4).status_code == 200
