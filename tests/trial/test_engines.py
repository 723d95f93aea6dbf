from dataclasses import replace

import pytest

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.engine.model_checks import require_own_vllm
from pytest_vllm_repro.support.errors import Blocked


def test_a_folder_that_would_shadow_the_build_blocks_the_trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = Build(
        "id", parse_spec("0.19.0"), "0.19.0", tmp_path / "venv/bin/python", "cpu", python_version="3.10"
    )
    for folder in (tmp_path, old.site_packages, replace(old, python_version="3.11").site_packages):
        (folder / "vllm").mkdir(parents=True)
        (folder / "vllm/__init__.py").touch()
    require_own_vllm(replace(old, python_version="3.11"))
    with pytest.raises(Blocked, match="Run pytest from another folder"):
        require_own_vllm(old)
