"""torch's uniform, normal and exponential numbers, in the order in which its CUDA kernels draw them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .card import native

_BLOCK, _PER_DRAW = 256, 4
_AT_ONCE = 2**20
native.simulator_philox.argtypes = (ctypes.c_void_p, *[ctypes.c_uint64] * 4)


def _uniform(unit: Tensor, dtype: torch.dtype, low: float = 0, high: float = 1) -> Tensor:
    start, end = torch.tensor([low, high], dtype=dtype, device=unit.device).float()
    values = unit.mul_(end - start).add_(start).to(dtype)
    return values.masked_fill_(values == end, start.to(dtype))


def _normal(unit: Tensor, dtype: torch.dtype, mean: float = 0, deviation: float = 1) -> Tensor:
    """Box and Muller's method turns each pair into two numbers."""
    radius, angle = unit[:, ::2].log().mul_(-2).sqrt_().mul_(deviation), unit[:, 1::2] * math.tau
    return torch.stack([angle.sin().mul_(radius), angle.cos().mul_(radius)], 2).add_(mean)


def _exponential(unit: Tensor, dtype: torch.dtype, rate: float = 1) -> Tensor:
    return unit.log_().clamp_(max=-torch.finfo(torch.float32).eps / 2).div_(-rate)


DRAWS: dict[str, Callable[..., Tensor]] = {
    "uniform_": _uniform,
    "normal_": _normal,
    "exponential_": _exponential,
}


def follows_card(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float32, torch.float16, torch.bfloat16) and tensor.is_contiguous()


def draw(name: str, tensor: Tensor, *parameters: float, generator: torch.Generator | None = None) -> Tensor:
    """Each thread of a grid that fills the card has its own sequence, and draws four numbers at once."""
    if not (count := tensor.numel()):
        return tensor
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    blocks = card.multi_processor_count * (card.max_threads_per_multi_processor // _BLOCK)
    threads = _BLOCK * min(blocks, -(-count // _BLOCK))
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    per_round, first = _PER_DRAW * threads, generator.get_offset() // _PER_DRAW
    generator.set_offset((first - -count // per_round) * _PER_DRAW)
    for part in tensor.view(-1).split(max(_AT_ONCE // per_round, 1) * per_round):
        unit = tensor.new_empty(-(-len(part) // per_round), _PER_DRAW, threads, dtype=torch.float32)
        native.simulator_philox(unit.data_ptr(), generator.initial_seed(), first, len(unit), threads)
        part.copy_(DRAWS[name](unit, tensor.dtype, *parameters).view(-1)[: len(part)])
        first += len(unit)
    return tensor
