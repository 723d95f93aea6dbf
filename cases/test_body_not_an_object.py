"""A JSON body that is not an object gives a 500.

The request's own validators run before its type is checked, and call `.get` on whatever was sent.
The fix lets them pass such a body on, so that it is refused with 400.
"""

import pytest

from pytest_vllm_repro import Bug, HttpError, models

BUG = Bug(
    id="non-object-body-500",
    title="A JSON body that is not an object gives a 500",
    url="https://github.com/vllm-project/vllm/pull/52528",
    symptom=HttpError(500, match="object has no attribute 'get'"),
    affects=">=0.8,<0.28",
)

pytestmark = [
    pytest.mark.gpu(cpu=True),
    pytest.mark.vllm(models.llama()),
    pytest.mark.needs_vllm(">=0.18", reason="before 0.18 the reply does not tell this 500 from another"),
]


@pytest.mark.control(BUG)
def test_object_with_a_bad_field(vllm_engine):
    assert vllm_engine.complete("Hello", max_tokens="four").status_code == 400


@pytest.mark.bug(BUG)
def test_list_as_body(vllm_engine):
    assert vllm_engine.post("/v1/completions", json=["Hello"]).status_code == 400
