"""The command's own logic, on the stand-in engine. benchmarks/qualify.py runs it on real vLLM."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.standin import make_build

FLAG = "--disable-custom-all-reduce"


@pytest.fixture
def command(tmp_path, own_host):
    def run(*words):
        return subprocess.run(
            [sys.executable, "-m", "pytest_vllm_repro.cli.main", *map(str, words)],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )

    return run


@pytest.fixture
def qualify(command, standin, tmp_path):
    def run(to, *options, before=""):
        line = f"{before} vllm serve {tmp_path} {FLAG} --api-key s3cret-key"
        quick = ["--no-known-bugs", "--speed-seconds=0", "--vllm-cold"]
        return command("qualify", line, "--from", standin(), "--to", to, *quick, *options)

    return run


def test_a_removed_flag_and_a_crash_are_both_found_and_bisected(qualify, command, tmp_path):
    new = make_build(tmp_path / "new", "0.20.0+cpu")
    [main] = new.rglob("cli/main.py")
    source = main.read_text().replace(f'"{FLAG[2:]}", ', "")
    main.write_text(
        source.replace(
            "    name, *values =", '    action = action.replace("boom", "crash")\n    name, *values ='
        )
    )
    (tmp_path / "own.jsonl").write_text(json.dumps({"url": "/v1/completions", "body": {"prompt": "boom"}}))
    ran = qualify(new, "--json", "--requests=own.jsonl", "--save=kept", "-o", "report.md", "-o", "page.html")
    answer = json.loads(ran.stdout)
    assert (ran.returncode, answer["safe"]) == (1, False)
    flag, crash = answer["differences"]
    assert FLAG in flag["summary"]
    assert (crash["kind"], crash["checks"]) == ("crash", ["request_1"])
    assert (tmp_path / "report.md").read_text().startswith("**NOT SAFE")
    assert "request_1" in (tmp_path / "page.html").read_text()
    written = [path for path in tmp_path.rglob("*") if path.is_file() and not path.is_relative_to(new)]
    assert not any(b"s3cret" in path.read_bytes() for path in written)
    bisected = command(*shlex.split(crash["bisect"])[1:], "--vllm-cold")
    assert bisected.returncode == 0, bisected.stderr
    assert "KeyError" in bisected.stdout


def test_a_removed_entry_module_is_found(command, tmp_path):
    old, new = (make_build(tmp_path / name, "0.20.0+cpu") for name in ("old", "new"))
    [package] = old.rglob("vllm/entrypoints")
    (package / "openai").mkdir(exist_ok=True)
    (package / "openai" / "api_server.py").touch()
    line = f"python3 -m vllm.entrypoints.openai.api_server --model {tmp_path}"
    quick = ["--no-known-bugs", "--speed-seconds=0", "--vllm-cold", "--json"]
    answer = json.loads(command("qualify", line, "--from", old, "--to", new, *quick).stdout)
    assert (answer["safe"], [found["kind"] for found in answer["differences"]]) == (False, ["command"])


def test_a_reference_that_does_not_start_is_no_fair_trial(qualify, standin):
    ran = qualify(standin(), "--json", before="STANDIN_START=crash")
    assert (ran.returncode, json.loads(ran.stdout)["safe"]) == (1, None)


def test_a_crash_of_the_reference_is_not_this_builds(run_cases, standin):
    ran = run_cases(
        f"""
        from pytest_vllm_repro import assert_same_reply

        @pytest.mark.parametrize("prompt", ["fine", "status:500", "crash-below:0.20"])
        def test_same(vllm_compare, prompt):
            builds = vllm_compare({str(standin())!r}, MODEL)
            expected = builds.reference.complete(prompt.replace("status:500", "fine"))
            assert_same_reply(builds.engine.complete(prompt), expected)
        """,
        builds=["0.21.0+cpu"],
    )
    assert [(record["verdict"], record["fault"]) for record in ran.records] == [
        ("clean", None),
        ("failed", "changed"),
        ("blocked", "interference"),
    ]


def test_a_crash_of_the_new_build_is_not_safe_though_the_old_one_crashes_too(qualify, standin, tmp_path):
    (tmp_path / "own.jsonl").write_text(json.dumps({"url": "/v1/completions", "body": {"prompt": "crash"}}))
    answer = json.loads(qualify(standin(), "--json", "--requests=own.jsonl", "--vllm-warm").stdout)
    assert (answer["safe"], [difference["kind"] for difference in answer["differences"]]) == (
        False,
        ["crash"],
    )
    records = [json.loads(line) for file in tmp_path.rglob("results.jsonl") for line in file.open()]
    assert {record["start"] for record in records} == {"cold"}


def test_a_crash_where_the_old_build_gives_an_error_is_no_shared_error(command, standin, tmp_path):
    body = {"prompt": "crash-below:0.21;status:500"}
    (tmp_path / "own.jsonl").write_text(json.dumps({"url": "/v1/completions", "body": body}))
    options = [f"--from={standin('0.25.1+cpu')}", f"--to={standin('0.19.0+cpu')}", "--requests=own.jsonl"]
    said = command(
        "qualify", f"vllm serve {tmp_path}", *options, "--no-known-bugs", "--speed-seconds=0"
    ).stdout
    assert (said.startswith("NOT SAFE"), "died" in said, "both builds answer" in said) == (True, True, False)


DIES_BETWEEN_CHECKS = """
import time
from contextlib import suppress
from pytest_vllm_repro.cli.main import main
from pytest_vllm_repro.qualify.side import Side

def check(side, name, body, check=Side.check):
    judged = check(side, name, body)
    if name == "embeddings" and side.settings.run_id.endswith("new"):
        with suppress(Exception):
            side.contender.engine().complete("crash")
        while not side.contender.engines.fault():
            time.sleep(0.05)
    return judged

Side.check = check
main()
"""


def test_a_death_between_two_checks_is_not_safe(standin, tmp_path, own_host):
    words = ["qualify", f"vllm serve {tmp_path}", f"--from={standin()}", f"--to={standin()}", "--json"]
    words += ["--no-known-bugs", "--speed-seconds=0"]
    done = subprocess.run(
        [sys.executable, "-c", DIES_BETWEEN_CHECKS, *words], cwd=tmp_path, stdout=subprocess.PIPE, timeout=300
    )
    answer = json.loads(done.stdout)
    assert (answer["safe"], [(found["kind"], found["checks"]) for found in answer["differences"]]) == (
        False,
        [("crash", ["long_prompt"])],
    )
