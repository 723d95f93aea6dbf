"""Device memory is host memory, so a CUDA tensor has a CPU twin on the same bytes."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch

from .card import native

CPU = torch.device("cpu")
_storage_at = torch._C._construct_storage_from_data_pointer


class Operand(NamedTuple):
    """A CUDA tensor as a kernel knows it: an address and a layout, which keep no memory alive."""

    address: int
    size: int
    """The bytes from its first element to the end of its last."""
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Operand:
        shape, strides, size = tensor.shape, tensor.stride(), tensor.nbytes
        if size and not tensor.is_contiguous():
            last = sum(map(operator.mul, shape, strides)) - sum(strides)
            size = (last + 1) * tensor.element_size()
        return cls(tensor.data_ptr(), size, tensor.dtype, shape, strides)

    @property
    def is_dense(self) -> bool:
        return bool(self.size == self.shape.numel() * self.dtype.itemsize)

    @property
    def lacks_values(self) -> bool:
        return bool(native.simulator_lacks_values(self.address, self.size))

    def twin(self) -> torch.Tensor:
        same_bytes = _storage_at(self.address, CPU, self.size)
        return torch.empty(0, dtype=self.dtype, device=CPU).set_(same_bytes, 0, self.shape, self.strides)

    def set_to_zero(self) -> None:
        """The pages of a dense operand stay untouched."""
        if self.is_dense:
            native.simulator_set_memory(self.address, 0, self.size)
        else:
            self.twin().zero_()


def as_launched(value: Any) -> Any:
    """Return `value` as a launch takes it: CUDA tensors by address, and the host's scalars by value."""
    if isinstance(value, torch.Tensor):
        return Operand.of(value) if value.is_cuda else value if value.ndim else value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(as_launched, value))
    return value


def on_host(value: Any) -> Any:
    """Return `value` with every CUDA tensor or operand in it replaced by its twin."""
    if isinstance(value, torch.Tensor):
        return Operand.of(value).twin() if value.is_cuda else value
    if type(value) in (list, tuple):
        return type(value)(map(on_host, value))
    return value.twin() if isinstance(value, Operand) else value


def on_card(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    copy = torch.empty_like(tensor, device=device)
    native.simulator_give_values(copy.data_ptr(), copy.nbytes)
    on_host(copy).copy_(tensor)
    return copy


def _found_in(values: Any, kind: type) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _found_in(value, kind)
    return found


def tensors_in(*values: Any) -> list[torch.Tensor]:
    return _found_in(values, torch.Tensor)


def operands_in(*values: Any) -> list[Operand]:
    return _found_in(values, Operand)


def host_generator(generator: torch.Generator | None) -> torch.Generator:
    """For what `draws` does not cover. Equal seeds give equal numbers, though not those of a real card."""
    generator = generator or torch.cuda.default_generators[torch.cuda.current_device()]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator(CPU).manual_seed(hash((generator.initial_seed(), offset)))


def hide_from_dynamo(function: Any) -> None:
    """A kernel may be called while torch.compile traces, which must not follow it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
