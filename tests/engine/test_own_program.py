"""A server that is not vLLM gets the same watches, checks and evidence. The build is only a stand-in."""

import json
import shutil

import pytest

from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.engine.executable import Executable
from pytest_vllm_repro.scenario.scenario import read_scenario
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.trial.pools.host import HostPool
from pytest_vllm_repro.trial.scenario_body import run_scenario
from pytest_vllm_repro.trial.settings import Settings
from tests.engine.tiny_gguf import write_gguf
from tests.standin import replay

LLAMA = """
import math, os, signal, psutil
from pytest_vllm_repro import Leak, Load, assert_memory_released, assert_no_leak

LOAD = Load(rate=math.inf, count=1, input_tokens=120, output_tokens=2)

def bug(id, symptom):
    return pytest.mark.bug(Bug(id=id, title=id, symptom=symptom))

@pytest.fixture
def llama(vllm_program):
    def start(*more, model="tiny.gguf", counters=("llamacpp:n_decode_total",)):
        return vllm_program(
            "llama-server", "--model", model, "--host", "127.0.0.1", "--port", "{port}", "--metrics",
            "--offline", "--threads", 1, "--parallel", 1, "--api-key", "open-sesame", *more,
            counters=counters, fatal="GGML_ASSERT|error loading model",
        )
    return start

def send(number):
    [server] = (child for child in psutil.Process().children(True) if child.name() == "llama-server")
    server.send_signal(number)

@bug("leak", Leak())
def test_without_a_prompt_cache(llama):
    engine = llama("--cache-ram", 0)
    # With weights of zero, the end token is as likely as any other.
    assert engine.complete("Hello", max_tokens=3, ignore_eos=True).json()["usage"]["completion_tokens"] == 3
    assert_no_leak(engine, LOAD)
    assert_memory_released(engine)

@bug("leak", Leak())
def test_with_the_default_prompt_cache(llama):
    assert_no_leak(llama(), LOAD)

@bug("hang", Hang())
@pytest.mark.parametrize("signs", [{}, {"counters": ()}], ids=["counted", "uncounted"])
def test_a_file_that_never_opens(llama, tmp_path, signs):
    os.mkfifo(tmp_path / "slot")
    llama("--slot-save-path", tmp_path, **signs).post("/slots/0?action=restore", json={"filename": "slot"})

@bug("segfault", Crash("SIGSEGV"))
def test_a_segfault(llama):
    llama()
    send(signal.SIGSEGV)

@bug("segfault", Crash("SIGSEGV"))
def test_a_kill_from_outside(llama):
    llama()
    send(signal.SIGKILL)

@bug("load", Crash(match="error loading model: .*not within the file"))
def test_a_cut_off_model(llama):
    llama(model="cut.gguf")

def test_no_such_program(vllm_program):
    vllm_program("llama-sever", "--port={port}")
"""


@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server on PATH")
def test_llama_server_is_judged_as_vllm_is(run_cases, pytester, standin, tmp_path):
    write_gguf(pytester.path / "tiny.gguf")
    (pytester.path / "cut.gguf").write_bytes((pytester.path / "tiny.gguf").read_bytes()[:-1000])
    ran = run_cases(LLAMA, "--vllm-hang-timeout=3")
    # On a busy host llama-server sometimes exits before its logging thread has written the cause.
    gave_cause = (
        "not within the file" in (ran.evidence("test_a_cut_off_model") / "program-1/engine.log").read_text()
    )
    assert ran.verdicts == {
        "test_without_a_prompt_cache": "clean",
        "test_with_the_default_prompt_cache": "reproduced",
        "test_a_file_that_never_opens[counted]": "reproduced",
        "test_a_file_that_never_opens[uncounted]": "blocked",
        "test_a_segfault": "reproduced",
        "test_a_kill_from_outside": "blocked",
        "test_a_cut_off_model": "reproduced" if gave_cause else "failed",
        "test_no_such_program": "blocked",
    }, ran.output
    assert ran["test_a_segfault"]["command"].startswith("llama-server --model tiny.gguf --host")
    assert "open-sesame" not in json.dumps(ran.records)

    # Its evidence replays with no pytest, and its scenario runs again, with the model's file gone.
    (pytester.path / "tiny.gguf").unlink()
    replayed = replay(ran.evidence("test_with_the_default_prompt_cache"), standin())
    assert (replayed.returncode, "Verdict: reproduced" in replayed.stdout) == (1, True), replayed
    scenario = read_scenario(ran.evidence("test_without_a_prompt_cache"))
    build = ensure_build(parse_spec(str(standin())), print)
    again = run_scenario(scenario, build, HostPool(print, None, None), Settings(tmp_path)).record
    assert (again["verdict"], again["command"].split()[0]) == ("clean", "llama-server"), again


@pytest.mark.parametrize(
    ("command", "signs", "advice"),
    [
        (["server --port {port}"], {}, "word by word"),
        (["server", "--port", 8000], {}, "where it takes its port"),
        (["server", "{port}"], {"health": "health"}, "such as '/health'"),
        (["server", "{port}"], {"probe": {"path": "/", "json": {}}}, "'body'"),
        (["server", "{port}"], {"counters": "tokens_total"}, "a list of names"),
        (["server", "{port}"], {"fatal": "("}, "regular expression"),
        (["server", "{port}"], {"fatal": "x|"}, "matches any log"),
    ],
)
def test_a_bad_description_says_what_to_change(command, signs, advice):
    with pytest.raises(BadInput, match=advice):
        Executable.given(*command, **signs)
