"""Stands in for the FlashInfer kernels that vLLM picks by default.

FlashInfer would compile or download each on first use, for minutes, and none of them could run here. vLLM's
choice of them stays as it is. FA2 attention keeps its host code, and so its checks. Its other modules are
compiled if they are small, and run from their PTX.
"""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch

from . import flashinfer_launchers
from .card import NotSimulated, report
from .library_functions import Function, after_launch, without_launch
from .references import flashinfer, layers
from .references import flashinfer_products as products
from .tensors import tensors_in

Given = Mapping[str, Any]
# Each source file of a module takes from half a minute to several to compile.
_MOST_SOURCES = 4


def _output(
    given: Given, name: str, like: torch.Tensor, *shape: int, dtype: torch.dtype | None = None
) -> Any:
    """The tensor that the caller passed as `name`, or a new one."""
    own = given.get(name)
    return own if isinstance(own, torch.Tensor) else like.new_empty(shape or like.shape, dtype=dtype)


def _like_first(given: Given) -> Any:
    return _output(given, "out", tensors_in(list(given.values()))[0])


def _attended(given: Given) -> Any:
    query = given["query"]
    width = given.get("kv_lora_rank") or given.get("value", query).shape[-1]
    dtype = torch.bfloat16 if query.element_size() == 1 else query.dtype
    out = _output(given, "out", query, *query.shape[:-1], width, dtype=dtype)
    if not given.get("return_lse"):
        return out
    return out, _output(given, "lse", query, *query.flatten(0, -3).shape[:2], dtype=torch.float32)


def _delta_rule_outputs(given: Given) -> Any:
    queries, values = given["q"], given["v"]
    heads = max(queries.shape[1], values.shape[1])
    out = _output(given, "output", values, len(values), heads, values.shape[2])
    states = (len(given["cu_seqlens"]) - 1, heads, values.shape[2], queries.shape[2])
    if not given["output_final_state"]:
        return out
    return out, _output(given, "output_state", values, *states, dtype=torch.float32)


def _product(columns_axis: int, given: Given) -> Any:
    shape = len(given["a"]), given["b"].shape[columns_axis]
    return _output(given, "out", given["a"], *shape, dtype=given["out_dtype"] or torch.bfloat16)


def _expert_sums(given: Given) -> Any:
    tokens = given["hidden_states"]
    if given.get("do_finalize") is False:
        raise NotSimulated("FlashInfer's experts with do_finalize=False")
    width = tokens.shape[1] * (2 if tokens.dtype == torch.uint8 else 1)
    width = given.get("valid_hidden_size") or width
    return _output(given, "output", tokens, len(tokens), width, dtype=torch.bfloat16)


def _interleaved(given: Given) -> Any:
    *experts, rows, columns = (scales := given["unswizzled_sf"]).shape
    return _output(given, "out", scales, math.prod(experts) * (rows + -rows % 128) * (columns + -columns % 4))


def _token_ids(given: Given) -> Any:
    return given["probs"].new_empty(len(given["probs"]), dtype=torch.int32)


_SAMPLER = Function(flashinfer.sample, allocate=_token_ids, chooses=True)
_TRTLLM_ATTENTION = Function(flashinfer.trtllm_attention, allocate=_attended)
# Functions that build a module, and what the module offers.
_MODULES = {
    "get_batch_prefill_module": {
        "paged_run": Function(flashinfer.paged_prefill, "o maybe_lse"),
        "ragged_run": Function(flashinfer.ragged_prefill, "o maybe_lse"),
    },
    "get_sampling_module": {
        "top_k_mask_logits": Function(flashinfer.mask_logits, allocate=_like_first),
        **{f"{kind}sampling_from_probs": _SAMPLER for kind in ("", "top_k_", "top_p_", "top_k_top_p_")},
    },
}
_FUNCTIONS = {
    "trtllm_batch_context_with_kv_cache": _TRTLLM_ATTENTION,
    "trtllm_batch_decode_with_kv_cache": _TRTLLM_ATTENTION,
    "xqa_batch_decode_with_kv_cache": _TRTLLM_ATTENTION,
    "trtllm_ragged_attention_deepseek": Function(flashinfer.trtllm_ragged_attention, allocate=_attended),
    "trtllm_batch_decode_with_kv_cache_mla": Function(flashinfer.trtllm_latent_attention, allocate=_attended),
    "chunk_gated_delta_rule": Function(flashinfer.gated_delta_rule, allocate=_delta_rule_outputs),
    "fp8_gemm_sm100": Function(products.per_tensor, "out"),
    "gemm_fp8_nt_groupwise": Function(products.blockwise, allocate=functools.partial(_product, 0)),
    "mm_fp4": Function(products.of_fp4, allocate=functools.partial(_product, 1)),
    "cutlass_fused_moe": Function(
        products.cutlass_experts, allocate=lambda given: _output(given, "output", given["input"])
    ),
    "cute_dsl_fused_moe_bf16": Function(
        products.hopper_experts, allocate=lambda given: _output(given, "moe_output", given["x"])
    ),
    **{
        f"trtllm_{kind}{routed}_moe": Function(products.not_computed, allocate=allocate)
        for kind, allocate in {
            "bf16": _expert_sums,
            "fp8_block_scale": _expert_sums,
            "fp4_block_scale": lambda given: [_expert_sums(given)],
        }.items()
        for routed in ("", "_routed")
    },
    **dict.fromkeys(
        ("block_scale_interleave", "nvfp4_block_scale_interleave"),
        Function(products.interleave_scales, allocate=_interleaved),
    ),
    "gemma_rmsnorm": Function(layers.gemma_norm, allocate=_like_first),
    "gemma_fused_add_rmsnorm": Function(layers.add_and_gemma_norm, "input residual"),
    "apply_rope_with_cos_sin_cache_inplace": Function(layers.rotate, "query key"),
}


def install(module: Any) -> None:
    own = {
        name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
    }
    for name in own.intersection(_MODULES):
        setattr(module, name, _without_compiling(getattr(module, name), _MODULES[name]))
    for name in own.intersection(_FUNCTIONS):
        setattr(module, name, without_launch(getattr(module, name), _FUNCTIONS[name]))
    if "get_fp8_blockscale_gemm_runner_sm90" in own:
        module.get_fp8_blockscale_gemm_runner_sm90 = functools.cache(_hopper_runner)


def fp8_blockscale_gemm_sm90(input: Any, weight: Any, out: Any, input_scale: Any, weight_scale: Any) -> None:
    """Only names the arguments of the runner's `run_gemm`."""


def _hopper_runner() -> Any:
    run_gemm = without_launch(fp8_blockscale_gemm_sm90, Function(products.blockwise_on_hopper, "out"))
    return types.SimpleNamespace(get_workspace_size=lambda *sizes: 0, run_gemm=run_gemm)


def skip_long_compiles(core: Any) -> None:
    build = core.JitSpec.build_and_load

    def build_if_small(spec: Any, *args: Any, **kwargs: Any) -> Any:
        if flashinfer_launchers.can_be_built(spec):
            return build(flashinfer_launchers.without_kernels(spec), *args, **kwargs)
        is_large = len(getattr(spec, "sources", ())) > _MOST_SOURCES and not spec.is_aot
        return _Uncompiled(spec.name) if is_large else build(spec, *args, **kwargs)

    core.JitSpec.build_and_load = build_if_small


def deny_multicast(module: Any) -> None:
    """vLLM then leaves FlashInfer's fused all-reduce aside, as it does on cards without an NVSwitch."""

    @functools.wraps(module.create_allreduce_fusion_workspace)
    def refuse(*args: Any, **kwargs: Any) -> None:
        report("unfused", "all-reduce")
        raise RuntimeError("simulated cards have no multicast")

    module.create_allreduce_fusion_workspace = refuse


class _Uncompiled:
    def __init__(self, module: str) -> None:
        self._module = module

    def plan(self, *args: Any) -> list[int]:
        """A plan only shares the work out among a kernel's blocks."""
        return []

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any) -> None:
            raise NotSimulated(
                f"FlashInfer's {name} in {self._module}, which is too large to compile for its checks"
            )

        return call


def _without_compiling(build: Callable[..., Any], kernels: dict[str, Function]) -> Callable[..., Any]:
    @functools.cache
    def stand_in(*args: Any) -> Any:
        from flashinfer.jit.core import JitSpec

        build_and_load, built = JitSpec.build_and_load, []

        def build_only_launchers(spec: Any) -> Any:
            if not flashinfer_launchers.can_be_built(spec):
                return _Uncompiled(build.__name__)
            built.append(spec)
            return build_and_load(spec)

        with mock.patch.object(JitSpec, "build_and_load", build_only_launchers):
            module = build(*args)
        for name, kernel in kernels.items():
            setattr(module, name, (after_launch if built else without_launch)(getattr(module, name), kernel))
        return module

    return stand_in
