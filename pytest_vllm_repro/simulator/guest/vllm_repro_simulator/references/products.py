"""CUTLASS's products of FP8, INT8 and FP4 matrices, and the plain products that some models use."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .contract import KNOWN_RELEASES, Arguments, Kernel, checked
from .formats import from_fp4, memory_of

_BLOCK = 128


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Sums of bytes are exact on a card, which 32-bit floats would not be."""
    return left.float() @ right.float() if left.is_floating_point() else torch._int_mm(left, right)


def scaled(call: Arguments) -> None:
    call.may_lack("azp_adj azp")
    left, right, by_row, by_column = call.a, call.b, call.a_scales, call.b_scales
    (rows, depth), columns = left.shape, right.shape[1]
    if by_row.numel() in (1, rows) and by_column.numel() in (1, columns):
        product = _product(left, right)
        if call.azp_adj is not None:
            product -= call.azp_adj.view(1, -1) * (1 if call.azp is None else call.azp.view(-1, 1))
        product = by_row.reshape(-1, 1) * (by_column.reshape(1, -1) * product)
    else:
        # The kernel takes both tables of scales column by column, whatever their strides say.
        by_row = by_row.as_strided(by_row.shape, (1, rows)).repeat_interleave(_BLOCK, 1)
        by_column = by_column.as_strided(by_column.shape, (1, len(by_column))).T
        by_column = by_column.repeat_interleave(_BLOCK, 1).repeat_interleave(_BLOCK, 0)
        product = (left.float() * by_row[:, :depth]) @ (right.T.float() * by_column[:columns, :depth]).T
    call.out.copy_(product if call.bias is None else product + call.bias)


def of_fp4(call: Arguments) -> None:
    call.may_lack("bias")
    left, right = (call.a, call.block_scale_a), (call.b, call.block_scale_b)
    product = from_fp4(*left, 16) @ from_fp4(*right, 16).T * call.alpha
    call.out.copy_(product if call.bias is None else product + call.bias)


def rows_of_experts(call: Arguments, width: int, rows: int) -> Iterator[tuple[int, slice]]:
    """A problem is (rows, width, depth). For a small batch its first two may be swapped."""
    sizes, starts = call.problem_sizes, call.expert_offsets
    counts = sizes[:, 0 if (sizes[:, 1] == width).all() else 1]
    checked((starts[: len(counts)] + counts - 1)[counts > 0], rows, "row")
    for expert, (first, count) in enumerate(zip(starts.tolist(), counts.tolist())):
        if count:
            yield expert, slice(first, first + count)


def for_experts(call: Arguments) -> None:
    call.ignore("a_strides b_strides c_strides per_act_token per_out_ch")
    left, out, by_row = call.a_tensors, call.out_tensors, call.a_scales.reshape(-1, 1)
    weights = memory_of(call.b_tensors).view(-1, out.shape[1], left.shape[1])
    by_column = call.b_scales.reshape(len(weights), -1)
    for expert, rows in rows_of_experts(call, out.shape[1], len(left)):
        product = by_column[expert] * _product(left[rows], weights[expert].T)
        out[rows] = (by_row[rows] if len(by_row) > 1 else by_row) * product


def of_fp4_for_experts(call: Arguments) -> None:
    call.may_lack("alphas")
    left, weights, out, alphas = call.a, call.b, call.out, call.alphas
    scales, weight_scales, starts = call.a_blockscale, call.b_blockscales, call.sf_offsets
    group = 32 if alphas is None else 16
    for expert, rows in rows_of_experts(call, out.shape[1], len(left)):
        own = from_fp4(left[rows], scales[starts[expert] :], group)
        product = own @ from_fp4(weights[expert], weight_scales[expert], group).T
        out[rows] = product if alphas is None else product * alphas[expert]


def plain(call: Arguments) -> None:
    call.ignore("enable_pdl")
    call.output.copy_(_product(call.mat_a, call.mat_b))


def for_router(call: Arguments) -> None:
    call.output.copy_(_product(call.mat_a, call.mat_b.T))


def for_router_with_bias(call: Arguments) -> None:
    call.output.copy_(_product(call.input, call.weights.T) + call.bias)


OPERATORS: dict[str, Kernel] = {
    "_C::cutlass_scaled_mm": Kernel(scaled),
    "_C::cutlass_scaled_mm_azp": Kernel(scaled),
    "_C::cutlass_moe_mm": Kernel(for_experts),
    "_C::cutlass_scaled_fp4_mm": Kernel(of_fp4, releases=KNOWN_RELEASES),
    "_C::cutlass_fp4_group_mm": Kernel(of_fp4_for_experts, releases=KNOWN_RELEASES),
    "_C::cutlass_mxfp4_group_mm": Kernel(of_fp4_for_experts, releases=KNOWN_RELEASES),
    "_C::dsv3_fused_a_gemm": Kernel(plain),
    "_C::fp32_router_gemm": Kernel(for_router),
    "_moe_C::dsv3_router_gemm": Kernel(for_router),
    "_moe_C::gpt_oss_router_gemm": Kernel(for_router_with_bias),
}
