"""Activations, with and without a gate."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .contract import Arguments, Kernel, NoValues

_gelu_tanh = functools.partial(functional.gelu, approximate="tanh")


def _relu_squared(values: Tensor) -> Tensor:
    return values.relu().square()


def _gated(activation: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    gate, values = values.chunk(2, -1)
    return activation(gate) * values


def _clamped_silu(values: Tensor, limit: float, alpha: float | None, beta: float | None) -> Tensor:
    gate, linear = values.chunk(2, -1)
    gate = gate.clamp(max=limit).float()
    return (gate * (gate * (alpha or 1)).sigmoid()).to(values.dtype) * (
        linear.clamp(-limit, limit).float() + (beta or 0)
    )


def _interleaved_silu(values: Tensor, limit: float, alpha: float) -> Tensor:
    return _clamped_silu(torch.cat([values[..., ::2], values[..., 1::2]], -1).float(), limit, alpha, 1)


def _silu_then_clamp(values: Tensor, limit: float) -> Tensor:
    gate, linear = values.float().chunk(2, -1)
    return functional.silu(gate).clamp(max=limit) * linear.clamp(-limit, limit)


def situ(values: Tensor, beta: float, linear_beta: float) -> Tensor:
    gate, linear = values.float().chunk(2, -1)
    linear = linear_beta * (linear / linear_beta).tanh() if linear_beta > 0 else linear
    return (beta * (gate / beta).tanh() * gate.sigmoid() * linear).to(values.dtype)


def _kernel(function: Callable[..., Tensor], options: str = "", optional: str = "") -> Kernel:
    """`function` takes the input, and then the arguments that `options` names."""

    def reference(call: Arguments) -> None:
        call.may_lack(f"out result {optional}")
        values = function(call.input, *(getattr(call, name) for name in options.split()))
        out = call.out if call.result is None else call.result
        out.copy_(values.view(out.shape))

    return Kernel(reference)


def in_used_rows(call: Arguments) -> None:
    """The input is one matrix or one for each expert, and each has a number of rows in use."""
    limit, alpha, beta, betas = (
        call.clamp_limit,
        call.alpha,
        call.beta,
        (call.situ_beta, call.situ_linear_beta),
    )
    functions: dict[str, Callable[[Tensor], Tensor]] = {
        "silu": functools.partial(_gated, functional.silu),
        "gelu": functools.partial(_gated, functional.gelu),
        "gelu_tanh": functools.partial(_gated, _gelu_tanh),
        "silu_with_clamp": lambda values: _clamped_silu(values, limit, 1, 0),
        "swigluoai": lambda values: _interleaved_silu(values, limit, alpha),
        "swigluoai_uninterleave": lambda values: _clamped_silu(values, limit, alpha, beta),
        "swiglustep": lambda values: _silu_then_clamp(values, limit),
        "situ": lambda values: situ(values, *betas),
        "silu_no_mul": functional.silu,
        "gelu_no_mul": functional.gelu,
        "gelu_tanh_no_mul": _gelu_tanh,
        "relu2_no_mul": _relu_squared,
    }
    if call.activation not in functions:
        raise NoValues(call.activation)
    batches, outs = (part if part.ndim == 3 else part[None] for part in (call.input, call.out))
    for batch, out, count in zip(batches, outs, call.valid_token_counts.clamp(min=0).tolist()):
        out[:count] = functions[call.activation](batch[:count])


OPERATORS: dict[str, Kernel] = {
    "_C::silu_and_mul": _kernel(functools.partial(_gated, functional.silu)),
    "_C::gelu_and_mul": _kernel(functools.partial(_gated, functional.gelu)),
    "_C::gelu_tanh_and_mul": _kernel(functools.partial(_gated, _gelu_tanh)),
    "_C::mul_and_silu": _kernel(
        lambda values: _gated(functional.silu, values.roll(values.shape[-1] // 2, -1))
    ),
    "_C::fatrelu_and_mul": _kernel(
        lambda values, least: _gated(lambda gate: torch.where(gate.float() > least, gate, 0), values),
        "threshold",
    ),
    "_C::silu_and_mul_with_clamp": _kernel(_clamped_silu, "limit alpha beta", optional="alpha beta"),
    "_C::swigluoai_and_mul": _kernel(_interleaved_silu, "limit alpha"),
    "_C::situ_and_mul": _kernel(situ, "beta linear_beta"),
    "_C::gelu_new": _kernel(_gelu_tanh),
    "_C::gelu_fast": _kernel(_gelu_tanh),
    "_C::gelu_quick": _kernel(lambda values: values * (1.702 * values.float()).sigmoid()),
    "_C::relu_squared": _kernel(_relu_squared),
    "_C::masked_moe_activation": Kernel(in_used_rows),
}
