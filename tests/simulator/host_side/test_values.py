"""A test that reads what the model computed skips where that is untrue, with no marker."""

import textwrap

READS = {
    "text": 'assert reply.json()["choices"][0]["text"]',
    "logprobs": 'assert reply.json()["choices"][0].get("logprobs") is None',
    "whole_replies": 'assert reply.json() == engine.complete("fine").json()',
    "copied": 'assert {**reply.json()["choices"][0]}',
    "dumped": "assert json.dumps(reply.json())",
    "raw": 'assert "ok" in reply.text',
    "failing": 'assert 1 / len(reply.json()["choices"][0]["text"][9:])',
    "streamed": 'assert engine.stream("events:1").answer',
    "events": 'assert engine.stream("events:1").choices[0]["text"]',
    "same_reply": "assert_same_reply(reply, reply)",
    "own_client": 'httpx.post(engine.url + "/v1/completions", json={"prompt": "a"}, trust_env=False)',
}
READS_NONE = {
    "status": "assert reply.status_code == 200, reply.text",
    "usage": 'assert reply.json()["usage"] == {"completion_tokens": 2}',
    "shape": 'assert len(reply.json()["choices"]) == 1',
    "refusal": 'assert "handled" in engine.complete("status:400").text',
    "tokens": 'assert engine.post("/tokenize", json={}).text',
    "stream_ends": 'assert not engine.stream("events:1").error',
    "same_shape": "assert_same_reply(reply, reply, values=False)",
    "load": "Load(rate=100, count=1, input_tokens=1, output_tokens=1).run(engine)",
}
SOURCE = """
import httpx, json
from pytest_vllm_repro import Load, WrongAnswer, assert_same_reply

pytestmark = pytest.mark.vllm(MODEL, env={"STANDIN_START": "report:unrun:marlin"})

@pytest.mark.bug(Bug(id="wrong", title="Wrong", symptom=WrongAnswer(match="wrong")))
def test_symptom(vllm_engine):
    pass
"""
TEST = """
def test_{}(vllm_engine):
    engine, reply = vllm_engine, vllm_engine.complete("fine")
    {}
"""


def test_reading_values_needs_true_ones(simulate):
    ran = simulate(SOURCE + "".join(TEST.format(*item) for item in (READS | READS_NONE).items()))
    expected = dict.fromkeys([*READS, "symptom"], "skipped") | dict.fromkeys(READS_NONE, "clean")
    assert ran.verdicts == {f"test_{name}": verdict for name, verdict in expected.items()}


def test_so_does_a_script_that_checks_or_prints_them(simulate, pytester):
    script = textwrap.dedent("""
        from vllm.entrypoints.cli.main import act
        act("report:unrun:marlin")
    """)
    pytester.makepyfile(quiet=script, checking=f"{script}assert 1")
    ran = simulate("""
        def test_runs(vllm_script):
            vllm_script("quiet.py")

        def test_checks(vllm_script):
            vllm_script("checking.py")

        def test_output(vllm_script):
            assert "nan" not in vllm_script("quiet.py").stdout
    """)
    assert ran.verdicts == {"test_runs": "clean", "test_checks": "skipped", "test_output": "skipped"}
