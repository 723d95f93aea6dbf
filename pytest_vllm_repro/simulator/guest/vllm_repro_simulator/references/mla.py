"""Attention on a latent cache, whose values are the front of its keys: FlashMLA and CUTLASS's kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from .attention import Keys, Scoring, attend
from .contract import KNOWN_RELEASES, Arguments, Kernel, NoValues, checked
from .flash_attention import share_out_work
from .formats import FP8, from_e8m0
from .kv_cache import from_scaled_latent

_TOKENS_AT_ONCE = 16


def decode(call: Arguments) -> None:
    has_values = call.has_values()
    call.may_lack("out_ descale_q descale_k")
    call.ignore("tile_scheduler_metadata num_splits")
    queries, cache = call.q, call.kcache
    keys = Keys.paged(cache, cache[..., : call.head_size_v], call.seqlens_k, call.block_table)
    bounds = torch.arange(len(queries) + 1) * queries.shape[1]
    if not has_values:
        keys.check(bounds, int(bounds[-1]))
        return
    query_scale, key_scale = (
        1 if scale is None else float(scale) for scale in (call.descale_q, call.descale_k)
    )
    scoring = Scoring(call.softmax_scale * query_scale * key_scale, call.is_causal, output_scale=key_scale)
    mixed = torch.zeros(int(bounds[-1]), queries.shape[2], call.head_size_v)
    log_sums = attend(queries.flatten(0, 1), bounds, keys, scoring, mixed)
    _hand_back(call, mixed, log_sums.unflatten(0, queries.shape[:2]).transpose(1, 2))


def _hand_back(call: Arguments, mixed: Tensor, *others: Tensor) -> None:
    for out, values in zip((call.out_, *call.returned), (mixed, mixed, *others)):
        if out is not None:
            out.copy_(values.reshape(out.shape))


def cutlass_decode(call: Arguments) -> None:
    has_values = call.has_values()
    call.ignore("workspace num_kv_splits")
    cache, (count, heads, width) = call.kv_c_and_k_pe_cache[:, :, None], call.shape_of("q_nope")
    keys, bounds = (
        Keys.paged(cache, cache[..., :width], call.seq_lens, call.page_table),
        torch.arange(count + 1),
    )
    if not has_values:
        keys.check(bounds, count)
        return
    queries = torch.cat([call.q_nope.float(), call.q_pe.float()], -1)
    log_sums = attend(queries, bounds, keys, Scoring(call.scale, causal=False), call.out[:, :heads])
    if call.lse.numel():
        call.lse[:, :heads] = log_sums


def _chosen(indices: Tensor, counts: Tensor | None) -> Tensor:
    """Each query's indices, with -1 for those past its count."""
    if counts is not None:
        counts = counts.view(-1, *[1] * (indices.ndim - 1))
        indices = indices.masked_fill(torch.arange(indices.shape[-1]) >= counts, -1)
    return indices.flatten(0, -2).long()


def _attend_to_chosen(call: Arguments, queries: Tensor, keys: Tensor, is_chosen: Tensor) -> list[Tensor]:
    """Each query has keys of its own. Returns the outputs, the highest scores and the logs of the sums."""
    keys = torch.where(is_chosen[..., None], keys, 0).float()
    scores = (queries.float() @ keys.mT * call.sm_scale).masked_fill_(~is_chosen[:, None], -torch.inf)
    log_sums = scores.logsumexp(-1).nan_to_num(neginf=torch.inf)
    totals = log_sums if call.attn_sink is None else log_sums.logaddexp(call.attn_sink)
    return [(scores - totals[..., None]).exp() @ keys[..., : call.d_v], scores.amax(-1), log_sums]


def sparse_prefill(call: Arguments) -> None:
    call.may_lack("out_")
    keys, parts = call.kv[:, 0], []
    chosen = _chosen(call.indices, call.topk_length)
    for queries, indices in zip(call.q.split(_TOKENS_AT_ONCE), chosen.split(_TOKENS_AT_ONCE)):
        exists = (indices >= 0) & (indices < len(keys))
        parts.append(_attend_to_chosen(call, queries, keys[indices * exists], exists))
    _hand_back(call, *map(torch.cat, zip(*parts)))


def _cached(cache: Tensor, slots: Tensor) -> Tensor:
    cache = cache.view(torch.uint8)[:, :, 0]
    count, size, width = cache.shape
    blocks, places = checked(slots.clamp(min=0) // size, count, "block"), slots.clamp(min=0) % size
    if width == 656:
        return from_scaled_latent(cache[blocks, places])
    if width != 584:
        raise NoValues(f"{width} bytes for a token")
    # DeepSeek V4's blocks have all their tokens first, and then an exponent for every 64 values.
    tokens, exponents = (
        part.unflatten(1, (size, -1))[blocks, places] for part in cache.flatten(1).split(size * 576, 1)
    )
    latent = tokens[..., :448].view(FP8).float() * from_e8m0(exponents[..., :7]).repeat_interleave(64, -1)
    return torch.cat([latent.bfloat16(), tokens[..., 448:].view(torch.bfloat16)], -1)


def sparse_decode(call: Arguments) -> None:
    call.may_lack("out_")
    call.ignore("tile_scheduler_metadata num_splits enable_batch_invariant")
    sources = [(call.kv, _chosen(call.indices, call.topk_length))]
    if call.extra_kv is not None:
        sources.append((call.extra_kv, _chosen(call.extra_indices, call.extra_topk_length)))
    queries, parts = call.q.flatten(0, 1), []
    for tokens in torch.arange(len(queries)).split(_TOKENS_AT_ONCE):
        keys = torch.cat([_cached(cache, slots[tokens]) for cache, slots in sources], 1)
        exists = torch.cat([slots[tokens] >= 0 for _, slots in sources], 1)
        parts.append(_attend_to_chosen(call, queries[tokens], keys, exists))
    mixed, _, log_sums = map(torch.cat, zip(*parts))
    _hand_back(call, mixed, log_sums.unflatten(0, call.q.shape[:2]).transpose(1, 2))


def join_queries(call: Arguments) -> None:
    call.q_out[:, : call.q_pe.shape[1]] = torch.cat([call.ql_nope, call.q_pe], -1)


_DENSE = (
    "q kcache head_size_v seqlens_k block_table softmax_scale is_causal tile_scheduler_metadata num_splits"
)
OPERATORS: dict[str, Kernel] = {
    "_flashmla_C::dense_decode_fwd": Kernel(decode, writes="out_", names=f"{_DENSE} out_"),
    "_flashmla_extension_C::fwd_kvcache_mla_fp8": Kernel(decode, names=f"{_DENSE} descale_q descale_k"),
    "_flashmla_extension_C::get_mla_decoding_metadata_dense_fp8": Kernel(share_out_work),
    "_flashmla_C::sparse_prefill_fwd": Kernel(
        sparse_prefill, writes="out_", names="q kv indices sm_scale d_v attn_sink topk_length out_"
    ),
    "_flashmla_C::sparse_decode_fwd": Kernel(
        sparse_decode,
        writes="out_",
        releases=KNOWN_RELEASES,
        names="q kv indices topk_length attn_sink tile_scheduler_metadata num_splits extra_kv extra_indices "
        "extra_topk_length d_v sm_scale out_",
    ),
    "_C::sm100_cutlass_mla_decode": Kernel(cutlass_decode),
    "_C_cache_ops::concat_mla_q": Kernel(join_queries),
}
