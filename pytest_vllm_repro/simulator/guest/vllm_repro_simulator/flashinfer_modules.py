"""Stands in for FlashInfer's attention, sampling, Gemma norms and rotary embedding.

FlashInfer would compile each with nvcc on first use, for minutes, into kernels that could not run here. Its
Python code and vLLM's choice of it stay as they are. Its other modules are compiled, checked and not run.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch

from .card import NotSimulated, context_error, native, report
from .references import flashinfer, layers
from .references.contract import Arguments, Reference
from .stream import Work, current_stream, raise_device_error, submit
from .tensors import Operand, as_launched, hide_from_dynamo, operands_in, tensors_in


class _Kernel(NamedTuple):
    reference: Reference
    writes: str = ""
    """The names of the arguments that it writes to."""
    allocate: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Makes its result from its first tensor, unless it was given an `out`."""


_SAMPLER = _Kernel(flashinfer.sample, allocate=lambda probs: probs.new_empty(len(probs), dtype=torch.int32))
# Functions that build a module, and what the module offers.
_MODULES = {
    "get_batch_prefill_module": {
        "paged_run": _Kernel(flashinfer.paged_prefill, "o maybe_lse"),
        "ragged_run": _Kernel(flashinfer.ragged_prefill, "o maybe_lse"),
    },
    "get_sampling_module": {
        "top_k_mask_logits": _Kernel(flashinfer.mask_logits, allocate=torch.empty_like),
        **{f"{kind}sampling_from_probs": _SAMPLER for kind in ("", "top_k_", "top_p_", "top_k_top_p_")},
    },
}
_FUNCTIONS = {
    "trtllm_batch_context_with_kv_cache": _Kernel(flashinfer.trtllm_attention),
    "trtllm_batch_decode_with_kv_cache": _Kernel(flashinfer.trtllm_attention),
    "gemma_rmsnorm": _Kernel(layers.gemma_norm, allocate=torch.empty_like),
    "gemma_fused_add_rmsnorm": _Kernel(layers.add_and_gemma_norm, "input residual"),
    "apply_rope_with_cos_sin_cache_inplace": _Kernel(layers.rotate, "query key"),
}


def install(module: Any) -> None:
    own = {
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    }
    for name in own.intersection(_MODULES):
        setattr(module, name, _without_compiling(getattr(module, name), _MODULES[name]))
    for name in own.intersection(_FUNCTIONS):
        setattr(module, name, _computed(getattr(module, name), _FUNCTIONS[name]))


def deny_multicast(module: Any) -> None:
    """vLLM then leaves FlashInfer's fused all-reduce aside, as it does on cards without an NVSwitch."""

    @functools.wraps(module.create_allreduce_fusion_workspace)
    def refuse(*args: Any, **kwargs: Any) -> None:
        report("unfused", "all-reduce")
        raise RuntimeError("simulated cards have no multicast")

    module.create_allreduce_fusion_workspace = refuse


class _Uncompiled:
    def plan(self, *args: Any) -> list[int]:
        """A plan only shares the work out among a kernel's blocks."""
        return []

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> None:
            raise NotSimulated(f"FlashInfer's {name}")

        return call


def _without_compiling(build: Callable[..., Any], kernels: dict[str, _Kernel]) -> Callable[..., Any]:
    @functools.cache
    def stand_in(*args: Any) -> Any:
        with mock.patch("flashinfer.jit.core.JitSpec.build_and_load", return_value=_Uncompiled()):
            module = build(*args)
        for name, kernel in kernels.items():
            setattr(module, name, _computed(getattr(module, name), kernel))
        return module

    return stand_in


def _computed(function: Callable[..., Any], kernel: _Kernel) -> Callable[..., Any]:
    signature = inspect.signature(function)
    defaults = {
        name: each.default for name, each in signature.parameters.items() if each.default is not each.empty
    }

    @functools.wraps(function)
    def compute(*args: Any, **kwargs: Any) -> Any:
        if context_error.value:
            raise_device_error()
        report("stand-in", function.__name__)
        with torch._C.DisableTorchFunction():
            tensors = signature.bind(*args, **kwargs).arguments
            result = tensors.get("out")
            if result is None and kernel.allocate:
                result = kernel.allocate(tensors_in(list(tensors.values()))[0])
            given, returned = (
                {name: as_launched(value) for name, value in tensors.items()},
                as_launched(result),
            )
            written = tensors_in([result, [tensors.get(name) for name in kernel.writes.split()]])
            work = Work(
                f"FlashInfer's {function.__name__}",
                operands_in(list(given.values())),
                list(map(Operand.of, written)),
                lambda mode: Arguments(given, defaults, mode, returned).hand_to(kernel.reference),
            )
            native.simulator_count_kernel(current_stream())
            submit(work, written)
        return result

    hide_from_dynamo(compute)
    return compute
