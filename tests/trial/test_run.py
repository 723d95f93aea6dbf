"""A scenario is stored with the evidence, and runs again with no pytest."""

import os
import subprocess
from dataclasses import replace

import pytest

from pytest_vllm_repro import Bug, Crash, HttpError, models
from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.guest.replay.player import OWN_MODEL
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import Request, Scenario, read_scenario
from pytest_vllm_repro.trial.pools.host import HostPool
from pytest_vllm_repro.trial.scenario_body import run_scenario
from pytest_vllm_repro.trial.settings import Settings

CRASH = Bug(id="crash", title="It dies", url="", symptom=Crash("KeyError", match="model.layers"))
REFUSAL = Bug(id="refusal", title="It refuses", url="", symptom=HttpError(400))


@pytest.fixture
def replay(standin, own_host, tmp_path):
    def on(scenario, bug=None, version="0.19.0+cpu"):
        build, settings = ensure_build(parse_spec(str(standin(version))), print), Settings(tmp_path)
        result = run_scenario(scenario, build, HostPool(print, None, None), settings, bug)
        return result.record, result.evidence

    return on


def asking(*prompts):
    steps = (
        Request(number, "/v1/completions", {"model": OWN_MODEL, "prompt": prompt})
        for number, prompt in enumerate(prompts, 1)
    )
    return Scenario({"engine-1": Launch(models.llama())}, tuple(steps))


@pytest.mark.parametrize(
    ("prompt", "bug", "verdict"),
    [
        ("crash", CRASH, "reproduced"),
        ("crash:ValueError:another", CRASH, "failed"),
        ("status:400", CRASH, "clean"),
        ("status:400", REFUSAL, "reproduced"),
        ("status:500", None, "failed"),
    ],
)
def test_only_the_bug_counts_as_the_bug(replay, prompt, bug, verdict):
    assert replay(asking("fine", prompt), bug)[0]["verdict"] == verdict


def test_a_tests_own_scenario_flips_with_the_build(run_cases, replay):
    ran = run_cases("""
        def test_one(vllm_serve):
            engine = vllm_serve(MODEL, "--seed", 3, api_key="hunter2-key-value")
            engine.complete("crash-below:0.21")
    """)
    scenario = read_scenario(ran.evidence("test_one"))
    assert scenario.launch.args == ("--seed", "3")
    verdicts = [replay(scenario, CRASH, version)[0]["verdict"] for version in ("0.19.0+cpu", "0.25.1+cpu")]
    assert verdicts == ["reproduced", "clean"]


def test_requests_that_overlapped_overlap_again(replay):
    scenario = asking("slow:1", "fine", "fine")
    times = [(0, 1), (0.1, 0.2), (1.5, 1.6)]
    steps = [replace(step, sent=a, ended=b) for step, (a, b) in zip(scenario.steps, times, strict=True)]
    _, evidence = replay(replace(scenario, steps=tuple(steps)))
    slow, during, after, probe = read_scenario(evidence).steps
    assert slow.sent < during.sent < slow.ended < after.sent - 0.4
    assert probe.number == 0


def test_a_payload_that_is_no_plain_json_keeps_its_bytes(replay, standin):
    twice, utf_16 = '{"prompt": "fine", "prompt": "fine"}', '{"prompt": "crash"}'.encode("utf-16")
    headers = {"content-type": "application/json"}
    steps = (
        Request(1, "/v1/completions", content=twice, headers=headers),
        Request(2, "/v1/completions", file="upload", headers=headers),
    )
    record, evidence = replay(replace(asking(), steps=steps, files={"upload": utf_16}), CRASH)
    stored = read_scenario(evidence)
    assert record["verdict"] == "reproduced"
    assert (stored.steps[0].content, stored.files[stored.steps[1].file]) == (twice, utf_16)
    env = {**os.environ, "PYTHON": f"{standin()}/bin/python"}
    assert (
        "KeyError" in subprocess.run([evidence / "repro.sh"], env=env, capture_output=True, text=True).stdout
    )
