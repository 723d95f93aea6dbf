"""Routing in a mixture of experts. Other kernels use these results as indices, so they have to be true."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .contract import Arguments, Kernel


def choose_experts(score: Callable[[Tensor], Tensor], call: Arguments) -> None:
    call.may_lack("bias renormalize routed_scaling_factor is_padding")
    scores = score(call.gating_output.float()).nan_to_num()
    tokens, count = call.topk_indices.shape
    ranked = scores if call.bias is None else scores + call.bias
    chosen = ranked.sort(descending=True, stable=True).indices[:, :count]
    weights = scores.gather(-1, chosen)
    if call.renormalize:
        weights = (weights / weights.sum(-1, keepdim=True)).nan_to_num()
    call.topk_weights.copy_(weights * (call.routed_scaling_factor or 1))
    if call.is_padding is not None:
        chosen = chosen.masked_fill(call.is_padding[:tokens, None], -1)
    call.topk_indices.copy_(chosen)
    call.token_expert_indices.copy_(torch.arange(count * tokens).view(count, tokens).T)


def group_by_expert(call: Arguments) -> None:
    """Lists each expert's choices, padded to whole blocks with the index after the last."""
    call.may_lack("maybe_expert_map")
    experts, block_size = call.topk_ids.flatten().long(), call.block_size
    exists = (experts >= 0) & (experts < call.num_experts)
    if call.maybe_expert_map is not None:
        experts = call.maybe_expert_map[experts * exists]
    choices, owners, end = call.sorted_token_ids.fill_(len(experts)), call.experts_ids.fill_(-1), 0
    for expert in experts[exists & (experts >= 0)].unique().tolist():
        own = (exists & (experts == expert)).nonzero().flatten()
        start, end = end, end - len(own) // -block_size * block_size
        choices[start : start + len(own)] = own
        owners[start // block_size : end // block_size] = expert
    call.num_tokens_post_pad.fill_(end)


def sum_experts(call: Arguments) -> None:
    call.output.copy_(call.input.sum(1))


OPERATORS: dict[str, Kernel] = {
    "_moe_C::topk_softmax": Kernel(
        functools.partial(choose_experts, lambda logits: logits.softmax(-1)), chooses=True
    ),
    "_moe_C::topk_sigmoid": Kernel(functools.partial(choose_experts, torch.sigmoid), chooses=True),
    "_moe_C::moe_align_block_size": Kernel(group_by_expert),
    "_moe_C::moe_sum": Kernel(sum_experts),
}
