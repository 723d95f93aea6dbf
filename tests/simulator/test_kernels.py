"""The references give true values, and wrong ones for a wrong layout."""

import pytest

from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.simulator.cards import parse_simulated
from pytest_vllm_repro.simulator.library import simulator_env
from tests.simulator.running import simulated_answers

pytestmark = pytest.mark.real

EXPECTED = {
    "marlin": {
        "nonzero columns from zeros": [0, 1],
        "right": True,
        "nvfp4": True,
        "scales not permuted": False,
        "weights not repacked": False,
    },
    "exllama": {"right": True, "not shuffled": False},
    "marlin_of_an_unknown_release": [0, 1],
    "misspelt_argument": "no argument named epsilom",
    "machete": {"right": True, "not packed": False},
    "block_fp8": {"right": True, "scales by row": False},
    "latent_attention": {"right": True, "other blocks": False},
    "routing_without_values": [[7, 5], [0, 0, 0, 0, 0, 0, 3, 3, 6], [3, 0, 4, 1, 5, 2]],
    "selective_scan": True,
}


def test_values_follow_the_layout_that_the_kernel_takes(tmp_path):
    build = ensure_build(parse_spec("0.24.0", simulated=True), print)
    env, host = simulator_env(build, print), parse_simulated("h100")
    found, report = simulated_answers(build.python, env, host, tmp_path, "kernel_probes.py")
    assert found == EXPECTED
    assert report == ["unrun\t_C::gptq_marlin_repack with this release's layout"]
