"""Kernels that write to the paged KV cache, or gather from it."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ..card import IllegalAccess
from .contract import KNOWN_RELEASES, Arguments, Kernel, NoValues, checked, is_among, release
from .formats import FP8, largest, narrowed, power_of_two_above, to_e8m0
from .layers import angles_at, rms, turn

_FP8 = {"fp8": FP8, "fp8_e4m3": FP8, "fp8_e5m2": torch.float8_e5m2}
_LATENT, _TILE = 512, 128


def write(cache: Tensor, slots: Tensor, new: Tensor, kind: str = "auto", scale: Tensor | None = None) -> None:
    """`cache` is [block, place in block, ...]. A negative slot marks padding."""
    check_slots(slots, *cache.shape[:2])
    tokens = (slots >= 0).nonzero().flatten()
    slots, new = slots[tokens], new[tokens]
    if kind in _FP8:
        new = narrowed(new.float() / (1 if scale is None else scale.view(-1, 1)), _FP8[kind])
        cache = cache.view(new.dtype)
    elif cache.dtype != new.dtype:
        raise NoValues(kind)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = new.reshape(len(tokens), *cache.shape[2:])


def check_slots(slots: Tensor, blocks: int, block_size: int) -> None:
    if len(slots) and (block := int(slots.max()) // block_size) >= blocks:
        raise IllegalAccess(f"block {block} of {blocks}")


def write_by_token(call: Arguments) -> None:
    slots, kind = call.slot_mapping, call.kv_cache_dtype
    check_slots(slots, *call.shape_of("key_cache")[:2])
    write(call.key_cache, slots, call.key, kind, call.k_scale)
    write(call.value_cache, slots, call.value, kind, call.v_scale)


def norm_rotate_and_write(call: Arguments) -> None:
    slots, kind, pairs = call.slot_mapping, call.kv_cache_dtype, call.rotary_pairs
    check_slots(slots, *call.shape_of("k_cache")[:2])
    heads = call.qkv.unflatten(1, (-1, call.head_dim))
    queries, keys, values = heads.split([call.num_q_heads, call.num_kv_heads, call.num_kv_heads], 1)
    angles = torch.cat([angles_at(call.positions, table)[:, :pairs] for table in (call.cos, call.sin)], 1)
    for part, weight, out in ((queries, call.q_weight, call.q_out), (keys, call.k_weight, call.k_out)):
        normal = (rms(part, call.epsilon) * (weight.float() + call.norm_weight_bias)).to(part.dtype)
        turned = turn(normal.float(), angles, is_neox=True).to(part.dtype).view(out.shape)
        scaled = turned.float() / call.q_scale
        out.copy_(narrowed(scaled, FP8) if out.dtype == FP8 else turned)
    call.v_out.copy_(values.reshape(call.v_out.shape))
    write(call.k_cache, slots, call.k_out.unflatten(1, (-1, call.head_dim)), kind, call.k_scale)
    write(call.v_cache, slots, values, kind, call.v_scale)


def write_by_head(call: Arguments) -> None:
    slots, kind = call.slot_mapping, call.kv_cache_dtype
    check_slots(slots, *call.shape_of("key_cache")[::3])
    write(call.key_cache.movedim(3, 1), slots, call.key, kind, call.k_scale)
    write(call.value_cache.movedim(3, 1), slots, call.value, kind, call.v_scale)


def write_latent(call: Arguments) -> None:
    call.may_lack("skip_scale")
    slots, kind = call.slot_mapping, call.kv_cache_dtype
    check_slots(slots, *call.shape_of("kv_cache")[:2])
    cache, scale, is_unscaled = call.kv_cache, call.scale, call.skip_scale
    if kind == "fp8_ds_mla":
        write(cache.view(torch.uint8), slots, scaled_latent(call.kv_c, call.k_pe, cache.shape[2]))
    else:
        write(cache, slots, torch.cat([call.kv_c, call.k_pe], -1), kind, None if is_unscaled else scale)


def scaled_latent(latent: Tensor, rotated: Tensor, width: int) -> Tensor:
    """A token's bytes are its latent in FP8, a float scale for each tile, and its rotated part as it is."""
    tiles = latent.float().unflatten(1, (-1, _TILE))
    scales = tiles.abs().amax(-1) / largest(FP8)
    if is_among((KNOWN_RELEASES[0], (0, 30))):
        scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
    elif is_among(((0, 36), KNOWN_RELEASES[1])):
        scales = power_of_two_above(scales.clamp(min=1e-4))
    else:
        raise NoValues("this release's layout")
    parts = (narrowed(tiles / scales[..., None], FP8).flatten(1), scales, rotated.contiguous())
    row = torch.cat([part.view(torch.uint8) for part in parts if part.numel()], 1)
    return functional.pad(row, (0, width - row.shape[1]))


def from_scaled_latent(rows: Tensor) -> Tensor:
    latent, scales, rotated = rows.tensor_split([_LATENT, _LATENT + 16], -1)
    latent = latent.view(FP8).float() * scales.view(torch.float32).repeat_interleave(_TILE, -1)
    return torch.cat([latent.bfloat16(), rotated.view(torch.bfloat16)], -1)


def rotate_and_write_latent(call: Arguments) -> None:
    slots = call.slot_mapping
    check_slots(slots, *call.shape_of("kv_cache")[:2])
    tokens = (slots >= 0).nonzero().flatten()
    angles = angles_at(call.positions[tokens], call.cos_sin_cache).to(call.q_pe.dtype)
    for heads in (call.q_pe, call.k_pe.view(len(call.k_pe), 1, -1)):
        heads[tokens] = turn(heads[tokens], angles, is_neox=call.is_neox)
    latent = torch.cat([call.kv_c, call.k_pe.flatten(1)], -1)
    write(call.kv_cache, slots, latent, call.kv_cache_dtype, call.kv_cache_scale)


def _indexer_parts(cache: Tensor, width: int) -> list[Tensor]:
    """A block of the indexer's cache has all its keys first, and then their scales."""
    parts = cache.view(torch.uint8).flatten(1).tensor_split([cache.shape[1] * width], 1)
    return [part.unflatten(1, (cache.shape[1], -1)) for part in parts]


def write_indexer_keys(call: Arguments) -> None:
    slots, kind = call.slot_mapping, call.kv_cache_dtype
    check_slots(slots, *call.shape_of("kv_cache")[:2])
    groups = call.k.float().unflatten(1, (-1, call.quant_block_size))
    scales = groups.abs().amax(-1).clamp(min=1e-4) / largest(FP8)
    scales = power_of_two_above(scales) if kind in ("ue8m0", "mxfp8") else scales
    key_cache, scale_cache = _indexer_parts(call.kv_cache, call.k.shape[1])
    write(key_cache, slots[: len(groups)], groups / scales[..., None], "fp8")
    stored = to_e8m0(scales).repeat_interleave(4, 1) if kind == "mxfp8" else scales.view(torch.uint8)
    write(scale_cache, slots[: len(groups)], stored)


def _places(
    call: Arguments, cache: str, bounds: list[int], *, skips_past_table: bool = False
) -> Iterator[tuple[slice, tuple[Tensor, Tensor]]]:
    """For each sequence: its rows in the output, and its blocks and places in the cache."""
    call.may_lack("seq_starts")
    call.ignore("batch_size")
    has_values, tables, starts = call.has_values(), call.block_table, call.seq_starts
    count, size = call.shape_of(cache)[:2]
    for row, (first, last) in enumerate(zip(bounds, bounds[1:])):
        places = torch.arange(max(last - first, 0)) + (0 if starts is None else starts[row])
        if skips_past_table:
            places = places[places < tables.shape[1] * size]
        blocks = checked(
            tables[row, checked(places // size, tables.shape[1], "block table entry")], count, "block"
        )
        if has_values and len(places):
            yield slice(first, first + len(places)), (blocks, places % size)
    # A sequence with no tokens reads nothing.
    call.ignore(f"{cache} dst dst_k dst_scale")


def gather(call: Arguments) -> None:
    for rows, places in _places(call, "src_cache", call.cu_seq_lens.tolist()):
        call.dst[rows] = call.src_cache[places].view(call.dst.dtype)


def gather_and_dequantise(call: Arguments) -> None:
    call.ignore("token_to_seq num_tokens scale")
    kind, bounds = call.kv_cache_dtype, call.cu_seq_lens.tolist()
    # From 0.27 on, this kernel leaves out the tokens that lie past the end of their block table.
    for rows, places in _places(call, "src_cache", bounds, skips_past_table=release() >= (0, 27)):
        gathered = call.src_cache[places]
        if kind not in _FP8 and gathered.dtype != call.dst.dtype:
            raise NoValues(kind)
        call.dst[rows] = gathered.view(_FP8[kind]).float() * call.scale if kind in _FP8 else gathered


def gather_scaled_latent(call: Arguments) -> None:
    call.ignore("seq_lens")
    total, width = call.shape_of("dst")
    bounds = [*call.workspace_starts[: call.batch_size].clamp(max=total).tolist(), total]
    for rows, places in _places(call, "src_cache", bounds):
        call.dst[rows] = from_scaled_latent(call.src_cache.view(torch.uint8)[places])[:, :width]


def gather_indexer_keys(call: Arguments) -> None:
    total, width = call.shape_of("dst_k")
    for rows, places in _places(call, "kv_cache", call.cu_seq_lens.clamp(max=total).tolist()):
        for out, part in zip((call.dst_k, call.dst_scale), _indexer_parts(call.kv_cache, width)):
            out.view(torch.uint8)[rows] = part[places]


def convert(call: Arguments) -> None:
    source, out, dtype = call.src_cache, call.dst_cache, _FP8.get(call.kv_cache_dtype)
    if dtype is None:
        raise NoValues(call.kv_cache_dtype)
    # The kernel walks both as flat arrays, so their shapes may differ.
    if source.element_size() == 1:
        out.copy_((source.view(dtype).float() * call.scale).reshape(out.shape))
    else:
        out.view(dtype).copy_(narrowed(source.float() / call.scale, dtype).reshape(out.shape))


OPERATORS: dict[str, Kernel] = {
    "_C_cache_ops::reshape_and_cache_flash": Kernel(write_by_token),
    "_C::fused_qknorm_rope_cache": Kernel(norm_rotate_and_write),
    "_C_cache_ops::reshape_and_cache": Kernel(write_by_head),
    "_C_cache_ops::concat_and_cache_mla": Kernel(write_latent),
    "_C_cache_ops::concat_and_cache_mla_rope_fused": Kernel(rotate_and_write_latent),
    "_C_cache_ops::indexer_k_quant_and_cache": Kernel(write_indexer_keys, releases=KNOWN_RELEASES),
    "_C_cache_ops::cp_gather_cache": Kernel(gather),
    "_C_cache_ops::gather_and_maybe_dequant_cache": Kernel(gather_and_dequantise),
    "_C_cache_ops::cp_gather_and_upconvert_fp8_kv_cache": Kernel(
        gather_scaled_latent, releases=KNOWN_RELEASES
    ),
    "_C_cache_ops::cp_gather_indexer_k_quant_cache": Kernel(gather_indexer_keys, releases=KNOWN_RELEASES),
    "_C_cache_ops::convert_fp8": Kernel(convert),
}
