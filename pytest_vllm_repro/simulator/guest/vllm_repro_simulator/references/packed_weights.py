"""Products with weights that are packed into words: Marlin, Machete, CUTLASS's W4A8, AWQ and ExLlama."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..card import native
from ..tensors import Operand
from .contract import KNOWN_RELEASES, Arguments, Kernel, NoValues, checked
from .formats import FP8, from_e2m1, from_e8m0, is_all_zeros, memory_of, packed, unpacked
from .products import rows_of_experts

# Marlin splits both dimensions of a matrix into four, and stores the eight in the order in which a warp's
# threads feed the tensor cores. That depends on the bits of a weight, and on whether activations are bytes.
_MARLIN_ORDERS = {
    (4, False): (0, 4, 7, 2, 5, 3, 6, 1),
    (8, False): (0, 4, 7, 2, 5, 6, 3, 1),
    (4, True): (0, 4, 7, 2, 5, 6, 3, 1),
    (8, True): (0, 4, 7, 2, 5, 6, 1, 3),
}
_STRIP = 512
"""The columns that are unpacked at once."""
native.simulator_unpack.argtypes = (*[ctypes.c_void_p] * 2, *[ctypes.c_size_t] * 4, *[ctypes.c_void_p] * 2)


class _WeightType(NamedTuple):
    """The fields of vLLM's ScalarType that its id holds."""

    exponent_bits: int
    bits: int
    bias: int

    @classmethod
    def of(cls, number: int) -> _WeightType:
        exponent, mantissa, sign = number & 255, number >> 8 & 255, number >> 16 & 1
        return cls(exponent, exponent + mantissa + sign, number >> 17 & 0xFFFFFFFF)

    def decode(self, codes: Tensor) -> Tensor:
        if not self.exponent_bits:
            return codes.float().sub_(self.bias)
        return from_e2m1(codes) if self.bits == 4 else codes.view(FP8).float()


def _transposed(values: Tensor, *tile: int) -> Tensor:
    """Swap the first two dimensions within each tile."""
    return values.reshape(-1, *tile).transpose(1, 2).reshape(values.shape)


def _from_awq(words: Tensor, bits: int) -> Tensor:
    """A word holds its even columns first."""
    return _transposed(unpacked(words, bits), 2, 16 // bits)


def _in_marlin_order(codes: Tensor, bits: int, takes_bytes: bool) -> Tensor:
    rows, columns = (4, 2) if takes_bytes else (2, 4)
    split = codes.view(len(codes) // (8 * rows), 2, 4, rows, -1, columns, 2, 8)
    return split.permute(_MARLIN_ORDERS[bits, takes_bytes])


def _repack(call: Arguments, unpack: Callable[[Tensor, int], Tensor], rows: Tensor | slice) -> None:
    call.may_lack("is_a_8bit")
    call.ignore("size_k size_n")
    words, bits, takes_bytes = call.b_q_weight, call.num_bits, bool(call.is_a_8bit)
    if is_all_zeros(words):
        Operand.of(call.returned).set_to_zero()
        return
    ordered = _in_marlin_order(unpack(words, bits)[rows].contiguous(), bits, takes_bytes)
    call.returned.view(torch.uint8).view(-1).copy_(packed(ordered.flatten(), bits))


def repack_gptq(call: Arguments) -> None:
    call.may_lack("perm")
    depth = len(call.b_q_weight) * 32 // call.num_bits
    is_reordered = call.perm is not None and call.perm.numel()
    rows = checked(call.perm, depth, "row") if is_reordered else slice(None)
    _repack(call, lambda words, bits: unpacked(words.T, bits).T, rows)


def repack_awq(call: Arguments) -> None:
    _repack(call, _from_awq, slice(None))


class _Marlin:
    """The arguments that Marlin's kernels for linear layers and for experts share."""

    def __init__(self, call: Arguments) -> None:
        call.may_lack("a_scales g_idx_or_none perm_or_none")
        call.ignore("c_or_none workspace is_k_full is_full_k use_atomic_add use_fp32_reduce")
        self._type, self._shape = _WeightType.of(call.b_type_id), (call.size_k, call.size_n)
        optional = (call.global_scale, call.b_zeros_or_none, call.b_bias_or_none)
        self._parts: list[Any] = [
            part if part is not None and part.numel() else None
            for part in (call.b_q_weight, call.b_scales, call.g_idx_or_none, call.perm_or_none, *optional)
        ]
        if call.a.dtype == FP8:
            raise NoValues("activations in FP8")
        self._takes_bytes, self._dtype = call.a.dtype == torch.int8, call.returned.dtype
        self.activations = call.a[: call.size_m].float()
        if call.a_scales is not None and self._takes_bytes:
            self.activations *= call.a_scales.view(-1, 1)

    def multiply(self, activations: Tensor, expert: int | slice = slice(None)) -> Tensor:
        parts: list[Any] = [part if part is None else torch.atleast_1d(part)[expert] for part in self._parts]
        words, scales, groups, order, global_scale, zeros, bias = parts
        depth, width = self._shape
        words = words.view(depth // (32 if self._takes_bytes else 16), width, -1)
        bias = 0 if bias is None else _transposed(bias, 4, 4, 2)
        if self._type.exponent_bits and is_all_zeros(words) and self._are_finite(scales, global_scale):
            return (torch.zeros(width) + bias).expand(len(activations), width)
        scales, product = self._scales(scales, global_scale), torch.empty(len(activations), width)
        if zeros is not None:
            zeros = _transposed((unpacked if self._takes_bytes else _from_awq)(zeros, self._type.bits), 8, 8)
        if groups is not None and order is not None:
            activations, groups = activations[:, order], checked(groups, len(scales), "group")
        else:
            groups = slice(None)
        for first in range(0, width, _STRIP):
            strip = slice(first, first + _STRIP)
            factors = scales[groups, None, strip]
            weights = self._decoded(words[:, strip]).unflatten(0, (len(factors), -1))
            if zeros is not None:
                weights -= zeros[groups, None, strip]
            product[:, strip] = activations @ weights.mul_(factors).flatten(0, 1)
        return product.add_(bias)

    def _are_finite(self, stored: Tensor, global_scale: Tensor | None) -> bool:
        sizes = stored.view(torch.uint8) if stored.element_size() == 1 else stored.abs()
        return bool(self._scales(sizes.amax(0, keepdim=True), global_scale).isfinite().all())

    def _decoded(self, words: Tensor) -> Tensor:
        """Each row of `words` holds one row of tiles."""
        bits, weights = self._type.bits, torch.empty(self._shape[0], words.shape[1])
        order = torch.arange(weights.numel() // len(words), dtype=torch.int32).view(-1, words.shape[1])
        places = _in_marlin_order(order, bits, self._takes_bytes).flatten()
        if len(places) * bits != words[0].nbytes * 8:
            raise ValueError("the weights do not have the size that the call states")
        values = self._type.decode(torch.arange(2**bits, dtype=torch.uint8))
        layout = (len(words), words.stride(0) * words.element_size(), len(places), bits)
        native.simulator_unpack(
            weights.data_ptr(), words.data_ptr(), *layout, places.data_ptr(), values.data_ptr()
        )
        return weights

    def _scales(self, stored: Tensor, global_scale: Tensor | None) -> Tensor:
        # The kernel moves a narrow float's bits into a wide one, and the scales make up for the bias.
        wide_bits = 5 if self._dtype == torch.float16 else 8
        lost = 2.0 ** (2 ** (self._type.exponent_bits - 1) - 2 ** (wide_bits - 1))
        if stored.element_size() > 1:
            is_integer = self._takes_bytes and len(stored) > 1
            scales = (stored.view(torch.int16) if is_integer else stored).float()
            scales = scales * lost if self._type.exponent_bits else scales
        elif global_scale is None:
            scales = _transposed(from_e8m0(stored), 2, 2)
        else:  # NVFP4's scales have no sign, and five bits of exponent.
            halves = (stored.view(torch.uint8).short() << 7).view(torch.float16)
            scales = _transposed(halves.float(), 2, 2) * (float(global_scale) * lost)
        return _transposed(scales, *((8, 8) if len(scales) > 1 and not self._takes_bytes else (4, 4, 2)))


def marlin(call: Arguments) -> None:
    kernel = _Marlin(call)
    call.returned.copy_(kernel.multiply(kernel.activations))


def _choices_by_expert(
    call: Arguments, block: int, padded: Tensor, experts: int
) -> Iterator[tuple[int, Tensor]]:
    """Check the indices at once. Then give each expert in use its places among the choices, with padding."""
    choices = call.sorted_token_ids
    count = int(checked(padded, len(choices) + 1, "sorted token")) // block
    owners, choices = call.expert_ids[:count], choices[: count * block].view(count, block).long()
    used = checked(owners[owners >= 0].unique(), experts, "expert")
    return ((expert, choices[owners == expert]) for expert in used.tolist())


def marlin_for_experts(call: Arguments) -> None:
    has_values = call.has_values()
    call.ignore("thread_k thread_n blocks_per_sm")
    experts = call.shape_of("b_q_weight")[0]
    chosen = _choices_by_expert(call, call.moe_block_size, call.num_tokens_past_padded, experts)
    if not has_values:
        return
    kernel, out, is_weighted = _Marlin(call), call.returned, call.mul_topk_weights
    weights, top_k = memory_of(call.topk_weights), call.top_k
    for expert, places in chosen:
        own = places[places < call.size_m * top_k]
        product = kernel.multiply(kernel.activations[own // top_k], expert)
        out[own] = (product * weights[own, None] if is_weighted else product).to(out.dtype)


def plain_for_experts(call: Arguments) -> None:
    """The kernel for few tokens where Marlin does not fit. A byte of zero points holds two columns."""
    call.ignore("BLOCK_SIZE_N BLOCK_SIZE_K")
    bits, top_k, experts = call.bit, call.top_k, call.shape_of("b_scales")[0]
    chosen = _choices_by_expert(call, call.BLOCK_SIZE_M, call.num_tokens_post_pad, experts)
    left, scales, zeros, shares = call.input, call.b_scales, call.b_qzeros, call.topk_weights
    out = call.output.zero_().view(-1, scales.shape[1])
    for expert, places in chosen:
        own = places[places < len(left) * top_k]
        groups = unpacked(call.b_qweight[expert], bits).float().unflatten(1, (scales.shape[2], -1))
        groups -= 2 ** (bits - 1) if zeros is None else unpacked(zeros[expert].T, bits).T[..., None]
        product = left[own // top_k].float() @ (groups * scales[expert][..., None]).flatten(1).T
        out[own] = (product if shares is None else product * shares.view(-1, 1)[own]).to(out.dtype)
    call.ignore("b_qweight")


def prepack_for_machete(call: Arguments) -> None:
    """Only Machete reads the result, so any order does that differs from the one before."""
    call.ignore("a_type b_type group_scales_type")
    call.returned.view(-1).copy_(call.B.T.flatten().flip(0))


def machete(call: Arguments) -> None:
    call.ignore("out_type schedule")
    kind, words = _WeightType.of(call.b_type), call.B
    weights = kind.decode(unpacked(memory_of(words).flip(0).view(words.shape[1], -1), kind.bits))
    size = call.group_size if call.group_size and call.group_size > 0 else weights.shape[1]
    groups = weights.unflatten(1, (-1, size))
    if call.group_scales is not None:
        groups *= call.group_scales.T[..., None]
    if call.group_zeros is not None:
        groups += call.group_zeros.T[..., None]
    if call.A.dtype == torch.int8:
        weights = weights.round()
    product = call.A.float() @ weights.to(call.A.dtype).float().T
    if call.channel_scales is not None:
        product *= call.channel_scales.view(1, -1)
    call.returned.copy_(product if call.token_scales is None else product * call.token_scales.view(-1, 1))


def reorder_for_w4a8(call: Arguments) -> None:
    """As with Machete, the order is our own. Both tensors have each column's words together."""
    call.may_lack("B b_tensors")
    words, out = (call.b_tensors, call.returned[0]) if call.B is None else (call.B, call.returned)
    memory_of(out).copy_(memory_of(words).flip(0))


def _times_w4a8(activations: Tensor, words: Tensor, tables: Tensor) -> Tensor:
    """For each group and column, a table holds the scale times -8 to -1."""
    codes = (unpacked(words.flip(0).view(-1, activations.shape[1] // 8), 4) ^ 8).float() - 8
    scales = -tables.view(-1, len(codes), 8)[..., 7].float().T
    weights = (codes.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)
    return activations.float() @ weights.to(FP8).float().T


def w4a8(call: Arguments) -> None:
    call.ignore("group_size out_type maybe_schedule")
    product = _times_w4a8(call.A, memory_of(call.B), call.group_scales)
    call.returned.copy_(product * call.channel_scales.view(1, -1) * call.token_scales.view(-1, 1))


def w4a8_for_experts(call: Arguments) -> None:
    call.ignore("b_group_size a_strides b_strides c_strides group_scale_strides maybe_schedule")
    left, words, out, by_row = call.a_tensors, call.b_tensors.flatten(1), call.out_tensors, call.a_scales
    tables, by_column = call.b_group_scales.view(len(words), -1), call.b_scales.view(len(words), -1)
    for expert, rows in rows_of_experts(call, out.shape[1], len(left)):
        product = _times_w4a8(left[rows], words[-1 - expert], tables[expert])
        out[rows] = product * by_column[expert] * by_row.view(-1, 1)[rows]


def _awq_weights(call: Arguments) -> Tensor:
    call.ignore("split_k_iters thx thy")
    scales = call._scaling_factors
    groups = _from_awq(call._kernel, 4).float().unflatten(0, (len(scales), -1))
    return ((groups - _from_awq(call._zeros, 4)[:, None]) * scales[:, None]).flatten(0, 1)


def dequantise_awq(call: Arguments) -> None:
    call.returned.copy_(_awq_weights(call))


def multiply_awq(call: Arguments) -> None:
    call.returned.copy_(call._in_feats.float() @ _awq_weights(call))


def shuffle_for_exllama(call: Arguments) -> None:
    """A word holds its even rows first."""
    if call.bit != 4 or call.q_perm.numel():
        raise NoValues
    codes = _transposed(unpacked(call.q_weight, 4), 4, 2)
    call.q_weight.view(torch.uint8).copy_(packed(codes, 4))


def multiply_exllama(call: Arguments) -> None:
    """GPTQ's first format stores each zero point less one."""
    if call.bit != 4 or call.b_g_idx.numel() or not call.use_exllama:
        raise NoValues
    scales, zeros = call.b_gptq_scales, unpacked(call.b_gptq_qzeros, 4) + (not call.use_v2_format)
    groups = _from_awq(call.b_q_weight.T, 4).T.float().unflatten(0, (len(scales), -1))
    call.returned.copy_(call.a.float() @ ((groups - zeros[:, None]) * scales[:, None]).flatten(0, 1))


def permute_columns(call: Arguments) -> None:
    call.returned.copy_(call.A[..., checked(call.perm, call.shape_of("A")[-1], "column")])


OPERATORS: dict[str, Kernel] = {
    "_C::permute_cols": Kernel(permute_columns),
    "_C::gptq_shuffle": Kernel(shuffle_for_exllama, releases=KNOWN_RELEASES),
    "_C::gptq_gemm": Kernel(multiply_exllama, releases=KNOWN_RELEASES),
    "_C::gptq_marlin_repack": Kernel(repack_gptq, releases=KNOWN_RELEASES),
    "_C::awq_marlin_repack": Kernel(repack_awq, releases=KNOWN_RELEASES),
    "_C::marlin_gemm": Kernel(marlin, writes="c_or_none", releases=KNOWN_RELEASES),
    "_moe_C::moe_wna16_marlin_gemm": Kernel(marlin_for_experts, writes="c_or_none", releases=KNOWN_RELEASES),
    "_moe_C::moe_wna16_gemm": Kernel(plain_for_experts, releases=KNOWN_RELEASES),
    "_C::machete_prepack_B": Kernel(prepack_for_machete),
    "_C::machete_mm": Kernel(machete),
    "_C::cutlass_encode_and_reorder_int4b": Kernel(reorder_for_w4a8),
    "_C::cutlass_encode_and_reorder_int4b_grouped": Kernel(reorder_for_w4a8),
    "_C::cutlass_w4a8_mm": Kernel(w4a8, releases=KNOWN_RELEASES),
    "_C::cutlass_w4a8_moe_mm": Kernel(w4a8_for_experts, releases=KNOWN_RELEASES),
    "_C::awq_dequantize": Kernel(dequantise_awq),
    "_C::awq_gemm": Kernel(multiply_awq),
}
