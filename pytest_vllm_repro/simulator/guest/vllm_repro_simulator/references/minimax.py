"""The kernel with which MiniMax M3 prepares its queries and keys and fills its caches."""

from __future__ import annotations

from torch import Tensor

from .contract import KNOWN_RELEASES, Arguments, Kernel, NoValues
from .formats import FP8, narrowed
from .kv_cache import check_slots, write
from .layers import angles_at, rms, turn

_WIDTH = 128


def _prepared(call: Arguments, heads: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Norm and rotate the heads into `out`, or else in place. The result is returned before it is rounded."""
    angles = angles_at(call.positions, call.cos_sin_cache)
    turned = turn(rms(heads, call.eps) * (weight.float() + 1), angles, is_neox=True)
    out = heads if out is None else out.view(heads.shape)
    out.copy_(narrowed(turned.to(heads.dtype), FP8) if out.dtype == FP8 else turned)
    return turned


def prepare(call: Arguments) -> None:
    """A token's row holds queries, keys and values, and in a sparse layer the index's queries and key."""
    call.may_lack("skip_index_branch")
    call.ignore(
        "rotary_dim index_q_norm_weight index_k_norm_weight index_slot_mapping index_cache index_q_out"
    )
    slots, kind, size = call.slot_mapping, call.kv_cache_dtype, call.block_size
    if slots is not None:
        check_slots(slots, call.shape_of("kv_cache")[0], size)
    if kind == "nvfp4":
        raise NoValues(kind)
    heads, counts = call.qkv.unflatten(1, (-1, _WIDTH)), [call.num_heads, *[call.num_kv_heads] * 2]
    queries, keys, values, index = heads.split([*counts, heads.shape[1] - sum(counts)], 1)
    _prepared(call, queries, call.q_norm_weight, call.q_out)
    _prepared(call, keys, call.k_norm_weight)
    if (cache := call.kv_cache) is not None:
        sides = cache.unbind(1) if cache.ndim == 5 else cache.transpose(1, 2).chunk(2, -1)
        for side, new in zip(sides, (keys, values)):
            write(side, slots, new, kind)
    if call.skip_index_branch or not call.num_index_heads:
        call.ignore("num_index_heads")
        return
    _prepared(call, index[:, :-1], call.index_q_norm_weight, call.index_q_out)
    key = _prepared(call, index[:, -1:], call.index_k_norm_weight)
    if (cache := call.index_cache) is not None:
        slots = slots if call.index_slot_mapping is None else call.index_slot_mapping
        is_narrow = cache.dtype == FP8
        write(cache, slots, key if is_narrow else index[:, -1], "fp8" if is_narrow else "auto")


OPERATORS = {"_C::fused_minimax_m3_qknorm_rope_kv_insert": Kernel(prepare, releases=KNOWN_RELEASES)}
