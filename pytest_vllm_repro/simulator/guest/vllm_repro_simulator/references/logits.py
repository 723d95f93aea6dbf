"""Penalties, and the choice of a row's largest logits."""

from __future__ import annotations

import torch
from torch import Tensor

from .contract import Arguments, Kernel, checked
from .formats import memory_of


def penalise_repetition(call: Arguments) -> None:
    logits = call.logits
    penalties = torch.where(call.prompt_mask | call.output_mask, call.repetition_penalties[:, None], 1)
    logits.copy_(torch.where(logits > 0, logits / penalties, logits * penalties))


def _choose(call: Arguments, starts: Tensor, ends: Tensor, count: int, out: Tensor) -> None:
    """Indices count from a row's start. A short row keeps its order, and is padded with -1."""
    has_values, logits = call.has_values(), call.logits
    checked((ends - 1)[ends > starts], max(logits.stride(0), logits.shape[1]), "logit")
    chosen = memory_of(out)[: len(ends) * count].view(-1, count)
    chosen.copy_(torch.where(torch.arange(count) < (ends - starts)[:, None], torch.arange(count), -1))
    for row in ((ends - starts > count) & has_values).nonzero().flatten().tolist():
        chosen[row] = logits[row, starts[row] : ends[row]].topk(count).indices


def top_k_in_ranges(call: Arguments) -> None:
    call.ignore("stride0 stride1")
    _choose(call, call.rowStarts[: call.numRows], call.rowEnds[: call.numRows], call.topK, call.indices)


def top_k_of_last_tokens(call: Arguments) -> None:
    call.ignore("stride0 stride1")
    lengths, tokens = call.seq_lens.view(len(call.seq_lens), -1), call.next_n
    ends = lengths if lengths.shape[1] == tokens else lengths + torch.arange(1 - tokens, 1)
    ends = ends.flatten()[: call.numRows]
    _choose(call, torch.zeros_like(ends), ends, call.topK, call.indices)


def top_k(call: Arguments) -> None:
    call.ignore("workspace max_seq_len")
    rows, width = call.shape_of("logits")
    ends = call.lengths.flatten()[:rows].clamp(max=width)
    _choose(call, torch.zeros_like(ends), ends, call.k, call.output)


OPERATORS: dict[str, Kernel] = {
    "_C::apply_repetition_penalties_": Kernel(penalise_repetition),
    "_C::top_k_per_row_prefill": Kernel(top_k_in_ranges, chooses=True),
    "_C::top_k_per_row_decode": Kernel(top_k_of_last_tokens, chooses=True),
    "_C::persistent_topk": Kernel(top_k, chooses=True),
    "_C::cooperative_topk": Kernel(top_k, chooses=True),
}
