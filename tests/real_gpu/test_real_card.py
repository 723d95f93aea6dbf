"""`make test-gpu`: the parts that face the hardware, on a real card. GPU_PYTHON has torch and Triton."""

import os
import signal
import subprocess
import time

import msgspec
import pytest

from pytest_vllm_repro.hardware.device import GIB
from pytest_vllm_repro.hardware.inventory import inventory, usage
from pytest_vllm_repro.hardware.leases.lease import acquire
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.simulator.cards import SimulatedHost, known_cards
from pytest_vllm_repro.simulator.library import library_env
from pytest_vllm_repro.support.errors import Blocked
from tests.simulator.running import answers, simulated_answers

PYTHON = os.environ.get("GPU_PYTHON", "python3")
CARDS = [device for device in inventory().devices if device.vendor == "nvidia" and not device.mig]
DESCRIBE = """
import torch
card = torch.cuda.get_device_properties(0)
print(f"GPU-{card.uuid};{card.name};{card.major}.{card.minor}")
"""
HOLD = """
import torch
two_gib = torch.ones(2**29, device="cuda")
print(two_gib[0].item(), flush=True)
input()
"""

pytestmark = pytest.mark.skipif(not CARDS, reason=f"needs an NVIDIA GPU; found {inventory().describe()}")


def lease(timeout=120):
    return acquire(
        Requirement(vendor="nvidia"), "cuda", holder="make test-gpu", timeout=timeout, on_wait=print
    )


def test_the_leased_card_is_the_one_that_cuda_sees():
    with lease() as leased:
        seen = subprocess.check_output(
            [PYTHON, "-c", DESCRIBE], env={**os.environ, **leased.env()}, text=True
        )
        [card] = leased.devices
    assert seen.strip() == f"{card.uuid};{card.name};{card.capability}"


def test_no_card_is_leased_twice():
    leases = [lease() for _ in CARDS]
    try:
        assert {each.devices[0].uuid for each in leases} == {card.uuid for card in CARDS}
        with pytest.raises(Blocked, match="make test-gpu"):
            lease(timeout=1)
    finally:
        for each in leases:
            each.release()
    lease().release()


def test_memory_returns_after_a_kill():
    with lease() as leased:
        uuid = leased.devices[0].uuid
        idle = usage(uuid).used
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([PYTHON, "-c", HOLD], env={**os.environ, **leased.env()}, **pipes) as holder:
            assert holder.stdout.readline()
            assert not leased.is_unused()
            # A card that shares the host's memory reports its processes, but no size.
            assert usage(uuid).used >= idle + 2 * GIB or (not usage(uuid).used and usage(uuid).pids)
            holder.send_signal(signal.SIGKILL)
        deadline = time.monotonic() + 120
        while not leased.is_unused() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert leased.is_unused()


@pytest.mark.parametrize("script", ["probes.py", "graph_probes.py", "launch_probes.py", "ptx_probes.py"])
def test_the_card_and_its_simulation_agree(script, tmp_path):
    with lease() as leased:
        [device] = leased.devices
        if script == "ptx_probes.py" and float(device.capability) < 9:
            pytest.skip("these kernels need clusters, which came with Hopper")
        real = answers(PYTHON, script, env=leased.env())
        properties = answers(PYTHON, "probes.py", "properties", env=leased.env())["properties"]
    alike = [card for card in known_cards().values() if card.capability == device.capability]
    if not alike:
        pytest.skip(f"no card file has capability {device.capability}")
    # The sizes in the card's own file are put to the test. Of a relative's, only what the capability decides.
    relative = msgspec.structs.replace(
        alike[0],
        multiprocessors=properties["multi_processor_count"],
        l2_bytes=properties["L2_cache_size"],
        memory_mib=properties["gib"] * 1024,
        reserved_mib=0,
    )
    card = next((card for card in alike if card.name == device.name), relative)
    library = library_env(PYTHON, tmp_path / "simulator", print)
    simulated, report = simulated_answers(
        PYTHON, library, SimulatedHost(card, 1, card.name), tmp_path, script
    )
    for name, answer in real.items():
        print(f"{name}: {answer} on the {device.name}, {simulated[name]} simulated")
    assert simulated == real
    assert not any(line.startswith("gap") for line in report), report
