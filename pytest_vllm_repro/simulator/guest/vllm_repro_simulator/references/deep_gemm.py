"""DeepGEMM's products of FP8 matrices that have a scale for each block."""

from __future__ import annotations

import torch
from torch import Tensor

from .contract import Arguments, NoValues, checked
from .formats import from_e8m0

_BLOCK = 128


def _exponents(scales: Tensor) -> Tensor:
    return (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)


def arrange_scales(call: Arguments) -> None:
    """The result has other strides. Integers hold four exponents each, and every row has its own."""
    call.may_lack("recipe is_sfa")
    scales, arranged, rows = call.sf, call.returned, 1
    if call.recipe:
        rows = call.recipe[int(len(call.recipe) == 3 and not call.is_sfa)]
    call.ignore_the_rest()
    if arranged.dtype != scales.dtype:
        exponents = _exponents(scales).repeat_interleave(rows, -2)[..., : arranged.shape[-2], :]
        scales = (
            torch.nn.functional.pad(exponents, (0, -exponents.shape[-1] % 4)).contiguous().view(torch.int32)
        )
    arranged.copy_(scales)


def scaled(values: Tensor, scales: Tensor, rows: int, columns: int = _BLOCK) -> Tensor:
    """Return a matrix as floats. Each scale covers a block of `rows` by `columns`."""
    if values.dtype != torch.float8_e4m3fn:
        raise NoValues("FP4 values")
    if scales.dtype == torch.int32:
        # `contiguous` would keep the odd stride of a dimension of one.
        scales, rows = from_e8m0(scales.new_empty(scales.shape).copy_(scales)), 1
    spread = scales.repeat_interleave(rows, 0)[: len(values)].repeat_interleave(columns, 1)
    return values.float() * spread[:, : values.shape[1]]


def _multiplied(call: Arguments, left: tuple[Tensor, ...], right: tuple[Tensor, ...]) -> Tensor:
    call.ignore("compiled_dims expected_m ensure_zero_padding")
    call.may_lack("recipe_a recipe_b")
    rows, columns, depth = call.recipe or (1, _BLOCK, _BLOCK)
    blocks = call.recipe_a or (rows, depth), call.recipe_b or (columns, depth)
    # Since Blackwell a kernel keeps only the exponent of a scale.
    keeps_exponents = not call.disable_ue8m0_cast and torch.cuda.get_device_capability()[0] >= 10
    factors = []
    for (values, scales), block in zip((left, right), blocks):
        if keeps_exponents and scales.is_floating_point():
            scales = (_exponents(scales).int() << 23).view(torch.float32)
        factors.append(scaled(values, scales, *block))
    return factors[0] @ factors[1].T


def product(call: Arguments) -> None:
    result = _multiplied(call, call.a, call.b)
    call.d.copy_(result if call.c is None else result + call.c)


def product_and_squares(call: Arguments) -> None:
    """The caller adds up the splits, so the first one gets the whole of each sum."""
    call.ignore("num_splits")
    left = call.a.float()
    for out, sums in ((call.d, left @ call.b.float().T), (call.sqr_sum, left.square().sum(-1))):
        out.zero_().view(-1, *sums.shape)[0] = sums


def product_by_rows(call: Arguments) -> None:
    """Each row names its group, and -1 marks padding."""
    call.may_lack("grouped_layout m_indices")
    has_values = call.has_values()
    groups = call.m_indices if call.grouped_layout is None else call.grouped_layout
    left, right, out = call.a, call.b, call.d
    used = checked(groups[groups >= 0].unique(), len(right[0]), "group").tolist()
    for group in used if has_values else ():
        rows = (groups == group).nonzero().flatten()
        own = (left[0].view(torch.uint8)[rows].view(left[0].dtype), left[1][rows])
        out[rows] = _multiplied(call, own, tuple(part[group] for part in right)).to(out.dtype)
    if not used:
        call.ignore_the_rest()


def product_by_counts(call: Arguments) -> None:
    left, right, out = call.a, call.b, call.d
    for group, count in enumerate(call.masked_m.tolist()):
        own = tuple(part[group, :count] for part in left)
        out[group, :count] = _multiplied(call, own, tuple(part[group] for part in right))
