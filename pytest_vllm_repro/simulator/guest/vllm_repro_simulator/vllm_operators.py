"""vLLM's compiled operators. The real launcher makes its checks, and a reference then gives the values.

An operator with no reference is reported as not run.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable
from typing import Any

import torch

from . import references, weights
from .card import native, report_unrun
from .references.contract import KNOWN_RELEASES, Arguments, Kernel, NoValues, UnknownArgument, is_among
from .stream import Mode, Work, launch_only, submit
from .tensors import Operand, as_launched, operands_in, tensors_in
from .torch_operators import replace_kernel

_VLLM_OPERATOR = re.compile(r"_(\w+_)?C(_\w+)?::.*|humming::launch_kernel.*")
# Each family of references has a table of the operators that it covers.
_KERNELS: dict[str, Kernel] = {
    name: kernel
    for family in pkgutil.iter_modules(references.__path__, f"{references.__name__}.")
    for name, kernel in getattr(importlib.import_module(family.name), "OPERATORS", {}).items()
}
_libraries: dict[str, torch.library.Library] = {}


def install(module: object) -> None:
    """Called after each extension, because one may hold kernels for another's operators."""
    for name in filter(_VLLM_OPERATOR.fullmatch, torch._C._dispatch_get_all_op_names()):
        if name not in _libraries and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
            base, _, overload = name.partition(".")
            _libraries[name] = torch.library.Library(name.partition("::")[0], "IMPL")
            replace_kernel(_libraries[name], name, _Operator(torch._C._get_schema(base, overload)).launch)


class _Operator:
    def __init__(self, schema: torch.FunctionSchema) -> None:
        self._schema = schema
        self._name: str = schema.name
        self._kernel = _KERNELS.get(schema.name)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        names = self._kernel.names.split() if self._kernel else []
        numbered = {f"_{place}": name for place, name in enumerate(names)}
        return {
            numbered.get(argument.name, argument.name): argument.default_value
            for argument in self._schema.arguments
        }

    @functools.cached_property
    def _written(self) -> list[str]:
        if self._kernel and self._kernel.writes is not None:
            return self._kernel.writes.split()
        arguments = self._schema.arguments
        return [
            argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write
        ]

    def launch(self, launcher: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result, launched = launch_only(launcher, args, kwargs)
        if isinstance(result, list):  # C++ may leave a tensor undefined, which Python cannot hand back.
            result = [torch.empty(0) if part is None else part for part in result]
        if launched:
            tensors = {**dict(zip(self._defaults, args)), **kwargs}
            given, returned = (
                {name: as_launched(value) for name, value in tensors.items()},
                as_launched(result),
            )
            written = tensors_in([result, [tensors.get(name) for name in self._written]])
            written = [tensor for tensor in written if tensor.is_cuda]
            reads, writes = operands_in(list(given.values())), list(map(Operand.of, written))
            submit(
                Work(self._name, reads, writes, functools.partial(self._compute, given, returned)), written
            )
        return result

    def _compute(self, given: dict[str, Any], returned: Any, mode: Mode) -> Mode:
        if mode is Mode.CHOICE and not (self._kernel and self._kernel.chooses):
            mode = Mode.CHECKS
        try:
            self._hand_to_reference(Arguments(given, self._defaults, mode, returned))
        except NoValues as options:
            name = f"{self._name} with {options}" if options.args else self._name
            report_unrun(name, loses_values=mode is Mode.VALUES)
            if mode is not Mode.VALUES or weights.have_no_values:
                return Mode.CHECKS  # It has chosen nothing, so its integers have no values either.
            self._clear_outputs(given, returned)
        return mode

    def _hand_to_reference(self, call: Arguments) -> None:
        if not self._kernel:
            raise NoValues
        if self._kernel.releases and not is_among(self._kernel.releases):
            raise NoValues("this release's layout")
        try:
            call.hand_to(self._kernel.reference)
        except UnknownArgument as missing:
            if is_among(KNOWN_RELEASES):
                raise  # The mistake is the reference's.
            raise NoValues(str(missing)) from None

    def _clear_outputs(self, given: dict[str, Any], returned: Any) -> None:
        # A cache keeps what other kernels wrote to it.
        outputs = [given.get(name) for name in self._written if not re.search("cache|state", name)]
        for output in operands_in([returned, outputs]):
            output.set_to_zero()  # Stale bytes could be NaN, or a wild index.
            if output.dtype in (torch.int32, torch.int64, torch.uint32):
                native.simulator_distrust_indices(self._name.encode())
