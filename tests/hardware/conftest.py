import contextlib
import subprocess
import sys
import textwrap

import pytest

from pytest_vllm_repro.hardware.leases.lease import acquire
from pytest_vllm_repro.hardware.leases.recovery import sweep_abandoned
from pytest_vllm_repro.hardware.requirement import Requirement
from tests.driver_standins import GpuHost
from tests.hardware.helpers import PATIENCE

PRELUDE = """
import os, sys, time
from pathlib import Path
from pytest_vllm_repro.process.tree import ProcessTree, scratch_dir
from pytest_vllm_repro.hardware.leases.ports import reserve_ports
from pytest_vllm_repro.hardware.leases.lease import acquire
from pytest_vllm_repro.hardware.requirement import Requirement

def take(count=1, timeout=60):
    return acquire(Requirement(count), "cuda", holder="other-run", timeout=timeout, on_wait=lambda _: None)
"""


@pytest.fixture
def gpu_host(tmp_path, monkeypatch):
    return lambda name: GpuHost(name, tmp_path / name).activate(monkeypatch)


@pytest.fixture
def take(monkeypatch):
    """Leases that end with the test."""
    with contextlib.ExitStack() as leases:

        def take(count=1, *, platform="cuda", timeout=PATIENCE, on_wait=print, release=None, **needs):
            requirement = Requirement(count, cpu=platform == "cpu", **needs)
            options = {"holder": "this-test", "timeout": timeout, "on_wait": on_wait, "release": release}
            return leases.enter_context(acquire(requirement, platform, **options))

        yield take


@pytest.fixture
def other_run(monkeypatch):
    """Starts another process, which runs some code and then idles."""
    processes = []

    def start(code):
        program = PRELUDE + textwrap.dedent(code) + "\nsys.stdin.read()"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([sys.executable, "-u", "-c", program], **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
    sweep_abandoned()
