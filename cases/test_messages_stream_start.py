"""The first event of a `/v1/messages` stream lacks the message's `type` and `role`.

The event is written without the fields that were never set, and these two have only their defaults.
Anthropic's stricter clients check both, and drop the whole stream.
"""

import pytest

from pytest_vllm_repro import Bug, WrongAnswer, models

BUG = Bug(
    id="messages-stream-lacks-role",
    title="A /v1/messages stream starts without the message's type and role",
    url="https://github.com/vllm-project/vllm/issues/45367",
    symptom=WrongAnswer(match="the message lacks its type and role"),
    affects=">=0.17,<0.24",
)
REQUEST = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}

pytestmark = [pytest.mark.gpu(cpu=True), pytest.mark.vllm(models.llama())]


@pytest.mark.workaround(BUG, "Do not stream")
def test_whole_reply(vllm_engine):
    message = vllm_engine.post("/v1/messages", json={"model": vllm_engine.model, **REQUEST}).json()
    assert (message["type"], message["role"]) == ("message", "assistant")


@pytest.mark.bug(BUG)
def test_streamed_reply(vllm_engine):
    first = vllm_engine.stream(path="/v1/messages", **REQUEST).events[0]
    assert first["type"] == "message_start"
    assert {"type", "role"} & set(first["message"]), "the message lacks its type and role"
    assert (first["message"]["type"], first["message"]["role"]) == ("message", "assistant")
