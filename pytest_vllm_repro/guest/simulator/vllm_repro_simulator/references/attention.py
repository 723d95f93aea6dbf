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
        return self.keys[blocks, places % block_size].float(), self.values[
            blocks, places % block_size
        ].float()


@dataclass(frozen=True)
class Scoring:
    scale: float
    causal: bool
    window: tuple[int, int] = (-1, -1)
    soft_cap: float = 0
    sinks: Tensor | None = None
    output_scale: float = 1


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
            distance = (part + length - count)[:, None] - torch.arange(length)
            mixed, log_sums[tokens] = _mix(queries[tokens].float(), own_keys, own_values, distance, scoring)
            out[tokens] = mixed.to(out.dtype)
    return log_sums


def _mix(
    queries: Tensor, keys: Tensor, values: Tensor, distance: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """`distance` says how far each key lies behind each query."""
    groups = keys.shape[2]
    scores = torch.einsum("bqghd,bkgd->bghqk", queries.unflatten(2, (groups, -1)), keys) * scoring.scale
    if scoring.soft_cap > 0:
        scores = torch.tanh(scores / scoring.soft_cap) * scoring.soft_cap
    behind, ahead = (math.inf if each < 0 else each for each in scoring.window)
    scores.masked_fill_((distance > behind) | (-distance > (0 if scoring.causal else ahead)), -math.inf)
    log_sums = scores.logsumexp(-1)
    if scoring.sinks is not None:
        log_sums = torch.logaddexp(log_sums, scoring.sinks.float().view(groups, -1, 1))
    weights = (scores - log_sums.nan_to_num(neginf=0)[..., None]).exp()
    mixed = torch.einsum("bghqk,bkgd->bqghd", weights, values).flatten(2, 3)
    return mixed * scoring.output_scale, log_sums.flatten(1, 2).transpose(1, 2)
