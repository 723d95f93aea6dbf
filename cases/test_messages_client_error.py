"""The Anthropic endpoint answers 500 to a request that does not fit the model's context.

`/v1/messages` catches every exception itself and calls it an internal error, where the OpenAI endpoints give
400 for the same one. Clients retry a 500, and never learn that they should shorten the conversation.
"""

import pytest

from pytest_vllm_repro import Bug, HttpError, models

BUG = Bug(
    id="messages-long-prompt-500",
    title="/v1/messages gives a 500 for a prompt beyond the context",
    url="https://github.com/vllm-project/vllm/issues/52088",
    symptom=HttpError(500, match="internal_error.*context length"),
    affects=">=0.20,<0.28",
)
TOO_LONG = [{"role": "user", "content": "word " * 500}]

pytestmark = [pytest.mark.gpu(cpu=True), pytest.mark.vllm(models.llama())]


def assert_refused(engine, path):
    reply = engine.post(path, json={"model": engine.model, "messages": TOO_LONG, "max_tokens": 4})
    assert reply.status_code == 400
    assert "context length" in reply.text


@pytest.mark.control(BUG)
def test_chat_endpoint(vllm_engine):
    assert_refused(vllm_engine, "/v1/chat/completions")


@pytest.mark.bug(BUG)
def test_messages_endpoint(vllm_engine):
    assert_refused(vllm_engine, "/v1/messages")
