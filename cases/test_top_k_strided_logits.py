"""In a batch of eight or more, top-k keeps the wrong tokens if the model runs in float32.

The vocabulary is padded to a multiple of 64, and the logits are a view without that padding. In 16 bits the
sampler copies them as it widens them. In 32 it does not, and the Triton kernel for large batches takes the
rows to be adjacent, so it reads each at an offset.
"""

import pytest

from pytest_vllm_repro import Bug, WrongAnswer, models

BUG = Bug(
    id="top-k-strided-logits",
    title="Top-k keeps the wrong tokens when the vocabulary is padded and the model is in float32",
    url="https://github.com/vllm-project/vllm/issues/42684",
    symptom=WrongAnswer(match="top-k kept another token"),
    affects=">=0.17,<0.22",
)
PROMPTS = [f"Hello {letter}" for letter in "abcdefghijklmnop"]

pytestmark = pytest.mark.gpu(vendor="nvidia")


def assert_top_k_of_one_is_greedy(vllm_serve, vocab_size):
    engine = vllm_serve(models.llama(vocab_size=vocab_size), dtype="float32")

    def tokens(**sampling):
        reply = engine.complete(PROMPTS, max_tokens=8, ignore_eos=True, return_token_ids=True, **sampling)
        return [choice["token_ids"] for choice in reply.json()["choices"]]

    # A seed keeps FlashInfer's sampler out of it.
    assert tokens(top_k=1, temperature=1, seed=0) == tokens(temperature=0), "top-k kept another token"


@pytest.mark.bug(BUG)
def test_padded_vocabulary(vllm_serve):
    assert_top_k_of_one_is_greedy(vllm_serve, 450)


@pytest.mark.control(BUG)
def test_vocabulary_without_padding(vllm_serve):
    assert_top_k_of_one_is_greedy(vllm_serve, 512)
