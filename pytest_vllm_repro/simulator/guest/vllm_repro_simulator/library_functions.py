"""Gives values to a library's Python function, as `vllm_operators` does to an operator."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .card import context_error, native, report, report_unrun
from .references.contract import Arguments, NoValues, Reference
from .stream import Mode, Work, current_stream, raise_device_error, submit
from .tensors import Operand, as_launched, hide_from_dynamo, operands_in, tensors_in
from .torch_operators import launch_for_shapes


class Function(NamedTuple):
    reference: Reference
    writes: str = ""
    """The names of the arguments that it writes to."""
    allocate: Callable[[Mapping[str, Any]], Any] | None = None
    """Makes its result from its arguments, where the library's own code does not run."""
    chooses: bool = False
    """Whether its integer results are indices, which it must give even where its inputs have no values."""


def _refuse_tracing(name: str) -> None:
    """Dynamo cannot trace the simulator, and its error would look like vLLM's."""
    report("gap", f"{name} inside a graph of torch.compile")


_refuse_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]  # Dynamo then calls it for real.


def after_launch(original: Any, function: Function) -> Callable[..., Any]:
    """The library checks its arguments and launches, and the reference then gives the values."""
    defaults = _defaults(original)

    def compute(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _refuse_tracing(original.__name__)
        result, launched = launch_for_shapes(original, args, kwargs)
        if launched:
            _submit(original.__name__, function, {**dict(zip(defaults, args)), **kwargs}, defaults, result)
        return result

    hide_from_dynamo(compute)
    return compute


def without_launch(original: Any, function: Function) -> Callable[..., Any]:
    """Only the reference runs."""
    defaults = _defaults(original)

    @functools.wraps(original)
    def compute(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            _refuse_tracing(original.__name__)
        if context_error.value:
            raise_device_error()
        report("stand-in", original.__name__)
        given = {**dict(zip(defaults, args)), **kwargs}
        result = function.allocate({**defaults, **given}) if function.allocate else None
        native.simulator_count_kernel(current_stream())
        _submit(original.__name__, function, given, defaults, result)
        return result

    hide_from_dynamo(compute)
    return compute


def _defaults(original: Any) -> dict[str, Any]:
    if isinstance(original, torch._ops.OpOverloadPacket):
        return {argument.name: argument.default_value for argument in original.default._schema.arguments}
    if inspect.isbuiltin(original):  # pybind11 gives its signature only as text.
        return dict.fromkeys(re.findall(r"(\w+): ", str(original.__doc__).splitlines()[0]))
    parameters = inspect.signature(original).parameters.values()
    return {one.name: None if one.default is one.empty else one.default for one in parameters}


def _submit(
    name: str, function: Function, tensors: dict[str, Any], defaults: dict[str, Any], result: Any
) -> None:
    with torch._C.DisableTorchFunction():
        given, returned = {key: as_launched(value) for key, value in tensors.items()}, as_launched(result)
        written = tensors_in([result, [tensors.get(key) for key in function.writes.split()]])
        writes = list(map(Operand.of, written))

        def compute(mode: Mode) -> Mode:
            mode = Mode.CHECKS if mode is Mode.CHOICE and not function.chooses else mode
            try:
                Arguments(given, defaults, mode, returned).hand_to(function.reference)
            except NoValues as options:
                report_unrun(
                    f"{name} with {options}" if options.args else name, loses_values=mode is Mode.VALUES
                )
                for output in writes:
                    if output.is_dense:  # Any other is a pool of states, whose pages must stay untouched.
                        output.set_to_zero()
            return mode

        submit(Work(name, operands_in(list(given.values())), writes, compute), written)
