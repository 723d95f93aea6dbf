"""What the release at commit 4c148b6 offered and wrote still works.

That release's own code made everything in `written/`, with the stand-in engine.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.catalogue.pytest_runs import run_tests
from pytest_vllm_repro.hunt.findings import HuntFolder, finding_id
from pytest_vllm_repro.hunt.session import HuntProgress
from pytest_vllm_repro.records.store import read_records
from pytest_vllm_repro.reduce.parts import reducible
from pytest_vllm_repro.scenario.scenario import read_scenario, scenario_from_json
from pytest_vllm_repro.trial.pools.host import HostPool
from pytest_vllm_repro.trial.scenario_body import run_scenario
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.verdict.describing import symptom_for
from pytest_vllm_repro.verdict.same_failure import failure_signature
from tests.released.surface import surface
from tests.standin import COMMAND

WRITTEN = Path(__file__).with_name("written")
[RUN] = WRITTEN.glob("results/*")
RECORDS = {
    record["test"].partition("::")[2]: record
    for record in map(json.loads, (RUN / "results.jsonl").read_text().splitlines())
}


@pytest.fixture
def play(standin, own_host, tmp_path):
    def on(scenario, version="0.19.0+cpu"):
        build = ensure_build(parse_spec(str(standin(version))), print)
        return run_scenario(scenario, build, HostPool(print, None, None), Settings(tmp_path / version))

    return on


def test_every_name_and_option_is_still_there():
    assert set((WRITTEN / "surface.txt").read_text().splitlines()) - set(surface()) == set()


def test_its_results_open_whole():
    warnings = []
    stored = [entry.record for entry in read_records([WRITTEN / "results"], warnings.append)]
    assert (stored, warnings) == (list(RECORDS.values()), [])


@pytest.mark.parametrize("test", ["test_server", "test_script"])
def test_its_scenarios_fail_as_recorded_and_pass_after_the_fix(play, test):
    scenario = read_scenario(RUN / RECORDS[test]["evidence"])
    assert failure_signature(play(scenario).record) == failure_signature(RECORDS[test])
    assert play(scenario, "0.25.1+cpu").record["verdict"] == "clean"


def test_its_pair_is_still_a_pair():
    scenario = read_scenario(RUN / RECORDS["test_pair"]["evidence"])
    assert scenario.pairs == [("producer", "consumer")]
    assert reducible(scenario).launch.flags == {"seed": 7}


def test_its_hunt_lists_the_same_findings_and_can_go_on(play, standin, tmp_path):
    folder = HuntFolder(shutil.copytree(WRITTEN / "hunt", tmp_path / "hunt"))
    listing = [*COMMAND, "hunt", "--json", "--budget=0", "--out=hunt"]
    now = json.loads(subprocess.run(listing, cwd=tmp_path, capture_output=True, text=True).stdout)
    then = json.loads((WRITTEN / "hunt.json").read_text())
    for old, new in zip(then["findings"], now["findings"], strict=True):
        assert old.items() <= new.items()
    [progress] = folder.path.glob("progress/*")
    assert folder.read(progress, HuntProgress).fields_tried == now["covered"][0]["fields_tried"] > 0

    # A resumed hunt must not take a finding for a new one.
    crash, _ = findings = folder.findings()
    fault = play(scenario_from_json(crash.scenario, {})).judgement.fault
    assert finding_id(fault, symptom_for(fault)) == crash.id
    cases = [str(folder.case_of(finding)) for finding in findings]
    records = run_tests(cases, [str(standin())], results=tmp_path / "results")
    assert [record["verdict"] for record in records] == ["reproduced"] * 2
