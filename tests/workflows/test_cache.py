"""What the action keeps between two jobs on hosted runners."""

import shutil

import pytest

from pytest_vllm_repro.support.paths import cache_dir
from tests.builds.upstream import serve_upstream
from tests.workflows.runner import Job

# The kernel stands for what an engine compiles.
SOURCE = """
import sys
from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.support.paths import cache_dir

def pytest_configure(config):
    ensure_build(parse_spec(config.getoption("--vllm")[0], simulated=True), print)
    kernel = cache_dir() / "engine-cache" / "kernel.so"
    if not kernel.exists():
        print("compiling the kernel")
        kernel.parent.mkdir(exist_ok=True)
        kernel.write_text("machine code")
"""


@pytest.fixture
def run_job(github, tmp_path, monkeypatch):
    def run(environment="github-hosted"):
        shutil.rmtree(cache_dir(), ignore_errors=True)
        inputs = {"vllm": "0.24.0", "simulate": "h100", "args": "test_nothing.py"}
        env = {"RUNNER_ENVIRONMENT": environment}
        return Job(github, len(github.artifacts), inputs, workspace=tmp_path, env=env).run().log

    (tmp_path / "conftest.py").write_text(SOURCE)
    (tmp_path / "test_nothing.py").touch()
    with serve_upstream(tmp_path, monkeypatch) as upstream:
        upstream.publish("vllm", "0.24.0")
        yield run


def test_a_later_job_installs_compiles_and_saves_only_what_came_back_damaged(run_job, github):
    first = run_job()
    assert "fetching vLLM" in first
    assert "compiling the kernel" in first
    saved = dict(github.caches)
    assert len(saved) == 2

    second = run_job()
    assert "checking its files" in second
    assert "fetching vLLM" not in second
    assert "compiling the kernel" not in second
    assert github.caches == saved

    for archive in saved.values():
        damaged = archive.read_bytes().replace(b"machine code", b"machine cod?")
        archive.write_bytes(damaged.replace(b"__version__ = '0.24.0'", b"__version__ = '0.24.1'"))
    github.caches = {f"{key}-damaged": archive for key, archive in saved.items()}
    third = run_job()
    assert "vllm/__init__.py is not as it was installed" in third
    assert "fetching vLLM" in third
    assert "compiling the kernel" in third


def test_a_self_hosted_runner_keeps_its_own_cache(run_job, github):
    assert "fetching vLLM" in run_job("self-hosted")
    assert not github.caches
