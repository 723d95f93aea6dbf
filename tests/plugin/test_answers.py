"""Wrong answers from a live engine, and the requests that ask for them, on the stand-in engine."""

import json
from pathlib import Path

import pytest

from pytest_vllm_repro import WrongAnswer
from pytest_vllm_repro.support.errors import BadInput
from tests.standin import COMMAND, PREAMBLE, replay, with_httpx

OLD, NEW = "0.19.0+cpu", "0.25.1+cpu"
WRONG = """
from pytest_vllm_repro import WrongAnswer

WRONG = Bug(id="wrong", title="The text is wrong", symptom=WrongAnswer(match="wrong text"))
"""


@pytest.mark.parametrize("given", [{}, {"match": ""}, {"match": ".*"}, {"match": "("}])
def test_a_symptom_that_takes_every_assertion_is_refused(given):
    with pytest.raises(BadInput):
        WrongAnswer(**given)


def test_only_the_named_assertion_about_a_live_engine_is_the_bug(run_cases):
    ran = run_cases(
        WRONG
        + """
pytestmark = [pytest.mark.bug(WRONG), pytest.mark.vllm(MODEL)]

def test_wrong(vllm_engine):
    assert vllm_engine.complete("answer-below:1:no").json()["choices"][0]["text"] == "ok", "wrong text"

def test_right(vllm_engine):
    assert vllm_engine.complete("fine").json()["choices"][0]["text"] == "ok", "wrong text"

def test_without_a_message(vllm_engine):
    assert vllm_engine.complete("answer-below:1:wrong text").json()["choices"][0]["text"] == "ok"

def test_words_only_in_the_operands(vllm_engine):
    assert vllm_engine.complete("answer-below:1:wrong text").json()["choices"][0]["text"] == "ok", "other"

def test_not_an_assertion(vllm_engine):
    raise ValueError("wrong text")

def test_error_reply(vllm_engine):
    reply = vllm_engine.complete("status:500")
    assert "ok" in reply.text, "wrong text"

def test_error_event(vllm_engine):
    stream = vllm_engine.stream("events:1;status:500")
    assert stream.finish_reasons, "wrong text"

def test_engine_no_longer_generates(vllm_engine):
    assert not vllm_engine.complete("mute").is_success, "wrong text"

def test_no_engine(vllm_build):
    assert False, "wrong text"
"""
    )
    assert {name for name, verdict in ran.verdicts.items() if verdict != "failed"} == {
        "test_wrong",
        "test_right",
        "test_without_a_message",
    }
    assert ran["test_wrong"]["verdict"] == ran["test_without_a_message"]["verdict"] == "reproduced"
    assert ran["test_right"]["verdict"] == "clean"
    assert ran["test_wrong"]["reason"] == "AssertionError: wrong text"
    assert ran["test_wrong"]["bug"]["url"] == ""
    assert ran["test_error_reply"]["fault"] == ran["test_error_event"]["fault"] == "http"


def test_streams_and_other_requests_reach_the_engine(run_cases):
    ran = run_cases("""
        pytestmark = pytest.mark.vllm(MODEL, api_key="sesame-sesame")

        def test_requests(vllm_engine):
            assert "generation_tokens_total" in vllm_engine.get("/metrics").text
            assert vllm_engine.embed("text").request.url.path == "/v1/embeddings"
            whole = vllm_engine.stream("events:3")
            assert (whole.answer, len(whole.events), whole.done, whole.error) == ("error" * 3, 3, False, None)
            assert len(vllm_engine.stream("events:100", leave_after=2).events) == 2
            reply = vllm_engine.openai.completions.with_raw_response.create(model="any", prompt="fine")
            assert reply.status_code == 200

        def test_leaving_hangs_up(vllm_engine):
            vllm_engine.complete("fragile")
            vllm_engine.stream("events:100", leave_after=1)
            vllm_engine.complete("sleep:1")
    """)
    assert ran.verdicts == {"test_requests": "clean", "test_leaving_hangs_up": "failed"}
    assert ran["test_leaving_hangs_up"]["fault"] == "crash"


def test_repro_script_runs_the_assertion_or_says_that_it_cannot(run_cases, standin):
    ran = run_cases(
        WRONG
        + """
pytestmark = pytest.mark.bug(WRONG)

@pytest.mark.parametrize("text", ["wrong text"])
def test_plain(vllm_serve, text):
    engine = vllm_serve(models.llama())
    assert engine.complete(f"answer-below:0.21:{text}").json()["choices"][0]["text"] == "ok"

def test_needs_pytest(vllm_serve):
    tokens = vllm_serve(MODEL).complete("fine").json()["usage"]["completion_tokens"]
    assert tokens == pytest.approx(3), "wrong text"

def test_needs_a_fixture(vllm_serve, tmp_path):
    assert vllm_serve(MODEL).complete("fine").text == tmp_path.name, "wrong text"
"""
    )
    assert set(ran.verdicts.values()) == {"reproduced"}
    plain = ran.evidence("test_plain[wrong text]")
    assert "tmp_path" not in (plain / "replay" / "test.py").read_text()
    assert [replay(plain, with_httpx(standin, version)).returncode for version in (OLD, NEW)] == [1, 0]
    for name, lack in (("test_needs_pytest", "pytest.approx"), ("test_needs_a_fixture", "tmp_path")):
        replayed = replay(ran.evidence(name), with_httpx(standin, OLD))
        assert (replayed.returncode, lack in replayed.stdout) == (2, True), replayed.stdout


def test_code_that_handles_a_secret_stays_out_of_the_evidence(run_cases, standin):
    ran = run_cases(
        WRONG
        + """
@pytest.mark.bug(WRONG)
def test_keyed(vllm_serve):
    engine = vllm_serve(MODEL, api_key="sesame-" + "in-two-pieces")
    assert engine.complete("answer-below:0.21:no").json()["choices"][0]["text"] == "ok", "wrong text"
"""
    )
    evidence = ran.evidence("test_keyed")
    files = (path for path in evidence.rglob("*") if path.is_file())
    assert [path.name for path in files if b"in-two-pieces" in path.read_bytes()] == []
    replayed = replay(evidence, with_httpx(standin, OLD))
    assert (replayed.returncode, "handles a secret" in replayed.stdout) == (2, True), replayed.stdout


def test_reduce_keeps_the_code_and_what_makes_the_answer_wrong(pytester, standin, own_host):
    case = """
@pytest.mark.bug(WRONG)
def test_wrong(vllm_serve):
    engine = vllm_serve(MODEL, seed=7, env={"STANDIN_PROBE": "show:HOME"})
    engine.complete("Hello")
    text = engine.complete("answer-below:0.21:no").json()["choices"][0]["text"]
    assert text == "ok" and "HOME=" in engine.log, "wrong text"
"""
    path = pytester.makepyfile(test_case=PREAMBLE + WRONG + case)
    builds = [f"--vllm={standin(OLD)}", f"--fixed={standin(NEW)}"]
    unchecked = pytester.run(*COMMAND, "reduce", path, builds[0])
    assert (unchecked.ret, "lacks the bug with --fixed" in unchecked.stderr.str()) == (2, True)
    result = pytester.run(*COMMAND, "reduce", path, *builds, "--cold", "--json")
    answer = json.loads(result.stdout.str())
    assert answer["confirmed"]
    assert (answer["dropped"], answer["necessary"]) == (["--seed"], ["STANDIN_PROBE"])
    assert '"wrong text"' in Path(answer["case"]).read_text()
