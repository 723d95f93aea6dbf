"""Runs a stored scenario as the body of a test."""

import os
from dataclasses import replace

import httpx

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.checks.garbage import assert_no_garbage
from pytest_vllm_repro.checks.leak import assert_memory_released, assert_no_leak
from pytest_vllm_repro.checks.load import Load
from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.engine.programs import program_of
from pytest_vllm_repro.guest.replay import player
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.scenario.given_files import with_texts
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import Scenario, write_files
from pytest_vllm_repro.scenario.sizes import device_count
from pytest_vllm_repro.support.redact import REDACTED
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.plan import Plan, Role, Target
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
    """The evidence goes under `settings.run_folder`. Of `needs`, the scenario decides the count."""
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


def _replay(scenario: Scenario, trial_engines: TrialEngines, refusals: list[int]) -> None:
    folder = trial_engines.launcher.folder
    write_files(folder, scenario.files)
    engines: dict[str, Engine] = {}
    for name, stored in scenario.engines.items():
        launch = Launch.from_json(
            with_texts(stored.inlined().to_json(), lambda text: text.replace(player.EVIDENCE, str(folder)))
        )
        env = {
            key: os.environ.get(key, value) if value == REDACTED else value
            for key, value in launch.env.items()
        }
        launch = replace(launch, env=env)
        launch.learn_secrets()
        cluster = trial_engines.cluster(scenario.ray_nodes[name]) if name in scenario.ray_nodes else None
        engines[name] = trial_engines.serve(program_of(launch, scenario.start_of(name)), cluster, name)

    def perform(step: player.Step) -> player.Reply | None:
        engine = engines[step["engine"]]
        if step["kind"] == "Check":
            options = dict(step["options"])
            if load := options.pop("load", None):
                assert_no_leak(engine, Load(**load | {"rate": float(load["rate"])}), **options)
            else:
                assert_memory_released(engine, **options)
            return None
        client = engine._server.client
        reply = player.send(
            step, player.Address(client.public_ports[0], engine.model, client.headers), folder
        )
        engine._server.raise_any_fault()
        request = httpx.Request(step["method"], engine.url + step["path"])
        response = httpx.Response(reply.status or 0, text=reply.text, request=request)
        was_accepted = step["status"] == reply.status and not step["blamed"]
        if not was_accepted and (reply.status in refusals if refusals else response.is_server_error):
            # For an error event this is how the openai client raises it: with the request, and no response.
            raise (
                httpx.RequestError(reply.text, request=request)
                if reply.in_stream
                else httpx.HTTPStatusError(reply.text, request=request, response=response)
            )
        if step["checks_garbage"] and response.is_success:
            assert_no_garbage(response)
        return reply

    # The trial sends probes of its own.
    player.play([step for step in scenario.to_json()["steps"] if step["number"]], perform)
