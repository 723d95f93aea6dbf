"""The pytest side of simulated cards, on the stand-in engine and with nothing of the simulator loaded."""

import pytest

WITHOUT_SIMULATOR = """
from pytest_vllm_repro.trial.pools import host

host.simulator_env = lambda build, progress: {"PYTHONPATH": "/the/simulator", "SIMULATOR_SETTING": "on"}
"""


@pytest.fixture
def simulate(run_cases, pytester):
    pytester.makeconftest(WITHOUT_SIMULATOR)

    def run(source, *options, cards=("gb10",), builds=("0.19.0",)):
        return run_cases(source, *(f"--vllm-simulate={card}" for card in cards), *options, builds=builds)

    return run
