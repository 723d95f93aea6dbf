"""FlashInfer's quantised products and its mixture of experts."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .contract import Arguments, NoValues
from .deep_gemm import scaled
from .formats import FP8, from_fp4, largest, narrowed, swizzle_into

_BLOCK = 128
_Layers = tuple[Tensor, Tensor, list[Tensor]]
"""The weights of both products, and their scales if they have any: two tables of blocks, or four factors."""


def _through_fp8(rows: Tensor) -> Tensor:
    """What is left of activations once a kernel has quantised each block of a row."""
    blocks = rows.float().unflatten(-1, (-1, _BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / largest(FP8)
    return (narrowed(blocks / scales, FP8).float() * scales).flatten(-2)


def blockwise_on_hopper(call: Arguments) -> None:
    weight, scales = call.weight, call.weight_scale
    if call.input.dtype == FP8 or weight.dtype != FP8:
        raise NoValues("these types")
    call.out.copy_(
        _through_fp8(call.input) @ scaled(weight, scales, 1 if len(scales) == len(weight) else _BLOCK).T
    )


def blockwise(call: Arguments) -> None:
    call.ignore("mma_sm out out_dtype")
    if call.backend not in ("cutlass", "auto"):
        raise NoValues(f"the layout of {call.backend}")
    (rows, columns, depth), scales = call.scale_granularity_mnk, (call.a_scale, call.b_scale)
    left, right = scales if call.scale_major_mode == "K" else (part.T for part in scales)
    call.returned.copy_(scaled(call.a, left, rows, depth) @ scaled(call.b, right, columns, depth).T)


def per_tensor(call: Arguments) -> None:
    call.ignore("workspace_buffer runner_names")
    call.may_lack("bias")
    product = call.a.float() @ call.b.float() * (call.scale_a * call.scale_b)
    call.out.copy_(product if call.bias is None else product + call.bias)


def of_fp4(call: Arguments) -> None:
    """The second matrix and its scales arrive transposed."""
    call.ignore("out out_dtype enable_pdl use_nvfp4")
    if call.backend == "trtllm":
        raise NoValues("the layout of trtllm")
    left, right = (
        from_fp4(call.a, call.a_descale, call.block_size),
        from_fp4(call.b.T, call.b_descale, call.block_size),
    )
    call.returned.copy_(left @ right.T * (1 if call.alpha is None else call.alpha))


def interleave_scales(call: Arguments) -> None:
    call.ignore("out")
    if (scales := call.unswizzled_sf).element_size() > 1:
        raise NoValues("wide scales")
    matrices = scales.reshape(-1, *scales.shape[-2:])
    for matrix, out in zip(matrices, call.returned.view(len(matrices), -1)):
        swizzle_into(out, matrix)


def _mix_experts(call: Arguments, tokens: Tensor, experts: Tensor, layers: _Layers, run: int) -> None:
    """The first product gives `run` values and then their gates, in turns. vLLM's order is the reverse.

    With a `run` of zero there are no gates, and the activation is a squared ReLU.
    """
    first, second, scales = layers
    weights, total = call.token_final_scales, torch.zeros(len(tokens), second.shape[1])

    def multiplied(rows: Tensor, layer: int, expert: int) -> Tensor:
        matrix = (first, second)[layer][expert]
        if len(scales) == 4:  # Each product has a factor, and each input one that takes it to FP8.
            first_factor, into_second, second_factor, from_first = (
                scale.flatten()[expert % scale.numel()] for scale in scales
            )
            if rows.dtype != FP8:
                rows = narrowed(rows.float() * (1 / from_first, into_second)[layer], FP8)
            return rows.float() @ matrix.float().T * (first_factor, second_factor)[layer]
        if scales:
            return _through_fp8(rows) @ scaled(matrix, scales[layer][expert], _BLOCK).T
        return rows.float() @ matrix.float().T

    for expert in experts[(experts >= 0) & (experts < len(first))].unique().tolist():
        rows, places = (experts == expert).nonzero(as_tuple=True)
        hidden = multiplied(tokens[rows], 0, expert)
        if run:
            values, gates = hidden.unflatten(1, (-1, 2, run)).unbind(2)
        hidden = (functional.silu(gates) * values).flatten(1) if run else hidden.relu().square()
        result = multiplied(hidden.to(call.returned.dtype), 1, expert)
        total.index_add_(0, rows, result if weights is None else result * weights[rows, places, None])
    call.returned.copy_(total)


def _run_of(call: Arguments, with_gates: int) -> int:
    from flashinfer.fused_moe.core import ActivationType

    call.may_lack("activation_type")
    activation = "Swiglu" if call.activation_type is None else ActivationType(call.activation_type).name
    if activation not in ("Swiglu", "Relu2"):
        raise NoValues(activation)
    return with_gates if activation == "Swiglu" else 0


def cutlass_experts(call: Arguments) -> None:
    call.ignore("output output_dtype tp_size tp_rank ep_size tune_max_num_tokens enable_pdl")
    layers = first, _, scales = call.fc1_expert_weights, call.fc2_expert_weights, call.quant_scales
    if scales and not call.use_deepseek_fp8_block_scale and (len(scales), first.dtype) != (4, FP8):
        raise NoValues("this quantisation")
    experts = call.token_selected_experts - call.ep_rank * len(first)
    _mix_experts(call, call.input, experts, layers, _run_of(call, first.shape[1] // 2))


def hopper_experts(call: Arguments) -> None:
    call.ignore("num_experts top_k num_local_experts use_fused_finalize moe_output enable_pdl")
    experts = call.token_selected_experts - call.local_expert_offset
    _mix_experts(call, call.x, experts, (call.w1_weight, call.w2_weight, []), _run_of(call, 32))


def not_computed(call: Arguments) -> None:
    raise NoValues
