"""Routing in a mixture of experts. Other kernels use these results as indices, so they have to be true."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .contract import Arguments, Kernel, checked

_IMAGE_TOKENS = 5
_FEW_CHOICES = 64


def _best(scores: Tensor, count: int) -> Tensor:
    """Of equal scores the first wins."""
    return scores.sort(descending=True, stable=True).indices[..., :count]


def _weights(call: Arguments, scores: Tensor, chosen: Tensor) -> Tensor:
    weights = scores.gather(-1, chosen)
    if call.renormalize:
        weights = (weights / weights.sum(-1, keepdim=True)).nan_to_num()
    return weights * (call.routed_scaling_factor or 1)


def choose_experts(
    score: Callable[[Tensor], Tensor], call: Arguments, *, clears_padding: bool = False
) -> None:
    call.may_lack(
        "bias renormalize routed_scaling_factor is_padding input_ids tid2eid bias_vl image_sentinel_lo"
    )
    scores = score(call.gating_output.float()).nan_to_num()
    tokens, count = call.topk_indices.shape
    chosen = _best(scores if call.bias is None else scores + call.bias, count)
    ids, table, image_bias, first_image_id = (
        call.input_ids,
        call.tid2eid,
        call.bias_vl,
        call.image_sentinel_lo,
    )
    if table is not None:
        chosen = table[checked(ids[:tokens], len(table), "token")].long()
    if image_bias is not None and first_image_id:
        is_image = (ids[:tokens] >= first_image_id) & (ids[:tokens] < first_image_id + _IMAGE_TOKENS)
        chosen = torch.where(is_image[:, None], _best(scores + image_bias, count), chosen)
    call.topk_weights.copy_(_weights(call, scores, chosen))
    if call.is_padding is not None:
        chosen = chosen.masked_fill(call.is_padding[:tokens, None], -1)
        call.topk_weights.masked_fill_((chosen < 0) & clears_padding, 0)
    call.topk_indices.copy_(chosen)
    call.token_expert_indices.copy_(torch.arange(count * tokens).view(count, tokens).T)


def choose_within_groups(call: Arguments) -> None:
    """Only the groups whose two best experts have the highest sums take part."""
    call.may_lack("is_padding")
    scores = call.scores.float().sigmoid() if call.scoring_func else call.scores.float()
    groups = torch.where(call.scores.isfinite(), scores + call.bias, -torch.inf).unflatten(
        1, (call.n_group, -1)
    )
    best = _best(groups.topk(min(2, groups.shape[2])).values.sum(-1), call.topk_group)
    is_out = torch.ones(groups.shape[:2], dtype=torch.bool).scatter_(1, best, False)
    chosen = _best(groups.masked_fill(is_out[..., None], -torch.inf).flatten(1), call.topk)
    weights, experts = call.returned
    weights.copy_(_weights(call, scores, chosen))
    experts.copy_(chosen)
    if call.is_padding is not None:
        weights[call.is_padding], experts[call.is_padding] = 0, -1


def _list_in_blocks(experts: Tensor, size: int, choices: Tensor, owners: Tensor, total: Tensor) -> None:
    """Lists each expert's choices, padded to whole blocks with the index after the last. -1 is no expert."""
    choices.fill_(len(experts))
    owners.fill_(-1)
    end = 0
    for expert in experts[experts >= 0].unique().tolist():
        own = (experts == expert).nonzero().flatten()
        start, end = end, end - len(own) // -size * size
        choices[start : start + len(own)] = own
        owners[start // size : end // size] = expert
    total.fill_(end)


def _local(experts: Tensor, count: int, local_ids: Tensor | None) -> Tensor:
    experts = experts.flatten().long()
    exists = (experts >= 0) & (experts < count)
    return torch.where(exists, experts if local_ids is None else local_ids[experts * exists], -1)


def _note_places(places: Tensor | None, experts: Tensor) -> None:
    if places is not None:
        places.view(-1).copy_(torch.where(experts >= 0, torch.arange(len(experts)), -1))


def group_by_expert(call: Arguments) -> None:
    call.may_lack("maybe_expert_map scatter_idx")
    experts = _local(call.topk_ids, call.num_experts, call.maybe_expert_map)
    _list_in_blocks(
        experts, call.block_size, call.sorted_token_ids, call.experts_ids, call.num_tokens_post_pad
    )
    _note_places(call.scatter_idx, experts)


def group_batches(call: Arguments) -> None:
    counts = call.expert_num_tokens[:, None]
    experts = torch.where(
        torch.arange(call.max_tokens_per_batch) < counts, torch.arange(len(counts))[:, None], -1
    )
    outputs = call.sorted_token_ids, call.experts_ids, call.num_tokens_post_pad
    _list_in_blocks(experts.flatten(), call.block_size, *outputs)


def group_received(call: Arguments) -> None:
    """The choices arrive with this rank's numbers for its experts, and leave with the model's."""
    choices, offset = call.topk_idx, call.rank_expert_offset
    experts = _local(choices, min(call.local_num_experts, call.global_num_experts - offset), None)
    experts[int(call.psum[-1]) * choices.shape[1] :] = -1
    _list_in_blocks(experts, call.block_size, call.sorted_ids, call.expert_ids, call.num_tokens_post_pad)
    _note_places(call.scatter_idx, experts)
    choices.view(-1).copy_(torch.where(experts >= 0, experts + offset, -1))


def sum_experts(call: Arguments) -> None:
    call.may_lack("topk_ids expert_map")
    parts, experts, local_ids = call.input, call.topk_ids, call.expert_map
    if experts is not None:
        is_here = experts >= 0 if local_ids is None else _local(experts, len(local_ids), local_ids) >= 0
        parts = torch.where(is_here.view(*parts.shape[:2], 1), parts, 0)
    call.output.copy_(parts.sum(1))


def _sort_by_expert(call: Arguments, places: Tensor) -> Tensor:
    """Fills in where each choice goes, and returns the choices of this rank's experts in their new order."""
    call.ignore("topk sort_workspace permuted_experts_id sorted_row_idx topk_ids_for_sort")
    call.ignore("sorted_experts sorted_rows")
    experts, count = call.topk_ids.flatten().long(), call.n_expert
    local = _local(experts, count, call.expert_map)
    keys, order = torch.where(local >= 0, local, count + _local(experts, count, None).clamp(min=0)).sort(
        stable=True
    )
    choices = checked(call.token_expert_indices.flatten()[order], places.numel(), "choice")
    places.view(-1)[choices] = torch.arange(len(choices), dtype=places.dtype)
    bounds = torch.searchsorted(keys, torch.arange(call.n_local_expert + 1))
    call.expert_first_token_offset.copy_(bounds)
    return choices if call.expert_map is None else choices[: bounds[-1]]


def permute(call: Arguments) -> None:
    has_values, choices = call.has_values(), _sort_by_expert(call, call.inv_permuted_idx)
    call.permuted_idx.view(-1)[: len(choices)] = choices
    if has_values:
        call.permuted_input[: len(choices)] = call.input[choices // call.topk]


def plan_permutation(call: Arguments) -> None:
    _sort_by_expert(call, call.scatter_idx)


def unpermute(call: Arguments) -> None:
    rows, out, bounds = call.permuted_hidden_states, call.hidden_states, call.expert_first_token_offset
    places = call.inv_permuted_idx.flatten()[: len(out) * call.topk].view(len(out), -1)
    is_here = places < (torch.inf if bounds is None else bounds[-1])
    parts = rows[checked(places * is_here, len(rows), "row")] * call.topk_weights.view(len(out), -1, 1)
    out.copy_(torch.where(is_here[..., None], parts, 0).sum(1))


def shuffle_rows(call: Arguments) -> None:
    rows, out = call.input_tensor, call.output_tensor
    sources = call.dst2src_map[: len(out)].long()
    exists = (sources >= 0) & (sources < len(rows))
    out.copy_(rows[sources * exists])
    out.view(torch.uint8)[~exists] = 0


def _describe_problems(call: Arguments, counts: Tensor, *, swapped: bool) -> None:
    """CUTLASS takes (rows, width, depth) for each of an expert's two products."""
    call.may_lack("is_gated")
    first = (call.n * (1 if call.is_gated is False else 2), call.k)
    for sizes, (width, depth) in ((call.problem_sizes1, first), (call.problem_sizes2, (call.k, call.n))):
        sizes[:, int(swapped)], sizes[:, int(not swapped)], sizes[:, 2] = counts, width, depth


def plan_products(call: Arguments) -> None:
    call.may_lack("sorted_expert_ids")
    count, scale_bounds = call.num_experts, call.blockscale_offsets
    experts = _local(call.topk_ids, count, None)
    keys, order = (experts % (count + 1)).sort(stable=True)
    bounds = torch.searchsorted(keys, torch.arange(count + 1))
    call.expert_offsets.copy_(bounds)
    _describe_problems(call, bounds.diff(), swapped=scale_bounds is None and len(experts) <= _FEW_CHOICES)
    if scale_bounds is not None:
        scale_bounds.copy_(functional.pad((-(-bounds.diff() // 128) * 128).cumsum(0), (1, 0)))
    call.input_permutation.copy_(torch.where(keys < count, order // call.topk_ids.shape[1], -1))
    call.output_permutation.copy_(torch.where(experts >= 0, order.argsort(), len(experts)))
    if call.sorted_expert_ids is not None:
        call.sorted_expert_ids[: bounds[-1]] = keys[: bounds[-1]]


def plan_products_from_bounds(call: Arguments) -> None:
    _describe_problems(call, call.expert_first_token_offset.diff(), swapped=call.swap_ab)


def plan_batched_products(call: Arguments) -> None:
    count, rows = call.num_local_experts, call.padded_m
    call.expert_offsets[:count] = torch.arange(count) * rows
    _describe_problems(call, call.expert_num_tokens, swapped=count * rows <= _FEW_CHOICES)


OPERATORS: dict[str, Kernel] = {
    "_moe_C::topk_softmax": Kernel(
        functools.partial(choose_experts, lambda logits: logits.softmax(-1)), chooses=True
    ),
    "_moe_C::topk_sigmoid": Kernel(functools.partial(choose_experts, torch.sigmoid), chooses=True),
    "_moe_C::topk_softplus_sqrt": Kernel(
        functools.partial(
            choose_experts, lambda logits: functional.softplus(logits).sqrt(), clears_padding=True
        ),
        chooses=True,
    ),
    "_moe_C::grouped_topk": Kernel(choose_within_groups, chooses=True),
    "_moe_C::moe_align_block_size": Kernel(group_by_expert),
    "_moe_C::batched_moe_align_block_size": Kernel(group_batches),
    "_moe_C::fused_globalize_align_block_size": Kernel(group_received),
    "_moe_C::moe_sum": Kernel(sum_experts),
    "_moe_C::moe_permute": Kernel(permute, chooses=True),
    "_moe_C::moe_permute_with_scratch": Kernel(permute, chooses=True),
    "_moe_C::moe_prepare_scatter": Kernel(plan_permutation),
    "_moe_C::moe_unpermute": Kernel(unpermute),
    "_moe_C::shuffle_rows": Kernel(shuffle_rows),
    "_C::get_cutlass_moe_mm_data": Kernel(plan_products),
    "_C::get_cutlass_moe_mm_problem_sizes_from_expert_offsets": Kernel(plan_products_from_bounds),
    "_C::get_cutlass_batched_moe_mm_data": Kernel(plan_batched_products),
}
