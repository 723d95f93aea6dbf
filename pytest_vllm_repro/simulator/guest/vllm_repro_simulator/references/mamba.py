"""Recurrent layers: Mamba's selective scan, and the convolution and the decode step of a gated delta net."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .contract import Arguments, Kernel, checked
from .layers import rms


def _scan(call: Arguments, state: Tensor, where: tuple[int | slice, ...], tokens: slice) -> Tensor:
    """Advance one sequence's state in place. Inputs have their tokens last, and so does the result."""
    inputs, steps, into, out_of = (
        part[where][..., tokens].float() for part in (call.u, call.delta, call.B, call.C)
    )
    steps = steps if call.delta_bias_ is None else steps + call.delta_bias_[:, None]
    steps = functional.softplus(steps) if call.delta_softplus else steps
    out = torch.zeros_like(inputs) if call.D_ is None else inputs * call.D_[:, None]
    groups, rates = state.unflatten(0, (len(into), -1)), call.A
    for token, (step, value) in enumerate(zip(steps.T[..., None], inputs.T[..., None])):
        state *= (step * rates).exp()
        groups += (step * value).unflatten(0, (len(into), -1)) * into[:, None, :, token]
        out[:, token] += (groups * out_of[:, None, :, token]).sum(-1).flatten()
    return out if call.z_ is None else out * functional.silu(call.z_[where][..., tokens].float())


def _chunks(call: Arguments, row: int, length: int, slots: list[int]) -> list[tuple[int, int]]:
    """With prefix caching, a sequence leaves its state in a slot after each chunk: (tokens so far, slot)."""
    size, bounds, last_chunks = call.block_size, call.cu_chunk_seqlen, call.last_chunk_indices
    first_block, last_block = call.block_idx_first_scheduled_token, call.block_idx_last_scheduled_token
    if first_block is None:
        return [(length, slots[0])]
    ends, start = [*range(size, length, size), length], 0
    if bounds is not None:
        own = bounds[last_chunks[row - 1] + 1 if row else 0 : last_chunks[row] + 2]
        ends = (own[1:] - own[0]).tolist()
        start = int(first_block[row]) * size + max(size - ends[0], 0)
    blocks = [*((start + end - 1) // size for end in ends[:-1]), int(last_block[row])]
    return [(end, slots[block]) for end, block in zip(ends, blocks)]


def selective_scan(call: Arguments) -> None:
    has_values = call.has_values()
    call.may_lack("null_block_id pad_slot_id")
    bounds, states, tables, first_slots = (
        call.query_start_loc,
        call.ssm_states,
        call.cache_indices,
        call.initial_state_idx,
    )
    padding = call.pad_slot_id if call.null_block_id is None else call.null_block_id
    for row in range(len(call.u) if bounds is None else len(bounds) - 1):
        slots = [row] if tables is None else tables[row].view(-1).tolist()
        source = slots[0 if first_slots is None else first_slots[row]]
        where = (row,) if bounds is None else ()
        first, last = (0, call.u.shape[-1]) if bounds is None else bounds[row : row + 2].tolist()
        if (tables is not None and source == padding) or first == last:
            continue
        chunks = _chunks(call, row, last - first, slots)
        checked(torch.tensor([source, *(slot for _, slot in chunks)]), len(states), "state")
        if not has_values:
            continue
        is_resumed = call.has_initial_state is not None and call.has_initial_state[row]
        state, start = states[source].float().clone() if is_resumed else torch.zeros(states.shape[1:]), first
        for end, slot in chunks:
            tokens, start = slice(start, first + end), first + end
            (call.delta if call.z_ is None else call.z_)[where][..., tokens] = _scan(
                call, state, where, tokens
            )
            states[slot] = state


def _heads(mixed: Tensor, key_heads: int, width: int) -> list[Tensor]:
    """Queries and keys of length one, and values."""
    *parts, values = mixed.float().unflatten(1, (-1, width)).tensor_split([key_heads, 2 * key_heads], 1)
    return [*(part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in parts), values]


def _gates(call: Arguments) -> tuple[Tensor, Tensor]:
    """The log of each head's decay, and the rate at which it learns."""
    return -call.A_log.exp() * functional.softplus(call.a.float() + call.dt_bias), call.b.float().sigmoid()


def convolve_for_delta_net(call: Arguments) -> None:
    bounds, null = call.query_start_loc.tolist(), call.null_block_id
    slots = call.cache_indices[: len(bounds) - 1]
    is_used = (call.query_start_loc.diff() > 0) & ((slots != null) | (null < 0))
    checked(slots[is_used], call.shape_of("conv_states")[0], "state")
    weight, states, inputs, is_resumed = call.weight.float(), call.conv_states, call.x, call.has_initial_state
    (decays, rates), kept = _gates(call), weight.shape[1] - 1
    gates = (decays.exp() if call.output_g_exp else decays, rates * call.beta_scale)
    outs, shape = (call.q, call.k, call.v, call.g, call.beta), (call.num_k_heads, call.head_dim)
    for row in is_used.nonzero().flatten().tolist():
        tokens, state = slice(*bounds[row : row + 2]), states[slots[row], :, :kept]
        history = torch.cat([state if is_resumed[row] else torch.zeros_like(state), inputs[tokens].T], 1)
        state.copy_(history[:, -kept:])
        mixed = functional.silu((history.float().unfold(1, kept + 1, 1) * weight[:, None]).sum(-1)).T
        for out, values in zip(outs, (*_heads(mixed, *shape), *(gate[tokens] for gate in gates))):
            out[tokens] = values.reshape(out[tokens].shape)


def decode_delta_net(call: Arguments) -> None:
    """Each drafted token leaves its state in a slot of its own. Slot 0 is the null block."""
    tables, (count, heads, _, width) = call.state_indices, call.shape_of("state")
    checked(tables.clamp(min=0), count, "state")
    call.ignore("enable_pdl")
    states, mixed, bounds, scale = call.state, call.mixed_qkv, call.cu_seqlens.tolist(), call.scale
    key_heads = (mixed.shape[1] // width - heads) // 2
    queries, keys, values = (part[..., None] for part in _heads(mixed, key_heads, width))
    queries, keys = (part.repeat_interleave(heads // key_heads, 1) for part in (queries, keys))
    (decays, rates), out = _gates(call), torch.zeros(values.shape[:3])
    for slots, accepted, first, last in zip(
        tables.tolist(), call.num_accepted_tokens.tolist(), bounds, bounds[1:]
    ):
        if not 0 < accepted <= len(slots) or slots[accepted - 1] <= 0 or last - first > len(slots):
            continue
        state = states[slots[accepted - 1]].float()
        for token, slot in zip(range(first, last), slots):
            state = state * decays[token].exp().view(-1, 1, 1)
            state += (values[token] - state @ keys[token]) * rates[token].view(-1, 1, 1) * keys[token].mT
            out[token] = (state @ queries[token])[..., 0] * scale
            if slot > 0:
                states[slot] = state
    gate = (torch.sigmoid if call.output_gate_activation == "sigmoid" else functional.silu)(
        call.output_gate.float()
    )
    out = rms(out.to(mixed.dtype), call.norm_eps) * call.norm_weight * gate.view(out.shape)
    call.out.view(-1, heads, width)[: bounds[-1]] = out[: bounds[-1]]


OPERATORS: dict[str, Kernel] = {
    "_C::selective_scan_fwd": Kernel(selective_scan, writes="delta z_ ssm_states"),
    "_C::gdn_prefill_conv": Kernel(convolve_for_delta_net),
    "_C::fused_gdn_decode_post_conv_mtp": Kernel(decode_delta_net),
}
