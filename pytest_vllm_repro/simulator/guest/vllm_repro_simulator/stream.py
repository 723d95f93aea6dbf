"""Where Python submits a kernel's work. It runs at once or at each replay, and missing values spread here."""

from __future__ import annotations

import contextlib
import ctypes
import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .card import DeviceFault, IllegalAccess, NotSimulated, context_error, errors_are_gaps, native
from .tensors import Operand, hide_from_dynamo

_NOT_SUPPORTED = 801
_INTEGERS = frozenset({torch.int16, torch.int32, torch.int64, torch.uint32, torch.uint64})
# An integer result that is larger than this is packed weights, or the order of a whole vocabulary.
_MOST_INDICES = 2**20


class Mode(enum.Enum):
    """What a kernel can do with the inputs that it has."""

    VALUES = "All inputs have values, so it computes its outputs."
    CHOICE = "It chooses indices or masks, such as tokens or experts, as if the missing values were zeros."
    CHECKS = "Its outputs get no values, so it only checks its addresses."


class Work(NamedTuple):
    kernel: str
    reads: Sequence[Operand]
    writes: Sequence[Operand]
    compute: Callable[[Mode], Mode | None]
    """It returns a mode if it could not work in the one that it was given."""


_captured: dict[int, list[Work]] = {}


def current_stream() -> int:
    stream: int = torch._C._cuda_getCurrentRawStream(-1)
    return stream


def submit(work: Work, written: Sequence[torch.Tensor], stream: int | None = None) -> None:
    """`written` are the tensors behind `work.writes`. The caller has turned `__torch_function__` off."""
    stream = current_stream() if stream is None else stream
    if graph := native.simulator_capture_id(stream):
        if graph not in _captured:
            for destroyed in iter(native.simulator_take_destroyed_graph, 0):
                _captured.pop(destroyed, None)
        nodes = _captured.setdefault(graph, [])
        nodes.append(work)
        torch.cuda.check_error(native.simulator_submit(stream, _REPLAY, len(nodes) - 1))
        return
    try:
        mode = _run(work)
    except Exception:
        with computing(work.kernel):
            raise
    if mode is not Mode.VALUES:
        for tensor in written:
            _unmark_when_freed(tensor)


def _run(work: Work) -> Mode:
    mode = mode_of(work.reads, work.writes)
    mode = work.compute(mode) or mode
    for output in work.writes:
        if mode is not Mode.CHECKS:
            native.simulator_give_values(output.address, output.size)
        if mode is Mode.CHECKS or (mode is Mode.CHOICE and not holds_indices(output)):
            native.simulator_drop_values(output.address, output.size)
    return mode


def mode_of(reads: Sequence[Operand], writes: Sequence[Operand]) -> Mode:
    missing = [operand for operand in reads if operand.lacks_values]
    if not missing:
        return Mode.VALUES
    chooses = any(
        output.dtype == torch.bool
        or (output.dtype in _INTEGERS and 0 < output.shape.numel() <= _MOST_INDICES)
        for output in writes
    )
    return Mode.CHOICE if chooses and not any(map(holds_indices, missing)) else Mode.CHECKS


def holds_indices(operand: Operand) -> bool:
    return operand.dtype in _INTEGERS or operand.dtype == torch.bool


def _replay(graph: int, place: int) -> int:
    """Return CUDA's error code, since an exception cannot pass through C."""
    work = _captured[graph][place]
    try:
        with errors_are_gaps(f"{work.kernel} in a CUDA graph"), torch._C.DisableTorchFunction():
            for operand in (*work.reads, *work.writes):
                # Only its start counts, since a KV cache that grows is mapped in parts.
                if not native.simulator_is_mapped(operand.address, min(operand.size, 1)):
                    raise IllegalAccess("its memory was freed after the capture")
            _run(work)
    except DeviceFault as fault:
        _end_context(work.kernel, fault)
    except (NotSimulated, KeyboardInterrupt, SystemExit):
        return _NOT_SUPPORTED
    return context_error.value


hide_from_dynamo(_replay)
_REPLAY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_ulonglong, ctypes.c_size_t)(_replay)


class _Mark:
    """Lives as long as a storage. torch reuses its bytes, and their next owner must not find them marked."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._range, self._unmark = (storage.data_ptr(), storage.nbytes()), native.simulator_give_values

    def __del__(self) -> None:
        self._unmark(*self._range)


def _unmark_when_freed(tensor: torch.Tensor) -> None:
    storage: Any = tensor.untyped_storage()
    # A storage that cannot be resized only borrows its bytes.
    if "_simulated_mark" not in storage.__dict__ and storage.resizable():
        storage._simulated_mark = _Mark(storage)


def drop_values(tensor: torch.Tensor) -> None:
    operand = Operand.of(tensor)
    native.simulator_drop_values(operand.address, operand.size)
    _unmark_when_freed(tensor)


def launch_only(
    launcher: Callable[..., Any], args: Any, kwargs: Any, *, shapes: bool = False
) -> tuple[Any, bool]:
    """Call a compiled launcher for its checks and allocations. Also return whether it launched a kernel.

    With `shapes`, its copies and its calls of cuBLAS are dropped too.
    """
    before = native.simulator_begin_operator(shapes)
    try:
        result = launcher(*args, **kwargs)
    finally:
        after = native.simulator_end_operator(shapes)
    return result, after != before


def raise_device_error() -> None:
    """Have torch raise the context's error in its own words."""
    torch._C._cuda_synchronize()


@contextlib.contextmanager
def computing(kernel: str) -> Iterator[None]:
    """Surround host code that does a kernel's work. A fault ends the CUDA context, as on a real card."""
    try:
        with errors_are_gaps(f"{kernel} with these arguments"), torch._C.DisableTorchFunction():
            yield
        return
    except DeviceFault as fault:
        _end_context(kernel, fault)
    raise_device_error()


def _end_context(kernel: str, fault: DeviceFault) -> None:
    native.simulator_fault(fault.code, (f"{kernel}: {fault}" if str(fault) else kernel).encode())
