"""Runs torch's CUDA operators as its CPU operators, on the same bytes."""

from __future__ import annotations

import functools
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import draws
from .card import FailedAssertion, context_error, missing_ranges, native, report
from .original_kernels import cuda_kernel_of
from .ptx_kernels import TRANSLATOR
from .stream import (
    Mode,
    Work,
    computing,
    current_stream,
    drop_values,
    holds_indices,
    launch_only,
    raise_device_error,
    submit,
)
from .tensors import (
    CPU,
    Operand,
    as_launched,
    hide_from_dynamo,
    host_generator,
    on_card,
    on_host,
    operands_in,
    tensors_in,
)
from .weights import needs_no_values

# These allocate or describe memory, and launch nothing.
_LEFT_ALONE = frozenset(
    "empty empty_strided resize_ set_ is_set_to record_stream _local_scalar_dense _efficientzerotensor "
    "_fused_sdp_choice".split()
)
_GO_TO_CUDNN = frozenset({"convolution", "scaled_dot_product_attention"})
# These have one kernel for all devices, which would go on to cuDNN or to a launch.
_ALSO = _GO_TO_CUDNN | {"copy_", "rms_norm"}
_MAY_MIX_DEVICES = frozenset({"copy_", "index", "index_put_", "_index_put_impl_"})
_OVERWRITES = draws.DRAWS | {"copy_", "fill_", "zero_", "random_"}
# A CPU has no fast product of 16-bit floats, and a card accumulates in 32 bits anyway.
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm"})
_NARROW = ({torch.bfloat16}, {torch.float16})
_READS_ON_HOST = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
# What a CPU operator raises where the CUDA kernel has an assertion on values.
_BAD_VALUE = re.compile(
    r"out of (bounds|range)|probability tensor contains|invalid multinomial distribution|Class values must"
)
_library = torch.library.Library("aten", "IMPL")


class _Thread(threading.local):
    wants_only_shapes = False


_thread = _Thread()


def install(module: object) -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name = full_name.partition(".")[0]
        if namespace != "aten" or name in _LEFT_ALONE:
            continue
        is_computable = name in _PRODUCTS or has_kernel(qualified, "CPU")
        if full_name in _ALSO or (has_kernel(qualified, "CUDA") and is_computable):
            schema = torch._C._get_schema(f"aten::{name}", full_name.partition(".")[2])
            if not any(result.alias_info and not result.alias_info.is_write for result in schema.returns):
                replace_kernel(_library, qualified, functools.partial(_run, _Operator(name, schema)))
    native.simulator_attach(TRANSLATOR)


def replace_kernel(library: torch.library.Library, name: str, run: Callable[..., Any]) -> None:
    """`run(launcher, args, kwargs)` becomes the operator's CUDA kernel. `launcher` is the one it had."""
    launcher = cuda_kernel_of(name)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            return run(launcher, args, kwargs)

    hide_from_dynamo(kernel)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "Overriding a previously registered kernel"
        library.m.impl(name, "CUDA", kernel)


class _Operator:
    def __init__(self, name: str, schema: torch.FunctionSchema) -> None:
        self.name = name
        self.schema = schema
        self.kernel = f"torch's {name}"

    @functools.cached_property
    def outs(self) -> list[str]:
        return [argument.name for argument in self.schema.arguments if argument.is_out]

    @functools.cached_property
    def is_random(self) -> bool:
        return any(argument.name == "generator" and argument.kwarg_only for argument in self.schema.arguments)

    @functools.cached_property
    def reads_on_host(self) -> bool:
        """Whether its result's shape depends on values. `index` leaves that part to `nonzero`."""
        return self.name != "index" and not _READS_ON_HOST.isdisjoint(self._overload.tags)

    @functools.cached_property
    def written_places(self) -> list[int]:
        return [
            place
            for place, argument in enumerate(self.schema.arguments)
            if argument.alias_info and argument.alias_info.is_write and not argument.kwarg_only
        ]

    @functools.cached_property
    def _tensor_places(self) -> list[int]:
        return [
            place for place, argument in enumerate(self.schema.arguments) if str(argument.type) == "Tensor"
        ]

    @functools.cached_property
    def _overload(self) -> Any:
        return getattr(getattr(torch.ops.aten, self.name), self.schema.overload_name or "default")

    def unwrapped_places(self, args: Any) -> list[int]:
        """A number that torch had wrapped as a tensor arrives unwrapped."""
        return [
            place
            for place in self._tensor_places
            if place < len(args) and isinstance(args[place], (int, float))
        ]

    def __call__(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        function = getattr(torch.ops.aten, self.name) if self.unwrapped_places(args) else self._overload
        return function(*args, **kwargs)


def _run(operator: _Operator, launcher: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if context_error.value:
        raise_device_error()
    is_captured = native.simulator_capture_id(current_stream())
    if _thread.wants_only_shapes and (is_captured or not operator.reads_on_host):
        return _allocate(operator, launcher, args, kwargs)
    tensors = tensors_in(*args, *kwargs.values())
    if operator.name != "copy_":
        _require_code_for_card()
    if operator.name in _PRODUCTS:
        _load_cublas(current_stream())
    if operator.name in draws.DRAWS and needs_no_values(args[0]) and not is_captured:
        drop_values(args[0])
        return args[0]
    operands = (Operand.of(tensor) for tensor in tensors if tensor.is_cuda) if missing_ranges.value else ()
    missing = [operand for operand in operands if operand.lacks_values]
    needs_launcher = is_captured or operator.name == "_scaled_mm"  # Only the card's code checks its layouts.
    if needs_launcher or _sets_to_zero(operator, args) or (missing and _stays_on_card(operator, args)):
        return _allocate_and_submit(operator, launcher, args, kwargs)
    if any(map(holds_indices, missing)):
        native.simulator_distrust_indices(b"a kernel without values")
    if missing and operator.reads_on_host:
        report("guess", operator.kernel)
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.ndim}
    if len(devices) > 1 and operator.name not in _MAY_MIX_DEVICES:
        _allocate(operator, launcher, args, kwargs)
    device = next(
        (device for device in devices if device != CPU), kwargs.get("device") or torch.device("cuda")
    )
    try:
        return _compute_and_allocate(operator, device, args, kwargs)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        on_cpu = error
    # Where the arguments are wrong, torch's CUDA code says so in its own words.
    _allocate(operator, launcher, args, kwargs)
    with computing(operator.kernel):
        raise _as_on_card(operator, on_cpu)


def _sets_to_zero(operator: _Operator, args: Any) -> bool:
    if operator.name == "fill_" and not isinstance(args[1], torch.Tensor):
        return str(args[1]) in ("0", "0.0", "False")  # Minus zero has other bits.
    return operator.name == "zero_"


def _stays_on_card(operator: _Operator, args: Any) -> bool:
    return not operator.reads_on_host and (operator.name != "copy_" or args[0].is_cuda)


def _as_on_card(operator: _Operator, on_cpu: Exception) -> Exception:
    is_assertion = operator.name == "_assert_async" or _BAD_VALUE.search(str(on_cpu))
    return FailedAssertion(str(on_cpu)) if is_assertion else on_cpu


@functools.cache
def _require_code_for_card() -> None:
    """torch is built for a list of architectures as a whole, so one of its kernels speaks for all."""
    launch_only(torch._C._cuda_sleep, (0,), {})
    if error := native.cudaGetLastError():
        torch.cuda.check_error(error)


@functools.cache
def _load_cublas(stream: int) -> None:
    """The card loses as much memory as if cuBLAS had multiplied, its workspace in torch's pool included."""
    torch.cuda.check_error(native.simulator_load_libraries())
    torch.cuda.current_blas_handle()


def _allocate(operator: _Operator, launcher: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return the result without its contents, from torch's CUDA code, which also takes its scratch memory."""
    if operator.name in _GO_TO_CUDNN:
        layouts = [
            torch.empty_like(arg, device="meta") if isinstance(arg, torch.Tensor) else arg for arg in args
        ]
        return torch.empty_like(operator(layouts, kwargs), device=args[0].device)
    if places := operator.unwrapped_places(args):
        args, other = list(args), tensors_in(*args, *kwargs.values())[0]
        for place in places:
            args[place] = torch.ones((), dtype=torch.result_type(other, args[place]), device=CPU)
    return launch_for_shapes(launcher, args, kwargs)[0]


def launch_for_shapes(launcher: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, bool]:
    """Like `launch_only`, and the torch operators that the launcher calls only allocate too."""
    was_nested, _thread.wants_only_shapes = _thread.wants_only_shapes, True
    try:
        return launch_only(launcher, args, kwargs, shapes=True)
    finally:
        _thread.wants_only_shapes = was_nested


def _allocate_and_submit(operator: _Operator, launcher: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    result = _allocate(operator, launcher, args, kwargs)
    if operator.name in _PRODUCTS:
        native.simulator_count_kernel(current_stream())
    given, options = as_launched(args), {name: as_launched(value) for name, value in kwargs.items()}
    is_functional = not operator.outs and not operator.written_places
    written = [args[place] for place in operator.written_places] + [kwargs[name] for name in operator.outs]
    written = [tensor for tensor in tensors_in(result if is_functional else written) if tensor.is_cuda]
    writes = list(map(Operand.of, written))
    overwrites = operator.name in _OVERWRITES and writes and writes[0].is_dense
    inputs = [value for name, value in options.items() if name not in operator.outs]
    reads = operands_in([given[1:] if overwrites else given, inputs])
    sets_to_zero = _sets_to_zero(operator, args)

    def compute(mode: Mode) -> None:
        if mode is Mode.CHECKS:
            _check_indices(operator, given)
        elif sets_to_zero:
            writes[0].set_to_zero()
        else:
            try:
                computed = _compute(operator, *_on_host(operator, given, options))
            except Exception as error:
                raise _as_on_card(operator, error) from None
            for output, values in zip(writes, tensors_in(computed) if is_functional else ()):
                output.twin().copy_(values)

    submit(Work(operator.kernel, reads, writes, compute), written)
    return result


def _check_indices(operator: _Operator, args: Any) -> None:
    """Make the assertions of the operators that look values up, for a table that has no values."""
    if operator.name in ("index_select", "gather", "scatter", "scatter_", "scatter_add_", "index_copy_"):
        lookups = [(args[2], 0, args[0].shape[args[1]] if args[0].shape else 1)]
    elif operator.name in ("index", "index_put_", "_index_put_impl_"):
        lookups = [(index, -extent, extent) for index, extent in zip(args[1], args[0].shape)]
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            return
    else:
        return
    for index, lowest, extent in lookups:
        if isinstance(index, Operand) and index.size and not index.lacks_values:
            low, high = index.twin().aminmax()
            if low < lowest or high >= extent:
                raise FailedAssertion(
                    f"index {int(low if low < lowest else high)} is out of range for {extent}"
                )


def _on_host(operator: _Operator, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    host_kwargs = {name: CPU if name == "device" else on_host(value) for name, value in kwargs.items()}
    return list(map(on_host, args)), host_kwargs


def _compute(operator: _Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if operator.name in draws.DRAWS and draws.follows_card(args[0]):
        return draws.draw(operator.name, *args, **kwargs)
    if operator.is_random:
        kwargs = {**kwargs, "generator": host_generator(kwargs.get("generator"))}
    if operator.name == "linalg_vector_norm" and args[0].dtype == torch.float32 and not kwargs:
        # A card adds in a tree. The CPU's running sum would lose digits over a long vector.
        return operator([args[0].double(), *args[1:]], kwargs).float()
    if (
        operator.name == "argmax"
        and len(args) > 1
        and args[1] is not None
        and args[0].is_floating_point()
        and not kwargs
    ):
        return torch.max(*args).indices  # It breaks ties in the same way, and is five times as fast.
    if operator.name == "_scaled_mm":
        return _scaled_product(*args, **kwargs)
    if operator.name in ("_softmax", "_log_softmax") and args[2]:  # Only a card widens as it goes.
        args = [args[0].float(), args[1], False]
    if operator.name not in _PRODUCTS or {tensor.dtype for tensor in tensors_in(args)} not in _NARROW:
        return operator(args, kwargs)
    out = kwargs.get("out")
    dtype = next((arg for arg in args if isinstance(arg, torch.dtype)), args[0].dtype)
    factors = [tensor.float() for tensor in tensors_in(args)]
    product = getattr(torch, operator.name)(
        *factors, **{name: kwargs[name] for name in kwargs.keys() - {"out"}}
    )
    return product.to(dtype) if out is None else out.resize_(product.shape).copy_(product)


def _scaled_product(
    left: torch.Tensor,
    right: torch.Tensor,
    by_row: torch.Tensor,
    by_column: torch.Tensor,
    bias: torch.Tensor | None = None,
    result_scale: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    accumulates_fast: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """torch's CPU operator is slow, and takes only one scale for each matrix."""
    if (
        by_row.numel() not in (1, len(left))
        or by_column.numel() not in (1, right.shape[1])
        or result_scale is not None
    ):
        raise NotImplementedError("these scales")
    product = left.float() @ right.float() * by_row.reshape(-1, 1) * by_column.reshape(1, -1)
    product = product if bias is None else product + bias
    return product.to(dtype or left.dtype) if out is None else out.resize_(product.shape).copy_(product)


def _compute_and_allocate(operator: _Operator, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Where the work is due now and has its values, the CPU's result gives the shapes too."""
    host_args, host_kwargs = _on_host(operator, args, kwargs)
    unsized = [name for name in operator.outs if not kwargs[name].numel()]
    for name in unsized:
        host_kwargs[name] = torch.empty(0, dtype=kwargs[name].dtype, device=CPU)
    result = _compute(operator, host_args, host_kwargs)
    for name in operator.outs:
        kwargs[name].resize_(host_kwargs[name].shape)
        if name in unsized:
            on_host(kwargs[name]).copy_(host_kwargs[name])
    originals = {
        id(twin): given for twin, given in zip([*host_args, *host_kwargs.values()], [*args, *kwargs.values()])
    }
    return _moved(result, originals, device)


def _moved(result: Any, originals: dict[int, Any], device: torch.device) -> Any:
    if isinstance(result, torch.Tensor):
        return originals[id(result)] if id(result) in originals else on_card(result, device)
    if isinstance(result, (list, tuple)):
        return (list if isinstance(result, list) else tuple)(
            _moved(part, originals, device) for part in result
        )
    return result
