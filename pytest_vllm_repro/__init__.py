"""Reproducible vLLM integration tests. The names exported here are the Python API; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_vllm_repro import models as models
    from pytest_vllm_repro.engine.engine import Engine as Engine
    from pytest_vllm_repro.engine.garbage import assert_no_garbage as assert_no_garbage
    from pytest_vllm_repro.engine.leak import assert_memory_released as assert_memory_released
    from pytest_vllm_repro.engine.leak import assert_no_leak as assert_no_leak
    from pytest_vllm_repro.engine.load import Load as Load
    from pytest_vllm_repro.engine.pair import Pair as Pair
    from pytest_vllm_repro.verdict.bug import Bug as Bug
    from pytest_vllm_repro.verdict.symptoms import Crash as Crash
    from pytest_vllm_repro.verdict.symptoms import Garbage as Garbage
    from pytest_vllm_repro.verdict.symptoms import Hang as Hang
    from pytest_vllm_repro.verdict.symptoms import HttpError as HttpError
    from pytest_vllm_repro.verdict.symptoms import Leak as Leak

# pytest imports this package in every run, also in those that never use it, so names load on first use.
_HOMES = {
    "Bug": "verdict.bug",
    "Crash": "verdict.symptoms",
    "Engine": "engine.engine",
    "Garbage": "verdict.symptoms",
    "Hang": "verdict.symptoms",
    "HttpError": "verdict.symptoms",
    "Leak": "verdict.symptoms",
    "Load": "engine.load",
    "Pair": "engine.pair",
    "assert_memory_released": "engine.leak",
    "assert_no_garbage": "engine.garbage",
    "assert_no_leak": "engine.leak",
}
__all__ = [
    "Bug",
    "Crash",
    "Engine",
    "Garbage",
    "Hang",
    "HttpError",
    "Leak",
    "Load",
    "Pair",
    "assert_memory_released",
    "assert_no_garbage",
    "assert_no_leak",
    "models",
]


def __getattr__(name: str) -> object:
    if name == "models":
        return import_module(f"{__name__}.models")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
