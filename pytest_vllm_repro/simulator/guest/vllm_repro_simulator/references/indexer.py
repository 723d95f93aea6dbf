"""DeepGEMM's scores by which sparse attention, as in DeepSeek V3.2, chooses the keys that a query sees."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .contract import Arguments, NoValues, checked
from .formats import FP8


def _queries(call: Arguments) -> Tensor:
    call.may_lack("clean_logits")
    call.ignore("clean_logits logits_dtype schedule_meta max_context_len")
    queries = call.q[0] if isinstance(call.q, (tuple, list)) else call.q
    if queries.dtype != FP8:
        raise NoValues("FP4 values")
    return queries.flatten(0, -3).float()


def _scores(query: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """One query, as [head, width], against its keys."""
    return weights.float() @ (query @ keys.float().T).relu() * scales


def of_ragged_keys(call: Arguments) -> None:
    """With `max_seqlen_k`, each row begins at its own first key."""
    call.may_lack("max_seqlen_k")
    queries, (keys, scales), weights, out = _queries(call), call.kv, call.weights, call.returned
    spans = zip(call.cu_seq_len_k_start.tolist(), call.cu_seq_len_k_end.clamp(max=len(keys)).tolist())
    is_compressed = bool(call.max_seqlen_k)
    out.fill_(-math.inf)
    for row, (first, end) in enumerate(spans):
        scores = _scores(queries[row], weights[row], keys[first:end], scales[first:end])
        out[row, 0 if is_compressed else first :][: len(scores)] = scores


def of_paged_keys(call: Arguments) -> None:
    """A block holds all of its keys, and then their scales."""
    has_values, lengths, tables = call.has_values(), call.context_lens, call.block_table
    count, block_size = call.shape_of("kv_cache")[:2]
    rows = call.shape_of("weights")[0]
    steps = rows // len(tables)
    if lengths.ndim == 1:
        lengths = lengths[:, None] + torch.arange(1 - steps, 1)
    lengths = lengths.flatten().clamp(min=0).tolist()
    blocks = [
        checked(tables[row // steps, : -(-length // block_size)], count, "block")
        for row, length in enumerate(lengths)
    ]
    if not has_values:
        return
    queries, weights, cache, out = _queries(call), call.weights, call.kv_cache.flatten(1), call.returned
    width = queries.shape[-1]
    out.fill_(-math.inf)
    for row, length in enumerate(lengths):
        keys, scales = cache[blocks[row]].tensor_split([block_size * width], 1)
        keys, scales = keys.reshape(-1, width).view(FP8), scales.flatten().view(torch.float32)
        out[row, :length] = _scores(queries[row], weights[row], keys[:length], scales[:length])
