"""`min_tokens` with a schema that is complete sooner gives a 500.

After `true` or `false` the grammar allows only the end token, which `min_tokens` still masks. With every
logit masked the sampler picks token 0, the grammar rejects it, and the request is failed. The fix lets it
end.
"""

import pytest

from pytest_vllm_repro import Bug, HttpError, models

BUG = Bug(
    id="min-tokens-finished-grammar-500",
    title="min_tokens with a short JSON schema gives a 500",
    url="https://github.com/vllm-project/vllm/pull/54218",
    symptom=HttpError(500),
    affects=">=0.20,<0.29",
)
BOOLEAN = {"max_tokens": 32, "temperature": 0, "structured_outputs": {"json": {"type": "boolean"}}}

pytestmark = [
    pytest.mark.gpu(cpu=True),
    pytest.mark.vllm(models.llama()),
    pytest.mark.needs_vllm(">=0.20", reason="earlier releases ignore a token that the grammar rejects"),
]


@pytest.mark.workaround(BUG, "Leave min_tokens out of requests with a schema")
def test_without_min_tokens(vllm_engine):
    reply = vllm_engine.complete("Hello", **BOOLEAN)
    assert reply.status_code == 200
    assert reply.json()["choices"][0]["text"] in ("true", "false")


@pytest.mark.bug(BUG)
def test_min_tokens_beyond_the_schema(vllm_engine):
    reply = vllm_engine.complete("Hello", min_tokens=16, **BOOLEAN)
    if reply.is_server_error and "grammar rejected tokens" not in vllm_engine.log:
        pytest.fail(f"some other error: {reply.text}")
    assert reply.status_code == 200
    assert reply.json()["choices"][0]["text"] in ("true", "false")
