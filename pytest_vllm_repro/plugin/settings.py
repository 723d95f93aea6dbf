"""The run's options, checked."""

import math
import os
from pathlib import Path

import pytest

from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.clusters.remote.address import check_form, check_reachable
from pytest_vllm_repro.plugin.options import option_name, setting
from pytest_vllm_repro.records.store import new_run_id
from pytest_vllm_repro.simulator.cards import SimulatedHost, parse_simulated
from pytest_vllm_repro.support.compiler import c_compiler
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.trial.plan import Target
from pytest_vllm_repro.trial.settings import Settings

_NOT_WITH_SIMULATION = {
    "vllm_ray": "the nodes of a running cluster have their own cards",
    "vllm_preflight": "a preflight starts no engine and needs no card",
}


def read_settings(config: pytest.Config) -> Settings:
    expect = setting(config, "vllm_expect") or None
    if expect not in ("bug", "fix", None):
        raise pytest.UsageError(f"--vllm-expect={expect}: write bug or fix")
    trials = str(setting(config, "vllm_trials"))
    if not (trials.isascii() and trials.isdigit() and int(trials) > 0):
        raise pytest.UsageError(f"--vllm-trials={trials}: give a whole number, 1 or more")
    return Settings(
        targets=read_targets(config),
        results=_results_dir(config),
        run_id=getattr(config, "workerinput", {}).get("vllm_run") or new_run_id(),
        expect=expect,
        trials=int(trials),
        start_timeout=_seconds(config, "vllm_start_timeout"),
        hang_timeout=_seconds(config, "vllm_hang_timeout") if setting(config, "vllm_hang_timeout") else None,
        lease_timeout=_seconds(config, "vllm_lease_timeout"),
        require_hardware=setting(config, "vllm_require_hardware"),
        ray=_ray_address(config),
        warm=setting(config, "vllm_warm"),
        warm_pool=config.getoption("vllm_warm_pool"),
    )


def read_targets(config: pytest.Config) -> tuple[Target, ...]:
    """Return each named build on each named card."""
    hosts = _simulated_hosts(config)
    texts = setting(config, "vllm") or ([None] if hosts else [])
    try:
        specs = {spec.label: spec for spec in (parse_spec(text, simulated=bool(hosts)) for text in texts)}
    except BadInput as error:
        raise pytest.UsageError(f"--vllm: {error}") from None
    return tuple(Target(spec, host) for spec in specs.values() for host in hosts or (None,))


def _simulated_hosts(config: pytest.Config) -> tuple[SimulatedHost, ...]:
    if not (cards := setting(config, "vllm_simulate")):
        return ()
    for other, why in _NOT_WITH_SIMULATION.items():
        if setting(config, other):
            raise pytest.UsageError(
                f"--vllm-simulate does not go with {option_name(other)}: {why}. Leave one out."
            )
    try:
        hosts = tuple(dict.fromkeys(map(parse_simulated, cards)))
        if not config.getoption("collectonly"):
            c_compiler()
    except BadInput as error:
        raise pytest.UsageError(f"--vllm-simulate: {error}") from None
    return hosts


def _ray_address(config: pytest.Config) -> str | None:
    if not (address := setting(config, "vllm_ray")):
        return None
    try:
        check_form(address)
        if not config.getoption("collectonly"):
            check_reachable(address)
    except BadInput as error:
        raise pytest.UsageError(redact(f"--vllm-ray={address}: {error}")) from None
    return str(address)


def _results_dir(config: pytest.Config) -> Path:
    from_ini = config.getoption("vllm_results") is None and config.getini("vllm_results") != "vllm-results"
    base = config.rootpath if from_ini else config.invocation_params.dir
    return Path(os.path.abspath(base / os.path.expanduser(setting(config, "vllm_results"))))


def _seconds(config: pytest.Config, name: str) -> float:
    text = setting(config, name)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise pytest.UsageError(f"{option_name(name)}={text}: give a positive number of seconds")
    return seconds
