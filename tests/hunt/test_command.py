"""`vllm-repro hunt` as a user runs it, with the stand-in engine and the two bugs that it has."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_vllm_repro.catalogue.pytest_runs import run_tests
from pytest_vllm_repro.hunt.coverage import Coverage
from pytest_vllm_repro.hunt.findings import Finding, HuntFolder

COMMAND = [sys.executable, "-m", "pytest_vllm_repro.cli.main", "hunt", "--json"]


@pytest.fixture(autouse=True)
def folder(tmp_path, own_host, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:hypothesispytest -p no:anyio")


def hunt_until(words, *options):
    """Presses Ctrl-C at the first line of progress that holds `words`."""
    with subprocess.Popen(
        [*COMMAND, "--budget=300", *options], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        said = ""
        while (line := process.stderr.readline()) and words not in line:
            said += line
        process.send_signal(signal.SIGINT)
        output, rest = process.communicate()
    assert process.returncode == 130, said + rest
    return json.loads(output), said + line + rest


def only_list(*options):
    return subprocess.run([*COMMAND, "--budget=0", *options], capture_output=True, text=True)


def test_an_interrupted_hunt_resumes_and_its_cases_reproduce(standin, tmp_path):
    build = f"--vllm={standin()}"
    answer, _ = hunt_until("KeyError", build)
    assert "found" in [finding["state"] for finding in answer["left_out"]]

    answer, said = hunt_until("round ", build)
    crash, error = answer["findings"]
    assert (crash["cause"]["exception"], error["kind"], answer["left_out"]) == ("KeyError", "http", [])
    assert "privately" in said
    assert 0 < answer["covered"][0]["fields_tried"] == answer["covered"][0]["fields"]
    assert '"best_of": -1' in Path(crash["case"]).read_text()
    assert "KeyError" in Path(crash["case"]).with_name("report.md").read_text()
    records = run_tests([crash["case"]], [str(standin()), str(standin("0.21.0+cpu"))], results=tmp_path / "r")
    assert [record["verdict"] for record in records] == ["reproduced", "clean"]

    merged = only_list("--out=merged", "--merge=findings")
    assert merged.returncode == 1
    assert [finding["id"] for finding in json.loads(merged.stdout)["findings"]] == [crash["id"], error["id"]]


def test_since_keeps_only_what_the_older_build_lacks(standin):
    answer, _ = hunt_until("round ", f"--vllm={standin()}", f"--since={standin('0.21.0+cpu')}")
    assert [finding["kind"] for finding in answer["findings"]] == ["crash"]
    assert [finding["state"] for finding in answer["left_out"]] == ["in the older build"]


@pytest.mark.parametrize("content", ["", "{", '{"id": "../outside"}'])
def test_a_damaged_finding_is_named(content, tmp_path):
    (tmp_path / "other/crash-1").mkdir(parents=True)
    (tmp_path / "other/crash-1/finding.json").write_text(content)
    done = only_list("--merge=other")
    assert (done.returncode, done.stdout) == (2, "")
    assert "cannot read other/crash-1/finding.json" in done.stderr


def test_a_hunt_that_tried_nothing_gives_no_all_clear(standin, monkeypatch):
    monkeypatch.setenv("STANDIN_START", "sleep:60")
    done = subprocess.run(
        [*COMMAND[:-1], "--budget=1", f"--vllm={standin()}"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.startswith("NO FAIR TRIAL")) == (1, True), done.stderr
    assert "0 findings" not in done.stdout
    assert (only_list().returncode, json.loads(only_list().stdout)["fair"]) == (1, False)


def test_a_folder_that_kept_only_its_progress_counts_as_tried(tmp_path):
    (tmp_path / "other/progress").mkdir(parents=True)
    (tmp_path / "other/progress/seed-0-a.json").write_text('{"round": 1, "fields_tried": 40}')
    done = only_list("--merge=other")
    assert (done.returncode, json.loads(done.stdout)["covered"][0]["requests"]) == (0, 40)


def test_merging_a_folder_without_a_hunt_is_refused():
    done = only_list("--merge=nowhere")
    assert (done.returncode, "nowhere holds no hunt" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("kind", "unexplained", "status"), [("http", {}, 0), ("crash", {}, 1), ("http", {"it died": 1}, 1)]
)
def test_a_death_without_a_case_gives_no_all_clear(tmp_path, kind, unexplained, status):
    folder = HuntFolder(tmp_path / "findings")
    folder.write(Path("coverage/seed-0-a.json"), Coverage(requests=9, avoided=3, unexplained=unexplained))
    folder.save(
        Finding(f"{kind}-00000000", "not repeated", "s", kind, None, "b", "cpu", 0, {}, {"steps": []})
    )
    done = subprocess.run([*COMMAND[:-1], "--budget=0"], capture_output=True, text=True)
    assert (done.returncode, "earlier death: 3 draws" in done.stdout) == (status, True), done.stderr
