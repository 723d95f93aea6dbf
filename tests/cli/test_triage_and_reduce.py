"""`vllm-repro triage` and `reduce` as a user runs them, with the stand-in engine."""

import contextlib
import json
import signal
import subprocess
import sys

import pytest
import typer

from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.cli.triage import triage
from pytest_vllm_repro.support.errors import BadInput
from tests.logs import samples

COMMAND = [sys.executable, "-m", "pytest_vllm_repro.cli.main"]
CASE = """
import pytest
from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(id="toy", title="A toy", url="", symptom=Crash("KeyError", match="layers"))

@pytest.mark.gpu(cpu=True)
@pytest.mark.bug(BUG)
def test_toy(vllm_serve):
    engine = vllm_serve(models.llama(num_hidden_layers=2), "--max-model-len", "64", env={"STANDIN_START": %r})
    engine.complete("fine")
    engine.complete("crash", seed=3)
"""


@pytest.fixture
def vllm_repro(tmp_path, own_host, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:hypothesispytest -p no:anyio")
    return lambda *words, text=None: subprocess.run(
        [*COMMAND, *words], input=text, capture_output=True, text=True
    )


def test_a_known_bug_is_named_with_its_fix_and_workarounds(vllm_repro):
    done = vllm_repro("triage", "-", "--new-case", "cases/test_mine.py", text=samples.RAY_KEY_ERROR)
    assert done.returncode == 0, done.stderr
    for expected in (
        "Root cause: KeyError: 'model.layers.2",
        "start-up",
        "0.19.0",
        "--tensor-parallel-size=2",
    ):
        assert expected in done.stdout
    for expected in ("Known bug: ray-pp-layer-keyerror", "global_rank", "Fixed in:   0.21.0", "Workaround:"):
        assert expected in done.stdout
    assert "Wrote cases/test_mine.py" in done.stderr


def test_json_keeps_generic_matches_and_secrets_out(tmp_path, capsys):
    error = "RuntimeError: CUDA error: an illegal memory access was encountered"
    log = tmp_path / "log"
    log.write_text(samples.BANNER.replace("'port': 8001", "'api_key': ['hunter22']") + error)
    triage(str(log), as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["cause"]["exception"], report["version"], report["cases"]) == (
        "RuntimeError",
        "0.19.0",
        [],
    )
    assert {"mtp-flashinfer-illegal-access", "stop-token-out-of-vocab"} <= set(report["possible_cases"])
    assert report["options"]["api_key"] == "REDACTED"


@pytest.mark.parametrize(
    ("frame", "message", "sure"),
    [
        ("propose", "BatchPrefillWithPagedKVCache failed: an illegal memory access", ["mtp"]),
        ("propose", "CUDA error: an illegal memory access was encountered", []),
        ("compile_grammar", "[08:17:22] /cpp/json_schema_converter.cc:2932: items must be", ["grammar"]),
        ("compile_grammar", "can't start new thread", []),
    ],
)
def test_the_right_frame_alone_is_no_sure_match(frame, message, sure, tmp_path, capsys):
    (tmp_path / "log").write_text(
        f'Traceback (most recent call last):\n  File "/vllm/v1/engine/core.py", line 1, in {frame}\n'
        f"RuntimeError: {message}\n"
    )
    triage(str(tmp_path / "log"), as_json=True)
    assert [case.partition("-")[0] for case in json.loads(capsys.readouterr().out)["cases"]] == sure


def test_aftermath_is_answered_with_the_log_to_fetch(tmp_path, capsys):
    (tmp_path / "log").write_text(samples.PRODUCER_DIED.replace("terminated", "\x1b]0;title\x07"))
    triage(str(tmp_path / "log"))
    printed = capsys.readouterr().out
    assert printed.startswith("The cause is not in this text.")
    assert "the cause is in the producer's log" in " ".join(printed.split())
    assert "Possible match: disagg-prefill-producer-dies" in printed
    assert "\x1b" not in printed


def test_bad_options_name_the_fix(tmp_path):
    with pytest.raises(BadInput, match="need --reproduce"):
        triage("-", vllm="0.19.0")
    (tmp_path / "test_mine.py").write_text("mine")
    for name, fix in {"test_mine.py": "the file exists", "case.py": "test_NAME.py"}.items():
        with pytest.raises(BadInput, match=fix):
            triage("-", new_case=tmp_path / name)


@pytest.mark.parametrize("words", [["log"], ["--json", "log"], ["gone"]])
def test_the_quick_start_answers_as_the_full_command_does(vllm_repro, tmp_path, words):
    (tmp_path / "log").write_text(samples.RAY_KEY_ERROR)
    full = vllm_repro("triage", *words)
    script = "import sys, pytest_vllm_repro.cli as cli; cli.start(); assert 'typer' not in sys.modules"
    quick = subprocess.run([sys.executable, "-c", script, "triage", *words], capture_output=True, text=True)
    assert (quick.returncode, quick.stdout, quick.stderr) == (full.returncode, full.stdout, full.stderr)


@pytest.mark.parametrize(("message", "verdict"), [("block 9 is torn", "reproduced"), ("no block", "failed")])
def test_reproduce_confirms_only_the_logs_own_crash(
    vllm_repro, standin, tmp_path, monkeypatch, capsys, message, verdict
):
    monkeypatch.setattr("pytest_vllm_repro.triage.setting.list_releases", lambda spec: [])
    monkeypatch.setenv("STANDIN_START", f"crash:ValueError:{message}")
    (tmp_path / "log").write_text(
        "non-default args: {'seed': 3}\nResolved architecture: LlamaForCausalLM\nValueError: block 7 is torn"
    )
    with contextlib.nullcontext() if verdict == "reproduced" else pytest.raises(typer.Exit):
        triage("log", reproduce=True, vllm=str(standin()), as_json=True)
    found = json.loads(capsys.readouterr().out)["reproduction"]
    assert (found["verdict"], found["simulated"], found["newest"]) == (verdict, False, None)
    assert ("seed=3" in (tmp_path / found["case"]).read_text()) == (verdict == "failed")


def test_reproduce_runs_the_case_on_the_newest_release(vllm_repro, standin, tmp_path, monkeypatch, capsys):
    build = str(standin())
    monkeypatch.setattr("pytest_vllm_repro.triage.setting.list_releases", lambda spec: [parse_spec(build)])
    monkeypatch.setenv("STANDIN_START", "crash:ValueError:torn")
    (tmp_path / "log").write_text("Resolved architecture: LlamaForCausalLM\nValueError: torn")
    triage("log", reproduce=True, vllm=build, budget=0)
    assert "still has it" in capsys.readouterr().out
    assert "`ValueError: torn`" in (tmp_path / "reproduced/comment.md").read_text()
    assert len(list(tmp_path.glob("reproduced/results/*/results.jsonl"))) == 2


def test_reduce_leaves_the_one_request_that_matters(vllm_repro, standin, tmp_path):
    (tmp_path / "test_toy.py").write_text(CASE.replace(', env={"STANDIN_START": %r}', ""))
    done = vllm_repro("reduce", "test_toy.py", f"--vllm={standin()}", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["necessary"], report["confirmed"]) == (["request 2"], True)
    assert report["dropped"] == ["1 of 2 requests", "--max-model-len 64", "seed in request 2"]
    source = (tmp_path / report["case"]).read_text()
    assert 'vllm_serve(models.llama(num_hidden_layers=2))\n    reply = engine.complete("crash")\n' in source
    assert '"fine"' not in (tmp_path / report["repro"]).read_text()


def test_a_spent_budget_still_gives_a_confirmed_case(vllm_repro, standin, tmp_path):
    (tmp_path / "test_toy.py").write_text(CASE % "sleep:1;crash")
    done = vllm_repro("reduce", "test_toy.py", f"--vllm={standin()}", "--budget=1")
    assert done.returncode == 0, done.stderr
    for expected in ("STANDIN_START (not tried)", "The budget ran out", "Confirmed by a fresh run"):
        assert expected in done.stdout


def test_an_interrupted_reduction_keeps_its_best_case(vllm_repro, standin, tmp_path):
    (tmp_path / "test_toy.py").write_text(CASE % "crash")
    command = [*COMMAND, "reduce", "test_toy.py", f"--vllm={standin()}", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("3. without --max-model-len 64: reproduced"))
        process.send_signal(signal.SIGTERM)
        report = json.loads(process.communicate()[0])
    assert (process.returncode, report["ending"], report["confirmed"]) == (1, "interrupted", False)
    assert "STANDIN_START" in (tmp_path / report["case"]).read_text()
    assert (tmp_path / report["repro"]).is_file()


@pytest.mark.parametrize(
    "hook",
    [
        "shutil.copytree = lambda *args, copy=shutil.copytree, **options: (stop(), copy(*args, **options))",
        "os.register_at_fork(after_in_parent=stop)",  # Python discards what a fork hook raises.
    ],
    ids=["while saving", "while starting pytest"],
)
def test_an_interruption_at_the_worst_moment_loses_nothing(vllm_repro, standin, tmp_path, hook):
    (tmp_path / "test_toy.py").write_text(CASE % "crash")
    script = f"""
import os, runpy, shutil, signal
def stop():
    if os.path.exists("reduced-toy/test_toy_reduced.py"):
        signal.raise_signal(signal.SIGTERM)
{hook}
runpy.run_module({COMMAND[-1]!r}, run_name="__main__")
"""
    command = [sys.executable, "-c", script, "reduce", "test_toy.py", f"--vllm={standin()}", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert report["ending"] == "interrupted", done.stderr
    assert (tmp_path / "reduced-toy/engine-1/model/config.json").is_file()
    source = (tmp_path / report["case"]).read_text()
    assert ("--max-model-len 64" in report["dropped"]) == ("--max-model-len" not in source)


def test_a_test_that_does_not_reproduce_is_not_reduced(vllm_repro, standin, tmp_path):
    (tmp_path / "test_toy.py").write_text(CASE % "crash:ValueError:another bug")
    done = vllm_repro("reduce", "test_toy.py", f"--vllm={standin()}")
    assert done.returncode == 1
    assert "is failed on this build (ValueError: another bug)" in done.stderr
    assert not list(tmp_path.glob("reduced-*"))


@pytest.mark.parametrize(
    ("symptom", "body", "necessary"),
    [
        (
            'Crash("KeyError")',
            'threading.Timer(0.1, engine.complete, ["alone"]).start(); engine.complete("alone")',
            ["request 1", "request 2", "the requests' pauses and overlap"],
        ),
        ("Garbage()", 'assert_no_garbage(engine.complete("answer-below:9:!!!!!!!!!!!!!"))', ["request 1"]),
        (
            "HttpError(500)",
            "list(openai.OpenAI(base_url=engine.url, api_key=KEY).completions.create("
            'model="m", prompt="events:1;status:500", stream=True))',
            ["request 1"],
        ),
    ],
    ids=["overlap", "garbage", "own client"],
)
def test_reduce_takes_whatever_replays(vllm_repro, standin, tmp_path, symptom, body, necessary):
    (tmp_path / "test_toy.py").write_text(f"""
import {"openai" if "openai" in body else "threading"}, pytest
from pytest_vllm_repro import *
KEY = "hunter2-key-value"

@pytest.mark.bug(Bug(id="toy", title="t", url="u", symptom={symptom}))
def test_toy(vllm_serve):
    engine = vllm_serve(models.llama(), api_key=KEY)
    {body}
""")
    done = vllm_repro("reduce", "test_toy.py", f"--vllm={standin()}", "--json")
    assert done.returncode == 0, done.stderr + done.stdout
    report = json.loads(done.stdout)
    assert report["necessary"] == necessary
    assert "hunter2" not in (tmp_path / report["case"]).read_text()
