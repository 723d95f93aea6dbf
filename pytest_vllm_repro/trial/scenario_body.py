"""Runs a stored scenario as the body of a test."""

import os
from dataclasses import replace

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.checks.leak import assert_memory_released, assert_no_leak
from pytest_vllm_repro.checks.load import Load
from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.engine.programs import program_of
from pytest_vllm_repro.engine.server import Server
from pytest_vllm_repro.guest.replay.player import EVIDENCE, Reply, Step
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.scenario.given_files import with_texts
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import Scenario, write_files
from pytest_vllm_repro.scenario.sizes import device_count
from pytest_vllm_repro.support.redact import REDACTED
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.plan import Plan, Role, Target
from pytest_vllm_repro.trial.playback import play_scenario, send_step
from pytest_vllm_repro.trial.pools.pool import DevicePool
from pytest_vllm_repro.trial.result import Result
from pytest_vllm_repro.trial.runner import run
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.trial.trial import Trial
from pytest_vllm_repro.verdict.bug import Bug


def run_scenario(
    scenario: Scenario,
    build: Build,
    devices: DevicePool,
    settings: Settings,
    bug: Bug | None = None,
    needs: Requirement | None = None,
) -> Result:
    """Return the result of running a scenario. Of `needs`, the scenario itself decides the count."""
    count = max(device_count(launch.options) for launch in scenario.engines.values())
    needs = needs or Requirement(cpu=True)
    role = Role("trigger", bug, bug.affects, flaky=bug.flaky) if bug else Role()
    plan = Plan(
        "scenario", Target(build.spec, devices.simulated), role, replace(needs, count=needs.count and count)
    )
    if deadlines := scenario.deadlines:
        settings = replace(settings, start_timeout=deadlines.start, hang_timeout=deadlines.hang)
    return run(
        settings,
        lambda warm: Trial(plan, devices, settings, lambda spec: build, warm=warm),
        lambda trial: _replay(scenario, trial.engines, bug.refusals if bug else []),
    )


def _replay(scenario: Scenario, engines: TrialEngines, refusals: list[int]) -> None:
    folder, started = engines.launcher.folder, dict[str, Engine]()
    write_files(folder, scenario.files)

    def launch(name: str) -> Server:
        stored = scenario.engines[name].inlined().to_json()
        launch = Launch.from_json(with_texts(stored, lambda text: text.replace(EVIDENCE, str(folder))))
        withheld = {
            key: os.environ[key]
            for key, value in launch.env.items()
            if value == REDACTED and key in os.environ
        }
        launch = replace(launch, env={**launch.env, **withheld})
        launch.learn_secrets()
        cluster = engines.cluster(scenario.ray_nodes[name]) if name in scenario.ray_nodes else None
        started[name] = engines.serve(program_of(launch, scenario.start_of(name)), cluster, name)
        return started[name]._server

    def is_failure(step: Step, reply: Reply) -> bool:
        """Apply the assertion that a case written from this scenario would have."""
        was_accepted = step["status"] == reply.status and not step["blamed"]
        return not was_accepted and (reply.status in refusals if refusals else (reply.status or 0) >= 500)

    def perform(step: Step) -> Reply | None:
        engine = started[step["engine"]]
        if step["kind"] == "Request":
            return send_step(engine._server, step, is_failure)
        options = dict(step["options"])
        if load := options.pop("load", None):
            assert_no_leak(engine, Load(**load | {"rate": float(load["rate"])}), **options)
        else:
            assert_memory_released(engine, **options)
        return None

    # The trial sends probes of its own.
    own_steps = tuple(step for step in scenario.steps if step.number)
    play_scenario(replace(scenario, steps=own_steps).to_json(), launch, perform)
