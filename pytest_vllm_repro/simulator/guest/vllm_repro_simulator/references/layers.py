"""Embeddings, norms and rotations."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .contract import Arguments, Kernel, checked


def embed(call: Arguments) -> None:
    """A rank holds a range of the vocabulary, and after some padding a range of the added tokens."""
    has_values, ids = call.has_values(), call.input_ids.flatten().long()
    first, last = call.org_vocab_start_index, call.org_vocab_end_index
    is_own = (ids >= first) & (ids < last)
    is_added = (ids >= call.added_vocab_start_index) & (ids < call.added_vocab_end_index)
    added = ids - call.added_vocab_start_index + last - first + call.num_org_vocab_padding
    rows = checked(torch.where(is_own, ids - first, added * is_added), call.shape_of("weight")[0], "token")
    if has_values:
        call.out.copy_(call.weight[rows].view(call.out.shape))
        call.out.view(torch.uint8).view(len(ids), -1)[~(is_own | is_added)] = 0


def rms(values: Tensor, epsilon: float) -> Tensor:
    return functional.rms_norm(values.float(), values.shape[-1:], eps=epsilon)


def normalised(call: Arguments, values: Tensor) -> Tensor:
    """A matrix of weights has a row for each index of the first dimension."""
    normal, weight = rms(values, call.epsilon), call.weight
    if weight is not None:
        normal *= weight if weight.ndim == 1 else weight.view(len(weight), *[1] * (values.ndim - 2), -1)
    return normal.to(values.dtype)


def rms_norm(call: Arguments) -> None:
    call.result.copy_(normalised(call, call.input))


def add_and_rms_norm(call: Arguments) -> None:
    call.input.copy_(normalised(call, call.residual.add_(call.input)))


def _gemma_normalised(call: Arguments, values: Tensor) -> Tensor:
    call.ignore("enable_pdl")
    return rms(values, call.eps) * (call.weight.float() + 1)


def gemma_norm(call: Arguments) -> None:
    call.ignore("out")
    call.returned.copy_(_gemma_normalised(call, call.input))


def add_and_gemma_norm(call: Arguments) -> None:
    call.input.copy_(_gemma_normalised(call, call.residual.add_(call.input)))


def turn(heads: Tensor, angles: Tensor, *, is_neox: bool, backwards: bool = False) -> Tensor:
    """Rotate the front of each head in place. `angles` has each token's cosines, and then its sines."""
    cos, sin = angles.unsqueeze(-2).chunk(2, -1)
    front, sin = heads[..., : angles.shape[-1]], -sin if backwards else sin
    first, second = front.chunk(2, -1) if is_neox else (front[..., ::2], front[..., 1::2])
    turned = (first * cos - second * sin, second * cos + first * sin)
    first.copy_(turned[0])
    second.copy_(turned[1])
    return heads


def angles_at(positions: Tensor, table: Tensor) -> Tensor:
    return table[checked(positions, len(table), "position")].float()


def rotate(call: Arguments) -> None:
    call.may_lack("rope_dim_offset inverse query_out key_out")
    has_values = call.has_values()
    positions = checked(call.positions, call.shape_of("cos_sin_cache")[0], "position")
    for tensor, out in ((call.query, call.query_out), (call.key, call.key_out)):
        if tensor is not None and has_values:
            heads = (tensor if out is None else out.copy_(tensor)).view(*positions.shape, -1, call.head_size)
            angles = call.cos_sin_cache[positions].float()
            turn(heads[..., call.rope_dim_offset :], angles, is_neox=call.is_neox, backwards=call.inverse)


def norm_and_rotate(call: Arguments) -> None:
    call.ignore("num_heads_v forced_token_heads_per_warp")
    heads, table, positions = (
        call.qkv.unflatten(1, (-1, call.head_dim)),
        call.cos_sin_cache,
        call.position_ids,
    )
    queries, keys = heads[:, : call.num_heads_q], heads[:, call.num_heads_q :][:, : call.num_heads_k]
    is_neox = call.is_neox
    for part, weight in ((queries, call.q_weight), (keys, call.k_weight)):
        normal = rms(part, call.eps) * weight
        part.copy_(normal if table is None else turn(normal, angles_at(positions, table), is_neox=is_neox))


def hadamard(call: Arguments) -> None:
    width = call.shape_of("x")[-1]
    values = call.x.float() * width**-0.5
    for step in range(width.bit_length() - 1):
        first, second = values.reshape(-1, 2, 1 << step).unbind(1)
        values = torch.stack([first + second, first - second], 1)
    for out in (call.returned, call.x)[: 1 + call.inplace]:
        out.copy_(values.view(out.shape))


OPERATORS: dict[str, Kernel] = {
    "_C::vocab_parallel_embedding": Kernel(embed),
    "_C::hadacore_transform": Kernel(hadamard),
    "_C::rms_norm": Kernel(rms_norm),
    "_C::fused_add_rms_norm": Kernel(add_and_rms_norm),
    "_C::rotary_embedding": Kernel(rotate),
    "_C::rotary_embedding_out": Kernel(rotate),
    "_C::fused_qk_norm_rope": Kernel(norm_and_rotate),
}
