from itertools import accumulate

import pytest

from pytest_vllm_repro.checks.memory_growth import steady_growth, watch_memory

LEAKS = """
import subprocess
from pytest_vllm_repro import Leak, Load, assert_memory_released, assert_no_leak

LEAK = Bug(id="leak", title="It leaks", url="https://example.org/3", symptom=Leak())
LOAD = Load(rate=1000, count=2, input_tokens=3, output_tokens=1)
pytestmark = pytest.mark.bug(LEAK)

def test_steady(vllm_serve):
    assert_no_leak(vllm_serve(MODEL), LOAD, kib_per_request=256)

def test_growing(vllm_serve):
    assert_no_leak(vllm_serve(MODEL, env={"STANDIN_LOAD": "leak:1024"}), LOAD, kib_per_request=256)

def test_released(vllm_serve):
    assert_memory_released(vllm_serve(MODEL, env={"STANDIN_START": "tidy"}), seconds=30)

def test_pid_was_reused(vllm_serve):
    engine = vllm_serve(MODEL)
    engine.stop()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        engine._server.running.tree.pid = stranger.pid
        assert_memory_released(engine)
    assert stranger.returncode == 0

def test_outlived(vllm_serve):
    # The stand-in's core does not follow its server.
    assert_memory_released(vllm_serve(MODEL), seconds=0.5)
"""


def test_verdicts_of_memory_checks(run_cases):
    ran = run_cases(LEAKS)
    assert ran.verdicts == {
        "test_steady": "clean",
        "test_growing": "reproduced",
        "test_released": "clean",
        "test_pid_was_reused": "clean",
        "test_outlived": "reproduced",
    }
    assert "memory on the host still grows" in ran["test_growing"]["reason"]
    assert "still held by" in ran["test_outlived"]["reason"]


@pytest.mark.parametrize(
    ("steps", "growth"),
    [
        ([900, 400, 200, 50, 0, 0, 1], 1),  # a warm-up
        ([0, 0, 0, 0, 5000, 0, 0], 0),  # one pool expands
        ([90, 90, 90, 90, -400, 90, 90], 90),  # a leak, with one garbage collection
    ],
)
def test_only_growth_that_goes_on_counts(steps, growth):
    assert steady_growth(list(accumulate(steps, initial=10_000))) == growth


@pytest.mark.parametrize(
    ("kib_in_round", "kind"),
    [
        (lambda number, one_by_one: 100, "leak"),
        (lambda number, one_by_one: 0 if one_by_one else 100, "leak"),
        (lambda number, one_by_one: 0 if one_by_one or number > 150 else 100, None),
        (lambda number, one_by_one: 0 if one_by_one else 12_000 // number, "interference"),
    ],
    ids=["every request", "only under load", "a cache that fills late", "a cache that is still filling"],
)
def test_a_cache_on_a_busy_host_is_no_leak(kib_in_round, kind):
    steps = []

    def run_round(number, one_by_one):
        steps.append(1024 * kib_in_round(number, one_by_one))
        return {"the host": sum(steps)}

    fault = watch_memory(run_round, 1, 32)[1]
    assert (fault and fault.kind) == kind
