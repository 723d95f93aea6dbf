"""Weights with which a one-layer Llama answers every prompt with the same tokens.

The reply goes through vLLM's own sampler and detokeniser, on any release, so no part of vLLM is patched.

Plain text gets tokens of its own, which no prompt can hold and which occur once each. An added token keeps
its id, because parsers look for it, and may repeat. The embedding says which token came last, and attention
says how many own tokens have passed. Each votes for the tokens that may come next, and one gets both votes.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from pytest_vllm_repro.models.weights import Tensor
from pytest_vllm_repro.support.errors import BadInput

_WIDTH, _HEAD = 256, 64
_HALF = _WIDTH // 2
_NORMED = 16  # What the norm makes of a single 1 among 256 values.
_VOTE = 4
MOST_TOKENS = _HALF - 2
SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": _WIDTH,
    "intermediate_size": _WIDTH,
    "head_dim": _HEAD,
    "num_attention_heads": _WIDTH // _HEAD,
    "num_key_value_heads": _WIDTH // _HEAD,
    "rope_theta": 1e12,  # So that position does not turn the last value of a head.
}


def votes(reply: Sequence[int], own: Collection[int]) -> dict[int, set[int]]:
    """The tokens that each place in the hidden state votes for."""
    chosen: dict[int, set[int]] = defaultdict(set)
    places, states, last, passed = _places(reply), [], 0, _HALF
    for token in reply:
        chosen[last].add(token)
        chosen[passed].add(token)
        states.append((last, passed))
        last, passed = places[token], passed + (token in own)
    if any(len(chosen[last] & chosen[passed]) > 1 for last, passed in states):
        raise BadInput("saying() cannot tell these runs of added tokens apart; put some text between them")
    return chosen


def _places(reply: Sequence[int]) -> dict[int, int]:
    """Place 0 stands for every other token."""
    return {token: place for place, token in enumerate(dict.fromkeys(reply), 1)}


def weights(reply: Sequence[int], own: Collection[int], vocab_size: int) -> dict[str, Tensor]:
    places = _places(reply)
    passed = {token: number for number, token in enumerate((said for said in reply if said in own), 1)}
    embedding, head = Tensor(vocab_size, _WIDTH), Tensor(vocab_size, _WIDTH)
    query, key, value, output, nothing = (Tensor(_WIDTH, _WIDTH) for _ in range(5))
    for token in range(vocab_size):
        embedding[token, places.get(token, 0)] = 1
    # The latest own token has the largest key, and so takes all the attention.
    for place, number in [(0, 0), *((place, passed.get(token, 0)) for token, place in places.items())]:
        for row in range(_HEAD - 1, _WIDTH, _HEAD):
            query[row, place], key[row, place] = 1, number
        value[number, place], output[_HALF + number, number] = 1, 1 / _NORMED
    for place, tokens in votes(reply, own).items():
        for token in tokens:
            head[token, place] = _VOTE
    ones = Tensor(_WIDTH, values=[1] * _WIDTH)
    layer = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), ones),
        **{
            f"self_attn.{name}_proj": matrix
            for name, matrix in zip("qkvo", (query, key, value, output), strict=True)
        },
        **{f"mlp.{name}_proj": nothing for name in ("gate", "up", "down")},
    }
    return {
        "model.embed_tokens.weight": embedding,
        **{f"model.layers.0.{name}.weight": tensor for name, tensor in layer.items()},
        "model.norm.weight": ones,
        "lm_head.weight": head,
    }
