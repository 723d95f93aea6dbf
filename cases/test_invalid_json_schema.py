"""An invalid JSON schema gives a 500 in place of a 400.

0.27 began to treat only vLLM's own error classes as the client's fault. The grammar validators still raised
plain `ValueError`, so their refusals became internal errors. The fix converts them.
"""

import pytest

from pytest_vllm_repro import Bug, HttpError, models

BUG = Bug(
    id="invalid-json-schema-500",
    title="An invalid JSON schema gives a 500",
    url="https://github.com/vllm-project/vllm/pull/52394",
    symptom=HttpError(500),
    affects=">=0.27,<0.28",
)

pytestmark = [
    pytest.mark.gpu(cpu=True),
    pytest.mark.vllm(models.llama()),
    pytest.mark.needs_vllm(">=0.11", reason="requests have no structured_outputs field before 0.11"),
]


@pytest.mark.control(BUG)
def test_valid_schema(vllm_engine):
    reply = vllm_engine.complete("Hello", max_tokens=4, structured_outputs={"json": {"type": "boolean"}})
    assert reply.status_code == 200


@pytest.mark.bug(BUG)
def test_unknown_type(vllm_engine):
    reply = vllm_engine.complete("Hello", max_tokens=4, structured_outputs={"json": {"type": "nonsense"}})
    assert reply.status_code == 400
    assert "nonsense" in reply.text
