"""Norms, rotary embeddings, activations and penalties."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .contract import Arguments, Kernel, NoValues, checked, quantised


def _normalised(call: Arguments, values: Tensor) -> Tensor:
    normal = functional.rms_norm(values.float(), values.shape[-1:], eps=call.epsilon).to(values.dtype)
    return normal if call.weight is None else normal * call.weight


def rms_norm(call: Arguments) -> None:
    call.result.copy_(_normalised(call, call.input))


def add_and_rms_norm(call: Arguments) -> None:
    call.input.copy_(_normalised(call, call.residual.add_(call.input)))


def _gemma_normalised(call: Arguments, values: Tensor) -> Tensor:
    call.ignore("enable_pdl")
    weight = call.weight.float() + 1
    return functional.rms_norm(values.float(), values.shape[-1:], weight, call.eps).to(values.dtype)


def gemma_norm(call: Arguments) -> None:
    call.ignore("out")
    call.returned.copy_(_gemma_normalised(call, call.input))


def add_and_gemma_norm(call: Arguments) -> None:
    call.input.copy_(_gemma_normalised(call, call.residual.add_(call.input)))


def rotate(call: Arguments) -> None:
    has_values, table = call.has_values(), call.cos_sin_cache
    positions = checked(call.positions, len(table), "position")
    if not has_values:
        return
    cos, sin = table[positions].float().unsqueeze(-2).chunk(2, -1)
    half = cos.shape[-1]
    for tensor in (call.query, call.key):
        if tensor is not None:
            heads = tensor.view(*cos.shape[:-2], -1, call.head_size)[..., : 2 * half]
            first, second = heads.chunk(2, -1) if call.is_neox else (heads[..., ::2], heads[..., 1::2])
            turned = (first * cos - second * sin, second * cos + first * sin)
            first.copy_(turned[0])
            second.copy_(turned[1])


def gated(activation: Callable[[Tensor], Tensor], call: Arguments) -> None:
    call.may_lack("out result")
    gate, values = call.input.chunk(2, -1)
    (call.out if call.result is None else call.result).copy_(activation(gate) * values)


def penalise_repetition(call: Arguments) -> None:
    logits = call.logits
    penalties = torch.where(call.prompt_mask | call.output_mask, call.repetition_penalties[:, None], 1)
    logits.copy_(torch.where(logits > 0, logits / penalties, logits * penalties))


def quantise_to_fp8(call: Arguments) -> None:
    if call.scale.numel() > 1:
        raise NoValues("a scale for each group")
    call.ignore("group_shape")
    call.result.copy_(quantised(call.input, call.scale, call.result.dtype))


OPERATORS: dict[str, Kernel] = {
    "_C::rms_norm": Kernel(rms_norm),
    "_C::fused_add_rms_norm": Kernel(add_and_rms_norm),
    "_C::rotary_embedding": Kernel(rotate),
    "_C::silu_and_mul": Kernel(functools.partial(gated, functional.silu)),
    "_C::gelu_and_mul": Kernel(functools.partial(gated, functional.gelu)),
    "_C::gelu_tanh_and_mul": Kernel(
        functools.partial(gated, functools.partial(functional.gelu, approximate="tanh"))
    ),
    "_C::apply_repetition_penalties_": Kernel(penalise_repetition),
    "_C::static_scaled_fp8_quant": Kernel(quantise_to_fp8),
}
