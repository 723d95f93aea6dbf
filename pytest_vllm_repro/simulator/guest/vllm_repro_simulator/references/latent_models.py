"""The kernels with which DeepSeek V4 and Kimi K3 prepare their queries and keys and fill their caches."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .contract import KNOWN_RELEASES, Arguments, Kernel
from .formats import FP8, largest, narrowed, power_of_two_above, to_e8m0
from .kv_cache import check_slots, scaled_latent, write
from .layers import angles_at, rms, turn

_ROTATED = 64


def _rotated(call: Arguments, heads: Tensor) -> Tensor:
    """A float copy of [token, head, width], with the end of each head rotated if the call has positions."""
    heads, positions = heads.float().clone(), call.position_ids
    if positions is not None:
        turn(heads[..., -_ROTATED:], angles_at(positions[: len(heads)], call.cos_sin_cache), is_neox=False)
    return heads


def _scaled(values: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    values = values.float() if factor is None else values.float() * factor
    return narrowed(values, FP8).view(dtype) if dtype.itemsize == 1 else values.to(dtype)


def _slots(call: Arguments) -> Tensor:
    check_slots(call.slot_mapping, call.shape_of("k_cache")[0], call.cache_block_size)
    return call.slot_mapping


def _deepseek_queries(call: Arguments, queries: Tensor) -> Tensor:
    call.may_lack("apply_q_norm apply_q_rope")
    epsilon = call.eps
    queries = queries if call.apply_q_norm is False else rms(queries, epsilon)
    return queries if call.apply_q_rope is False else _rotated(call, queries)


def insert_deepseek_keys(call: Arguments) -> None:
    """A cache of bytes has an exponent for each group, and any other cache has plain rows."""
    call.may_lack("fp8_scale kv_mxfp8")
    slots, cache, size, scale = _slots(call), call.k_cache, call.cache_block_size, call.fp8_scale
    keys = _rotated(call, call.kv[: len(slots), None])[:, 0]
    if cache.dtype != torch.uint8 or scale is not None:
        write(cache, slots, _scaled(keys, None if scale is None else 1 / scale, cache.dtype))
        return
    keys, blocks = keys.to(call.kv.dtype), cache.flatten(1)
    groups = (keys.view(-1, 16, 32) if call.kv_mxfp8 else keys.view(-1, 8, 64)[:, :7]).float()
    scales = power_of_two_above(groups.abs().amax(-1).clamp(min=1e-4) / largest(FP8))
    codes, exponents = narrowed(groups / scales[..., None], FP8).flatten(1).view(torch.uint8), to_e8m0(scales)
    if call.kv_mxfp8:
        parts = [torch.cat([codes, exponents], 1)]
    else:
        parts = [
            torch.cat([codes, keys[:, -_ROTATED:].view(torch.uint8)], 1),
            functional.pad(exponents, (0, 1)),
        ]
    for part in parts:
        write(blocks[:, : size * part.shape[1]].unflatten(1, (size, -1)), slots, part)
        blocks = blocks[:, size * part.shape[1] :]


def prepare_deepseek(call: Arguments) -> None:
    call.may_lack("q q_in q_fp8 q_fp8_scale_inv is_q_interleaved")
    call.ignore("q_head_padded")
    insert_deepseek_keys(call)
    # Interleaved queries have the first 16 values of all heads, then the next 16, and so on.
    queries, parts = call.q_in if call.q is None else call.q, 32 if call.is_q_interleaved else 1
    tokens, heads, width = queries.shape
    queries = queries.reshape(tokens, parts, heads, -1).transpose(1, 2).flatten(2)
    out = next(out for out in (call.returned, call.q_fp8, call.q) if out is not None)
    queries = functional.pad(_deepseek_queries(call, queries), (0, 0, 0, out.shape[1] - heads))
    queries = queries.unflatten(2, (parts, width // parts)).transpose(1, 2).reshape(out.shape)
    out.copy_(_scaled(queries, call.q_fp8_scale_inv, out.dtype))


def _joined(own: Tensor, shared: Tensor) -> Tensor:
    return torch.cat([own.float(), shared.float().view(len(own), 1, -1).expand(-1, own.shape[1], -1)], -1)


def _insert_kimi_latent(call: Arguments) -> Tensor:
    """Returns the rotated part of the keys."""
    call.may_lack("cache_scale_inv")
    slots, cache, latent = _slots(call), call.k_cache, call.kv_c_normed
    shared = _rotated(call, call.k_pe.view(len(latent), 1, -1))[:, 0]
    if cache.element_size() == 1 and call.cache_scale_inv is None:
        write(cache.view(torch.uint8), slots, scaled_latent(latent, shared.to(latent.dtype), cache.shape[2]))
    else:
        write(cache, slots, _scaled(torch.cat([latent, shared], -1), call.cache_scale_inv, cache.dtype))
    return shared


def prepare_kimi_decode(call: Arguments) -> None:
    call.may_lack("q_scale_inv")
    _insert_kimi_latent(call)
    queries = torch.cat([call.ql_nope, _rotated(call, call.q_pe)], -1)
    call.mqa_q.copy_(_scaled(queries, call.q_scale_inv, call.mqa_q.dtype))


def _store_kimi_keys(call: Arguments, shared: Tensor) -> None:
    call.may_lack("k_out k_fp8 v k_scale_inv v_scale_inv")
    out = call.k_fp8 if call.k_out is None else call.k_out
    out.copy_(_scaled(_joined(call.k_nope, shared), call.k_scale_inv, out.dtype))
    if call.v is not None:
        call.v_fp8.copy_(_scaled(call.v, call.v_scale_inv, call.v_fp8.dtype))


def prepare_kimi_prefill(call: Arguments) -> None:
    call.may_lack("q_fp8 q_scale_inv")
    _store_kimi_keys(call, _insert_kimi_latent(call))
    out = call.q if call.q_fp8 is None else call.q_fp8
    out.copy_(_scaled(_rotated(call, call.q), call.q_scale_inv, out.dtype))


def join_kimi_keys(call: Arguments) -> None:
    _store_kimi_keys(call, call.k_pe)


OPERATORS: dict[str, Kernel] = {
    f"_C::fused_{name}": Kernel(reference, releases=KNOWN_RELEASES)
    for name, reference in {
        "deepseek_v4_kv_rope_insert": insert_deepseek_keys,
        "deepseek_v4_qnorm_rope_kv_rope_quant_insert": prepare_deepseek,
        "deepseek_v4_qnorm_rope_kv_rope_full_cache_bf16_insert": prepare_deepseek,
        "deepseek_v4_qnorm_rope_kv_rope_full_cache_fp8_insert": prepare_deepseek,
        "kimi_k3_mla_decode_q_concat_kv_cache_insert": prepare_kimi_decode,
        "kimi_k3_mla_decode_q_concat_kv_cache_fp8_insert": prepare_kimi_decode,
        "kimi_k3_mla_decode_q_concat_ds_mla_insert": prepare_kimi_decode,
        "kimi_k3_mla_key_concat_kv_cache_insert": prepare_kimi_prefill,
        "kimi_k3_mla_key_concat_ds_mla_insert": prepare_kimi_prefill,
        "kimi_k3_mla_qkv_quant_kv_cache_fp8_insert": prepare_kimi_prefill,
        "kimi_k3_mla_kv_concat": join_kimi_keys,
        "kimi_k3_mla_kv_concat_quant_fp8": join_kimi_keys,
    }.items()
}
