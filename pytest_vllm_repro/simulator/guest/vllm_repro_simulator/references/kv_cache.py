"""Kernels that write to the paged KV cache, or gather from it."""

from __future__ import annotations

import torch
from torch import Tensor

from ..card import IllegalAccess
from .contract import Arguments, Kernel, NoValues, checked, quantised, release

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def _write(call: Arguments, cache: Tensor, new: Tensor, scale: Tensor) -> None:
    """`cache` is [block, place in block, ...]. A negative slot marks padding."""
    tokens = (call.slot_mapping >= 0).nonzero().flatten()
    slots = call.slot_mapping[tokens]
    blocks, new = slots // cache.shape[1], new[tokens]
    if call.kv_cache_dtype in _FP8:
        new = quantised(new, scale.view(-1, 1), _FP8[call.kv_cache_dtype]).view(torch.uint8)
        cache = cache.view(torch.uint8)
    elif cache.dtype != new.dtype:
        raise NoValues(call.kv_cache_dtype)
    cache[blocks, slots % cache.shape[1]] = new.reshape(len(tokens), *cache.shape[2:])


def _check_slots(call: Arguments, blocks: int, block_size: int) -> None:
    slots = call.slot_mapping
    if len(slots) and (block := int(slots.max()) // block_size) >= blocks:
        raise IllegalAccess(f"block {block} of {blocks}")


def write_by_token(call: Arguments) -> None:
    _check_slots(call, *call.shape_of("key_cache")[:2])
    _write(call, call.key_cache, call.key, call.k_scale)
    _write(call, call.value_cache, call.value, call.v_scale)


def write_by_head(call: Arguments) -> None:
    _check_slots(call, *call.shape_of("key_cache")[::3])
    _write(call, call.key_cache.movedim(3, 1), call.key, call.k_scale)
    _write(call, call.value_cache.movedim(3, 1), call.value, call.v_scale)


def write_latent(call: Arguments) -> None:
    _check_slots(call, *call.shape_of("kv_cache")[:2])
    _write(call, call.kv_cache, torch.cat([call.kv_c, call.k_pe], -1), call.scale)


def gather(call: Arguments, skips_past_table: bool = False) -> None:
    has_values = call.has_values()
    call.ignore("batch_size token_to_seq num_tokens kv_cache_dtype scale")
    cache, tables, starts, bounds = (
        call.src_cache,
        call.block_table,
        call.seq_starts,
        call.cu_seq_lens.tolist(),
    )
    for row, (first, last) in enumerate(zip(bounds, bounds[1:])):
        places = torch.arange(last - first) + (0 if starts is None else starts[row])
        if skips_past_table:
            places = places[places < tables.shape[1] * cache.shape[1]]
        columns = checked(places // cache.shape[1], tables.shape[1], "block table entry")
        blocks = checked(tables[row, columns], len(cache), "block")
        if not has_values:
            continue
        gathered = cache[blocks, places % cache.shape[1]]
        if gathered.dtype != call.dst.dtype:
            raise NoValues("a quantised cache")
        call.dst[first : first + len(places)] = gathered


def gather_and_dequantise(call: Arguments) -> None:
    """From 0.27 on, this kernel leaves out the tokens that lie past the end of their block table."""
    gather(call, skips_past_table=release() >= (0, 27))


OPERATORS: dict[str, Kernel] = {
    "_C_cache_ops::reshape_and_cache_flash": Kernel(write_by_token),
    "_C_cache_ops::reshape_and_cache": Kernel(write_by_head),
    "_C_cache_ops::concat_and_cache_mla": Kernel(write_latent),
    "_C_cache_ops::cp_gather_cache": Kernel(gather),
    "_C_cache_ops::gather_and_maybe_dequant_cache": Kernel(gather_and_dequantise),
}
