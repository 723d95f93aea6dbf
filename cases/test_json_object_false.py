"""`"structured_outputs": {"json_object": false}` kills the engine.

The API server counts any `json_object` that is not null as a constraint, and lets the request through.
The engine core looks for one that is true, finds none, and raises inside the scheduler. The fix answers 400.
"""

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="json-object-false-kills-engine",
    title="A request with json_object set to false kills the engine",
    url="https://github.com/vllm-project/vllm/pull/45346",
    symptom=Crash("ValueError", match="No valid structured output parameter found"),
    affects=">=0.11,<0.25",
)

pytestmark = [
    pytest.mark.gpu(cpu=True),
    pytest.mark.vllm(models.llama()),
    pytest.mark.needs_vllm(">=0.11", reason="requests have no structured_outputs field before 0.11"),
]


@pytest.mark.control(BUG)
def test_json_object_true(vllm_engine):
    reply = vllm_engine.complete("Hello", max_tokens=4, structured_outputs={"json_object": True})
    assert reply.status_code == 200
    assert reply.json()["choices"][0]["text"].startswith("{")


@pytest.mark.workaround(BUG, "Leave structured_outputs out of requests that need no constraint")
def test_no_constraint(vllm_engine):
    assert vllm_engine.complete("Hello", max_tokens=4).status_code == 200


@pytest.mark.bug(BUG)
def test_json_object_false(vllm_engine):
    reply = vllm_engine.complete("Hello", max_tokens=4, structured_outputs={"json_object": False})
    assert reply.status_code == 400
    assert "json_object" in reply.text
