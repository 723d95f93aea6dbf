import subprocess

import pytest

from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from tests.builds.upstream import serve_upstream


@pytest.fixture
def upstream(tmp_path, monkeypatch):
    with serve_upstream(tmp_path, monkeypatch) as served:
        yield served


def install(text, progress=lambda text: None):
    return ensure_build(parse_spec(text), progress)


def run_in(build, code):
    done = subprocess.run([build.python, "-B", "-c", code], capture_output=True, text=True, check=True)
    return done.stdout.strip()
