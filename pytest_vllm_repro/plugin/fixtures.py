"""The fixtures. Each hands out a part of the current trial, which owns and stops whatever they start.

PYTEST_DONT_REWRITE: pytest would warn, in every run, that the entry module has imported this one already.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_vllm_repro.builds.build import Build
    from pytest_vllm_repro.clusters.cluster import Cluster
    from pytest_vllm_repro.engine.engine import Engine
    from pytest_vllm_repro.hardware.device import Device
    from pytest_vllm_repro.scenario.launch import Model
    from pytest_vllm_repro.trial.comparison import Comparison
    from pytest_vllm_repro.trial.pair.pair import Pair
    from pytest_vllm_repro.trial.trial import Trial


TRIAL: pytest.StashKey[Trial] = pytest.StashKey()
TRIAL_FIXTURE = "_vllm_trial"
"""A test is ours only if it depends on this; another suite may have a `vllm_engine` of its own."""


@pytest.fixture
def _vllm_trial(request: pytest.FixtureRequest) -> Trial:
    trial: Trial | None = request.node.stash.get(TRIAL, None)
    if trial is None:
        pytest.fail("name vLLM fixtures as arguments; getfixturevalue() is too late to choose a build", False)
    trial.begin()
    return trial


@pytest.fixture
def vllm_build(_vllm_trial: Trial) -> Build:
    """The build under test, with its `version`, `release`, `platform` and `python`."""
    return _vllm_trial.build


@pytest.fixture
def vllm_gpus(_vllm_trial: Trial) -> tuple[Device, ...]:
    """The devices leased for this test; logical ones on a CPU build."""
    return _vllm_trial.engines.launcher.lease.devices


@pytest.fixture
def vllm_serve(_vllm_trial: Trial) -> Callable[..., Engine]:
    """`vllm_serve(model, *args, env=None, cluster=None, **flags)` returns an engine once it serves."""
    from pytest_vllm_repro.engine.vllm_serve import VllmServe
    from pytest_vllm_repro.scenario.launch import describe_launch

    def serve(
        model: Model | None = None,
        *args: object,
        env: Mapping[str, object] | None = None,
        cluster: Cluster | None = None,
        **flags: Any,
    ) -> Engine:
        launch = describe_launch(model, *args, env=env, **flags)
        return _vllm_trial.engines.serve(VllmServe(launch), cluster)

    return serve


@pytest.fixture
def vllm_engine(_vllm_trial: Trial) -> Engine:
    """The engine that `@pytest.mark.vllm(model, **flags)` describes, shared with neighbouring tests."""
    return _vllm_trial.shared_engine()


@pytest.fixture
def vllm_script(
    _vllm_trial: Trial, request: pytest.FixtureRequest
) -> Callable[..., subprocess.CompletedProcess[str]]:
    """`vllm_script(path, *args, env=None)` runs a script in the build, and returns once it has ended well."""
    from pytest_vllm_repro.engine.script import Script

    def run(
        path: str | os.PathLike[str], *args: object, env: Mapping[str, object] | None = None
    ) -> subprocess.CompletedProcess[str]:
        beside = request.path.parent / path
        script, engines = (
            Script.given(beside if beside.exists() else Path(path), args, env),
            _vllm_trial.engines,
        )
        cluster = engines.clusters[-1] if engines.clusters and script.needs_ray else None
        return script.ended_with(engines.serve(script, cluster).log)

    return run


@pytest.fixture
def vllm_program(_vllm_trial: Trial) -> Callable[..., Engine]:
    """`vllm_program(*command, model=, health=, probe=, counters=, fatal=, env=)` starts a server of yours."""
    from pytest_vllm_repro.engine.executable import Executable

    def start(*command: object, **signs: Any) -> Engine:
        return _vllm_trial.engines.serve(Executable.given(*command, **signs))

    return start


@pytest.fixture
def vllm_pair(_vllm_trial: Trial) -> Callable[..., Pair]:
    """`vllm_pair(model, *args, connector=, transfer=None, env=None, **flags)`: prefill and decode engines."""
    from pytest_vllm_repro.scenario.launch import describe_launch
    from pytest_vllm_repro.trial.pair.pair import start_pair

    def pair(
        model: Model,
        *args: object,
        connector: str,
        transfer: Mapping[str, Any] | None = None,
        env: Mapping[str, object] | None = None,
        **flags: Any,
    ) -> Pair:
        launch = describe_launch(model, *args, env=env, **flags)
        return start_pair(_vllm_trial.engines, launch, connector, transfer or {})

    return pair


@pytest.fixture
def vllm_cluster(_vllm_trial: Trial) -> Callable[..., Cluster]:
    """`vllm_cluster(nodes)` returns a Ray cluster over the test's devices, for `vllm_serve(cluster=...)`."""

    def cluster(nodes: int) -> Cluster:
        return _vllm_trial.engines.cluster(nodes)

    return cluster


@pytest.fixture
def vllm_compare(_vllm_trial: Trial) -> Callable[..., Comparison]:
    """`vllm_compare(SPEC, model, *args, env=None, **flags)`: one server on this build and on a reference."""
    from pytest_vllm_repro.builds.spec import parse_spec
    from pytest_vllm_repro.scenario.launch import describe_launch
    from pytest_vllm_repro.trial.comparison import Comparison

    def compare(reference: str, /, *args: Any, **flags: Any) -> Comparison:
        launch = describe_launch(*args, **flags)
        spec = parse_spec(reference, simulated=_vllm_trial.plan.spec.simulated)
        build = _vllm_trial.other_build(spec)
        return Comparison(_vllm_trial.engines, build, launch)

    return compare
