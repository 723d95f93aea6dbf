import sys

import pytest

from pytest_vllm_repro.simulator.library import library_env
from pytest_vllm_repro.support.compiler import c_compiler
from pytest_vllm_repro.support.errors import BadInput, Blocked


def test_a_missing_compiler_is_named_with_its_fix(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInput, match=r"needs a C compiler.*apt-get install gcc"):
        c_compiler()


def test_a_mistyped_compiler_is_not_replaced_by_another(monkeypatch):
    monkeypatch.setenv("CC", "gcc-none")
    with pytest.raises(BadInput, match="CC names 'gcc-none'"):
        c_compiler()


def test_a_cache_that_the_loader_cannot_name_is_refused(tmp_path):
    with pytest.raises(Blocked, match="PYTEST_VLLM_REPRO_CACHE"):
        library_env(sys.executable, tmp_path / "my cache", print)
