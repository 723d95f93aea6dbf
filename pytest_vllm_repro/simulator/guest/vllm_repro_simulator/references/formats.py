"""Narrow number formats, and the ways in which kernels pack them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def memory_of(tensor: Tensor) -> Tensor:
    """A tensor as a kernel sees it that takes only its address, and so ignores its strides."""
    extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) + 1
    return tensor.as_strided((extent if tensor.numel() else 0,), (1,))


def is_all_zeros(words: Tensor) -> bool:
    """Dummy weights that are packed often are, and they are as large as real ones."""
    return not any(part.count_nonzero() for part in memory_of(words).split(2**20))


def largest(dtype: torch.dtype) -> float:
    return float((torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max)


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest number of the type, which for a large value is its largest."""
    limit = largest(dtype)
    if dtype.is_floating_point:
        return values.clamp(-limit, limit).to(dtype)
    return values.round().clamp_(-limit - 1, limit).to(dtype)


def power_of_two_above(scales: Tensor) -> Tensor:
    return ((scales.float().view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def to_e8m0(powers: Tensor) -> Tensor:
    return (powers.view(torch.int32) >> 23).to(torch.uint8)


def from_e8m0(exponents: Tensor) -> Tensor:
    return (exponents.view(torch.uint8).int() << 23).view(torch.float32)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """Give each field of 4 or 8 bits a byte of its own, along the last dimension and lowest first."""
    pairs = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def packed(fields: Tensor, bits: int) -> Tensor:
    return fields if bits == 8 else fields[..., ::2] | fields[..., 1::2] << 4


def from_e2m1(codes: Tensor) -> Tensor:
    """Each code has a byte of its own."""
    magnitudes = torch.tensor(_E2M1)
    return torch.cat([magnitudes, -magnitudes]).index_select(0, codes.flatten().int()).view(codes.shape)


def to_e2m1(values: Tensor) -> Tensor:
    """A value halfway between two codes takes the even one."""
    sizes, halfway = values.abs().contiguous(), torch.tensor(_E2M1).unfold(0, 2, 1).mean(1)
    codes = torch.bucketize(sizes, halfway[::2].contiguous(), out_int32=True)
    codes += torch.bucketize(sizes, halfway[1::2].contiguous(), out_int32=True, right=True)
    return (codes + 8 * values.signbit()).to(torch.uint8)


def _tiles(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Blackwell takes block scales in tiles of 128 rows by 4, in which every 32nd row comes next."""
    down, across = -(-rows // 128), -(-columns // 4)
    stored = memory_of(scales).view(torch.uint8)[: down * across * 512]
    return stored.view(down, across, 32, 4, 4).transpose(1, 3)


def unswizzled(scales: Tensor, rows: int, columns: int) -> Tensor:
    """The bytes of block scales as [row, column]."""
    return _tiles(scales, rows, columns).flatten(3).flatten(0, 2)[:rows, :columns]


def swizzle_into(target: Tensor, scales: Tensor) -> None:
    rows, columns = scales.shape
    tiles = _tiles(target, rows, columns)
    tiles.copy_(functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128)).view(tiles.shape))


def from_fp4(pairs: Tensor, scales: Tensor, group: int) -> Tensor:
    """A matrix with swizzled scales. NVFP4 has groups of 16 and scales in FP8, MXFP4 has 32 and exponents."""
    groups = from_e2m1(unpacked(pairs, 4)).unflatten(1, (-1, group))
    stored = unswizzled(scales, *groups.shape[:2])
    return (groups * (stored.view(FP8).float() if group == 16 else from_e8m0(stored))[..., None]).flatten(1)
