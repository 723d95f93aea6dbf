"""Attention over ragged or paged keys, with every index checked."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from .contract import checked

_MOST_SCORES = 2**24


@dataclass(frozen=True)
class Keys:
    """Keys and values as [block, place in block, head, width], and where each sequence has its own."""

    keys: Tensor
    values: Tensor
    lengths: Tensor
    blocks: Tensor
    """One flat table of block ids."""
    first_blocks: Tensor
    """Each sequence's place in that table."""
    scores_values: bool = False
    """Whether each key goes on with its value, as in FlashAttention's form of latent attention."""

    @classmethod
    def paged(cls, keys: Tensor, values: Tensor, lengths: Tensor, tables: Tensor) -> Keys:
        checked((lengths[lengths > 0] - 1) // keys.shape[1], tables.shape[1], "block table entry")
        return cls(keys, values, lengths, tables.flatten(), torch.arange(len(tables)) * tables.shape[1])

    @classmethod
    def ragged(cls, keys: Tensor, values: Tensor, bounds: Tensor, lengths: Tensor | None = None) -> Keys:
        lengths = bounds.diff() if lengths is None else lengths
        return cls(keys[:, None], values[:, None], lengths, torch.arange(len(keys)), bounds[:-1])

    def check(self, bounds: Tensor, query_count: int) -> None:
        """Check every index that `attend` would use, without touching a key."""
        sequences = min(len(bounds) - 1, len(self.lengths))
        is_active = bounds.diff()[:sequences] > 0
        checked(bounds[1 : sequences + 1][is_active] - 1, query_count, "query")
        counts = -(-self.lengths[:sequences].long() // self.keys.shape[1]).clamp(max=0) * is_active
        firsts = self.first_blocks[:sequences] - (counts.cumsum(0) - counts)
        entries = firsts.repeat_interleave(counts) + torch.arange(int(counts.sum()))
        checked(self.blocks[checked(entries, len(self.blocks), "block table entry")], len(self.keys), "block")

    def of(self, sequences: Tensor, length: int) -> tuple[Tensor, Tensor]:
        places, block_size = torch.arange(length), self.keys.shape[1]
        entries = self.first_blocks[sequences, None] + places // block_size
        blocks = checked(
            self.blocks[checked(entries, len(self.blocks), "block table entry")], len(self.keys), "block"
        )
        keys, values = (
            part[blocks, places % block_size].flatten(3).float() for part in (self.keys, self.values)
        )
        return torch.cat([keys, values], -1) if self.scores_values else keys, values


@dataclass(frozen=True)
class Scoring:
    scale: float
    causal: bool
    window: tuple[int, int] = (-1, -1)
    soft_cap: float = 0
    sinks: Tensor | None = None
    output_scale: float = 1
    slopes: Tensor | None = None
    """ALiBi: what each head's score loses with each token of distance."""


def attend(queries: Tensor, bounds: Tensor, keys: Keys, scoring: Scoring, out: Tensor) -> Tensor:
    """Fills `out`, and returns the log of each softmax's sum as [token, head].

    Sequence `n` has the queries from `bounds[n]` to `bounds[n + 1]`, and they are its last tokens.
    """
    log_sums = torch.zeros(queries.shape[:2])
    alike = defaultdict(list)
    for sequence, (count, length) in enumerate(zip(bounds.diff().tolist(), keys.lengths.tolist())):
        if count > 0:
            alike[count, length].append(sequence)
    for (count, length), members in alike.items():
        sequences = torch.tensor(members)
        own_keys, own_values = keys.of(sequences, length)
        at_once = max(_MOST_SCORES // max(len(members) * length * queries.shape[1], 1), 1)
        for part in torch.arange(count).split(at_once):
            tokens = checked(bounds[sequences, None] + part, len(queries), "query")
            reach = max(int(part[-1]) + length - count + 1, 0) if scoring.causal else length
            distance = (part + length - count)[:, None] - torch.arange(reach)
            seen = own_keys[:, :reach], own_values[:, :reach]
            mixed, log_sums[tokens] = _mix(queries[tokens].float(), *seen, distance, scoring)
            out[tokens] = mixed.to(out.dtype)
    return log_sums


def _mix(
    queries: Tensor, keys: Tensor, values: Tensor, distance: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """`distance` says how far each key lies behind each query."""
    behind, ahead = (math.inf if side < 0 else side for side in scoring.window)
    is_hidden = (distance > behind) | (-distance > (0 if scoring.causal else ahead))
    queries, keys, values = (part.transpose(1, 2) for part in (queries, keys, values))
    bias = torch.zeros(distance.shape).masked_fill_(is_hidden, -math.inf)
    if scoring.slopes is not None:
        bias = (bias - scoring.slopes.view(-1, 1, 1) * distance.abs())[None]
    is_plain = scoring.soft_cap <= 0 and keys.shape == values.shape and not is_hidden.all(-1).any()
    mixed, log_sums = (_fused if is_plain else _step_by_step)(queries, keys, values, bias, scoring)
    if scoring.sinks is not None:
        with_sinks = torch.logaddexp(log_sums, scoring.sinks.float().view(-1, 1))
        mixed, log_sums = mixed * (log_sums - with_sinks).exp()[..., None], with_sinks
    return mixed.transpose(1, 2) * scoring.output_scale, log_sums.transpose(1, 2)


def _fused(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """torch's own kernel is many times faster, but it has no soft cap and needs a key for each query."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    mixed, log_sums = attention(queries, keys, values, attn_mask=bias, scale=scoring.scale)
    return mixed, log_sums


def _step_by_step(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    scores = (
        torch.einsum("bghqd,bgkd->bghqk", queries.unflatten(1, (keys.shape[1], -1)), keys) * scoring.scale
    )
    if scoring.soft_cap > 0:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    scores = (scores.flatten(1, 2) + bias).view(scores.shape)
    log_sums = scores.logsumexp(-1)
    weights = (scores - log_sums.nan_to_num(neginf=0)[..., None]).exp()
    return torch.einsum("bghqk,bgkd->bghqd", weights, values).flatten(1, 2), log_sums.flatten(1, 2)
