"""torch's uniform, normal and exponential numbers, in the order in which its CUDA kernels draw them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .card import native

_BLOCK, _PER_DRAW = 256, 4
_AT_ONCE, _WORTH_THREADS = 2**20, 2**22
_FORMATS = (torch.float32, torch.bfloat16, torch.float16)  # The native half numbers them in this order.
# Unlike the library's other calls, this one lets Python's other threads run.
_philox = ctypes.CDLL(native._name).simulator_philox
_philox.argtypes = (
    ctypes.c_void_p,
    ctypes.c_int,
    *[ctypes.c_uint64] * 4,
    *[ctypes.c_float] * 3,
)


def _normal(unit: Tensor, mean: float = 0, deviation: float = 1) -> Tensor:
    """Box and Muller's method turns each pair into two numbers."""
    radius, angle = unit[:, ::2].log().mul_(-2).sqrt_().mul_(deviation), unit[:, 1::2] * math.tau
    return torch.stack([angle.sin().mul_(radius), angle.cos().mul_(radius)], 2).add_(mean)


def _exponential(unit: Tensor, rate: float = 1) -> Tensor:
    return unit.log_().clamp_(max=-torch.finfo(torch.float32).eps / 2).div_(-rate)


_FROM_UNIT: dict[str, Callable[..., Tensor]] = {"normal_": _normal, "exponential_": _exponential}
DRAWS = frozenset({"uniform_", *_FROM_UNIT})


def follows_card(tensor: Tensor) -> bool:
    return tensor.dtype in _FORMATS and tensor.is_contiguous()


def _uniform_range(tensor: Tensor, low: float = 0, high: float = 1) -> tuple[float, float, float]:
    """Return the start, the span and the excluded end, as the tensor's type rounds them."""
    start, end = tensor.new_tensor([low, high]).float()
    return float(start), float(end - start), float(end)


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
    seed = generator.initial_seed()

    def fill(out: Tensor, first_round: int, *bounds: float) -> Tensor:
        layout = (out.data_ptr(), _FORMATS.index(out.dtype), out.numel())
        _philox(*layout, seed, first_round, threads, *bounds)
        return out

    if name == "uniform_":
        bounds = _uniform_range(tensor, *parameters)
        if count <= _WORTH_THREADS:
            return fill(tensor, first, *bounds)
        rounds = -(-count // (per_round * torch.get_num_threads()))
        parts = tensor.view(-1).split(rounds * per_round)
        with ThreadPoolExecutor(len(parts)) as pool:
            list(pool.map(lambda at: fill(parts[at], first + at * rounds, *bounds), range(len(parts))))
        return tensor
    for part in tensor.view(-1).split(max(_AT_ONCE // per_round, 1) * per_round):
        unit = tensor.new_empty(-(-len(part) // per_round), _PER_DRAW, threads, dtype=torch.float32)
        fill(unit, first, 0, 1, math.nan)
        part.copy_(_FROM_UNIT[name](unit, *parameters).view(-1)[: len(part)])
        first += len(unit)
    return tensor
