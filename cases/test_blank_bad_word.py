"""A `bad_words` entry that is only a space gives a 500.

Each entry is stripped and tokenised, and its first token is compared with that of its spaced form.
A blank entry has no first token, so the lookup raises. The fix answers 400.
"""

import pytest

from pytest_vllm_repro import Bug, HttpError, models

BUG = Bug(
    id="blank-bad-word-500",
    title="A blank entry in bad_words gives a 500",
    url="https://github.com/vllm-project/vllm/pull/53433",
    symptom=HttpError(500),
    affects=">=0.9.2,<0.29",
)
HELLO = [{"role": "user", "content": "Hello"}]

pytestmark = [
    pytest.mark.gpu(cpu=True),
    pytest.mark.vllm(models.llama()),
    pytest.mark.needs_vllm(">=0.9.2", reason="chat requests have no bad_words field before 0.9.2"),
]


@pytest.mark.workaround(BUG, "Drop blank entries from bad_words")
def test_real_word(vllm_engine):
    assert vllm_engine.chat(HELLO, max_tokens=4, bad_words=["word"]).status_code == 200


@pytest.mark.bug(BUG)
def test_blank_word(vllm_engine):
    reply = vllm_engine.chat(HELLO, max_tokens=4, bad_words=[" "])
    assert reply.status_code == 400
    assert "bad_words" in reply.text
