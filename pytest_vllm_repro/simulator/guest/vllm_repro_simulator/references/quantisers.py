"""Quantisers to FP8, INT8 and FP4, alone and after a norm or an activation."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .activations import situ
from .contract import KNOWN_RELEASES, Arguments, Kernel
from .formats import (
    FP8,
    largest,
    memory_of,
    narrowed,
    packed,
    power_of_two_above,
    swizzle_into,
    to_e2m1,
    to_e8m0,
)
from .layers import normalised

Source = Callable[[Arguments], Tensor]
"""Gives the values that a kernel goes on to quantise."""


def _given(call: Arguments) -> Tensor:
    return call.input


def _norm(call: Arguments) -> Tensor:
    call.may_lack("residual")
    return normalised(call, call.input if call.residual is None else call.residual.add_(call.input))


def _norm_of_wide_sum(call: Arguments) -> Tensor:
    """The dynamic quantisers do not round the sum, and they round the norm before its weight."""
    values = call.input.float()
    if call.residual is not None:
        values = values + call.residual
        call.residual.copy_(values)
    return functional.rms_norm(values, values.shape[-1:], eps=call.epsilon).to(call.input.dtype) * call.weight


def _silu(call: Arguments) -> Tensor:
    gate, values = call.input.chunk(2, -1)
    return functional.silu(gate) * values


def _wide_silu(call: Arguments) -> Tensor:
    gate, values = call.input.float().chunk(2, -1)
    return functional.silu(gate) * values


def _rounded_silu(call: Arguments) -> Tensor:
    return _wide_silu(call).to(call.input.dtype)


def _rows(values: Tensor) -> Tensor:
    return values.float().reshape(-1, values.shape[-1])


def _inverse(scales: Tensor) -> Tensor:
    """A scale of zero belongs to values that are all zero."""
    return scales.reciprocal().nan_to_num(posinf=0)


def _store(out: Tensor, scaled: Tensor) -> None:
    out.copy_(narrowed(scaled, out.dtype).view(out.shape))


def with_static_scale(source: Source, call: Arguments) -> None:
    call.may_lack("group_shape")
    rows, scale, shape = _rows(source(call)), call.scale, call.group_shape
    if scale.ndim == 1 and len(scale) > 1:
        scale = scale[None] if shape[0] in (-1, len(rows)) else scale[:, None]
    down, across = scale.shape if scale.ndim == 2 else (1, 1)
    groups = rows.view(down, len(rows) // down, across, -1)
    _store(call.result, groups * _inverse(scale).reshape(down, 1, across, 1))


def with_tensor_scale(call: Arguments) -> None:
    memory_of(call.scale)[0] = scale = call.input.abs().max().float() / largest(call.result.dtype)
    _store(call.result, _rows(call.input) * _inverse(scale))


def _scales(peaks: Tensor, dtype: torch.dtype, bound: Tensor | None = None) -> Tensor:
    least = 1 / (largest(dtype) * 512) if dtype.is_floating_point else torch.finfo(torch.float32).eps
    return ((peaks if bound is None else peaks.minimum(bound)) / largest(dtype)).clamp(min=least)


def _in_groups(values: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The values as [row, group, place in group], and each group's largest magnitude."""
    groups = _rows(values).unflatten(1, (-1, size))
    return groups, groups.abs().amax(-1)


def with_token_scales(source: Source, call: Arguments) -> None:
    rows, peaks = _in_groups(source(call), call.shape_of("result")[-1])
    scales = _scales(peaks, call.result.dtype, call.scale_ub)
    memory_of(call.scale)[: len(rows)] = scales.flatten()
    _store(call.result, rows / scales[..., None])


def _store_scales(out: Tensor, scales: Tensor, column_stride: int | None) -> None:
    strides = (1, column_stride) if column_stride else (scales.shape[1], 1)
    out.as_strided(scales.shape, strides).copy_(scales)


def norm_with_group_scales(call: Arguments) -> None:
    groups, peaks = _in_groups(_norm_of_wide_sum(call), call.group_size)
    scales, outer = _scales(peaks, call.result.dtype, call.scale_ub), call.scale.stride(1)
    _store_scales(call.scale, scales, -(-len(scales) // outer) * outer if call.is_scale_transposed else None)
    _store(call.result, groups / scales[..., None])


def silu_with_group_scales(call: Arguments) -> None:
    groups, peaks = _in_groups(_wide_silu(call), call.group_size)
    # This kernel bounds the scale, where the others bound the magnitude.
    scales = _scales(peaks, call.out.dtype, None if call.scale_ub is None else call.scale_ub * largest(FP8))
    _store_scales(call.scales, scales, len(scales) if call.is_scale_transposed else None)
    _store(call.out, groups / scales[..., None])


def situ_with_group_scales(call: Arguments) -> None:
    """The rows past the tokens in use get a scale of one."""
    out, tokens, top_k = call.out.flatten(0, -2), call.num_valid_tokens, call.topk
    count = len(out) if tokens is None else max(int(tokens) * top_k, 0)
    values = situ(call.input.flatten(0, -2)[:count], call.beta, call.linear_beta)
    groups, peaks = _in_groups(values, call.group_size or out.shape[1])
    scales = peaks.clamp(min=1e-30) / largest(FP8)
    call.scale.view(len(out), -1).fill_(1)[:count] = scales
    _store(out[:count], groups * scales.reciprocal()[..., None])


def _quantise_groups(call: Arguments, low: float, high: float, *, powers: bool) -> Tensor:
    groups, peaks = _in_groups(call.input, call.group_size)
    scales = peaks.clamp(min=call.eps) / high
    scales = power_of_two_above(scales.clamp(min=1e-10)) if powers else scales
    # A cast cuts an integer's fraction off, here as in the kernel.
    memory_of(call.output_q)[: groups.numel()] = (groups / scales[..., None]).clamp_(low, high).flatten()
    return scales


def with_group_scales(call: Arguments) -> None:
    call.may_lack("fp8_min fp8_max int8_min int8_max scale_ue8m0")
    call.ignore("dummy_is_scale_transposed dummy_is_tma_aligned")
    low, high = call.fp8_min or call.int8_min, call.fp8_max or call.int8_max
    scales, out = _quantise_groups(call, low, high, powers=call.scale_ue8m0), call.output_s
    _store_scales(out, scales, out.stride(1) if out.stride(0) < out.stride(1) else None)


def with_packed_exponents(call: Arguments) -> None:
    """DeepGEMM on Blackwell takes four groups' exponents in a word, and the words column by column."""
    exponents = to_e8m0(_quantise_groups(call, call.fp8_min, call.fp8_max, powers=True))
    rows, columns = exponents.shape
    words = functional.pad(exponents, (0, -columns % 4, 0, -rows % 4)).view(torch.int32).T.flatten()
    memory_of(call.output_s_packed)[: len(words) - -rows % 4] = words[: len(words) - -rows % 4]
    call.output_q.flatten(0, -2)[rows : rows + -rows % 4].zero_()


def silu_of_each_expert(call: Arguments) -> None:
    """Each expert has a number of rows in use. Scales are floats, or exponents that are packed in words."""
    call.may_lack("clamp_limit")
    out, limit, powers = call.y_s, call.clamp_limit or torch.inf, call.use_ue8m0
    for expert, count in enumerate(call.counts.tolist()):
        gate, values = call.input[expert, :count].chunk(2, -1)
        groups, peaks = _in_groups(functional.silu(gate.clamp(max=limit)) * values.clamp(-limit, limit), 128)
        # This kernel rounds every step to 16 bits.
        scales = peaks.bfloat16().clamp(min=1e-10) * torch.tensor([1 / largest(FP8)]).bfloat16()
        scales = scales.log2().ceil().exp2() if powers else scales
        _store(call.y_q[expert, :count], groups.bfloat16() * scales.reciprocal()[..., None])
        if out.dtype == torch.int32:
            scales = functional.pad(to_e8m0(scales.float()), (0, -scales.shape[1] % 4)).view(torch.int32)
        out[expert, :count] = scales


def to_int8(call: Arguments) -> None:
    rows = _rows(call.input)
    scaled = rows / call.scale if call.azp is None else (rows * call.scale.reciprocal()).round() + call.azp
    _store(call.result, scaled)


def to_int8_by_token(call: Arguments) -> None:
    rows = _rows(call.input)
    if call.azp is None:
        peaks = rows.abs().amax(1, keepdim=True)
        scales, scaled = peaks / 127, rows * (127 / peaks).nan_to_num(posinf=0)
    else:
        low, high = rows.aminmax(dim=1, keepdim=True)
        scales = (high - low) / 255
        zeros = (-128 - low / scales).round()
        memory_of(call.azp)[: len(rows)] = zeros.flatten()
        scaled = (rows * scales.reciprocal()).round() + zeros
    memory_of(call.scale)[: len(rows)] = scales.flatten()
    _store(call.result, scaled)


def _fp4(values: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The pairs of codes and the bytes of the scales: NVFP4 with a global scale, and MXFP4 without."""
    groups, peaks = _in_groups(values, 32 if global_scale is None else 16)
    if global_scale is None:
        exponents = ((peaks.view(torch.int32) + (1 << 21) >> 23) - 2).clamp(0, 254)
        stored, scales = exponents.to(torch.uint8), (exponents << 23).view(torch.float32)
    else:
        stored = narrowed(global_scale * (peaks / 6), FP8)
        scales = stored.float() / global_scale
    codes = to_e2m1(groups * _inverse(scales)[..., None])
    return packed(codes.flatten(1), 4), stored.view(torch.uint8)


def to_nvfp4(call: Arguments) -> None:
    call.may_lack("output output_scale is_sf_swizzled_layout")
    out, out_scales = call.returned if call.output is None else (call.output, call.output_scale)
    # The output may be wider than the input, for a product that needs a multiple of its tile.
    values = functional.pad(call.input, (0, 2 * out.shape[-1] - call.input.shape[-1]))
    pairs, scales = _fp4(values, call.input_scale)
    out.copy_(pairs)
    if call.is_sf_swizzled_layout is False:
        memory_of(out_scales).view(torch.uint8)[: scales.numel()] = scales.flatten()
    else:
        swizzle_into(out_scales, scales)


def silu_to_nvfp4(call: Arguments) -> None:
    pairs, scales = _fp4(_rounded_silu(call), call.input_global_scale)
    call.result.copy_(pairs)
    swizzle_into(call.result_block_scale, scales)


def experts_to_fp4(source: Source, call: Arguments) -> None:
    call.may_lack("input_global_scale")
    call.ignore("n_experts sorted_expert_ids")
    values, bounds, global_scales = (
        source(call),
        call.input_offset_by_experts.tolist(),
        call.input_global_scale,
    )
    starts = call.output_scale_offset_by_experts.tolist()
    out, out_scales = call.output, call.output_scale
    for expert, (first, last) in enumerate(zip(bounds, bounds[1:])):
        if last > first:
            out[first:last], scales = _fp4(
                values[first:last], None if global_scales is None else global_scales[expert]
            )
            swizzle_into(out_scales[starts[expert] :], scales)


_packing = functools.partial(Kernel, releases=KNOWN_RELEASES)
OPERATORS: dict[str, Kernel] = {
    "_C::static_scaled_fp8_quant": Kernel(functools.partial(with_static_scale, _given)),
    "_C::rms_norm_static_fp8_quant": Kernel(functools.partial(with_static_scale, _norm)),
    "_C::fused_add_rms_norm_static_fp8_quant": Kernel(functools.partial(with_static_scale, _norm)),
    "_C::silu_and_mul_quant": Kernel(functools.partial(with_static_scale, _silu)),
    "_C::dynamic_scaled_fp8_quant": Kernel(with_tensor_scale),
    "_C::dynamic_per_token_scaled_fp8_quant": Kernel(functools.partial(with_token_scales, _given)),
    "_C::rms_norm_dynamic_per_token_quant": Kernel(functools.partial(with_token_scales, _norm_of_wide_sum)),
    "_C::rms_norm_per_block_quant": Kernel(norm_with_group_scales),
    "_C::silu_and_mul_per_block_quant": Kernel(silu_with_group_scales),
    "_C::situ_and_mul_quant": Kernel(situ_with_group_scales),
    "_C::per_token_group_fp8_quant": Kernel(with_group_scales),
    "_C::per_token_group_quant_int8": Kernel(with_group_scales),
    "_C::static_scaled_int8_quant": Kernel(to_int8),
    "_C::dynamic_scaled_int8_quant": Kernel(to_int8_by_token),
    "_C::per_token_group_fp8_quant_packed": _packing(with_packed_exponents),
    "_C::persistent_masked_m_silu_mul_quant": _packing(silu_of_each_expert),
    "_C::scaled_fp4_quant": _packing(to_nvfp4),
    "_C::silu_and_mul_nvfp4_quant": _packing(silu_to_nvfp4),
    "_C::scaled_fp4_experts_quant": _packing(functools.partial(experts_to_fp4, _given)),
    "_C::mxfp4_experts_quant": _packing(functools.partial(experts_to_fp4, _given)),
    "_C::silu_and_mul_scaled_fp4_experts_quant": _packing(functools.partial(experts_to_fp4, _rounded_silu)),
    "_C::silu_and_mul_mxfp4_experts_quant": _packing(functools.partial(experts_to_fp4, _rounded_silu)),
}
