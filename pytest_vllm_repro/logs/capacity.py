"""Reads the figures that vLLM prints as it starts: its memory, its KV cache and the kernels that it chose."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

from pytest_vllm_repro.facts import failures, lines, names

KV_SIZING, LOADING = "KV cache sizing", "loading"

_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
# The first that a traceback shows is the stage. Profiling calls the capture and the sampler too.
_STAGES = {
    "process_weights_after_loading": f", in {names.PACKS_WEIGHTS}",
    LOADING: f", in {names.LOADS}|{failures.WEIGHTS_DO_NOT_FIT}",
    "profiling": f", in {names.PROFILES}",
    "KV cache allocation": f", in {names.MAKES_KV_CACHE}",
    "graph capture": f", in {names.CAPTURES}",
    "sampler warm-up": failures.SAMPLER_DOES_NOT_FIT,
    "warm-up": f", in {names.WARMS_UP}",
}


@dataclass(frozen=True)
class Capacity:
    """A figure that the log does not state is None. Sizes are those of the fullest card."""

    weights_gib: float | None = None
    kv_cache_gib: float | None = None
    kv_cache_tokens: int | None = None
    context: int | None = None
    max_concurrency: float | None = None
    """How many requests of that context the cache holds."""
    graph_gib: float | None = None
    attention_backend: str | None = None
    """Several are joined with commas."""
    kernels: dict[str, str] = field(default_factory=dict)
    """The other choices, by role: linear, moe, mla_prefill, gdn_prefill, vision and sampler."""
    compile_cache: Literal["cold", "warm"] | None = None
    """None if nothing was compiled."""
    out_of_memory: str | None = None
    """The stage at which the start ran out of memory."""
    lacking_gib: float | None = None
    """The least that it then lacked."""
    largest_context: int | None = None
    """vLLM's estimate of the longest context that would fit, when the wanted one does not."""


def read_capacity(log: str) -> Capacity:
    """Read the log of one start."""
    kv_gib = next((size for line in lines.KV_CACHE_GIB if (size := _number(line, log)) is not None), None)
    kernels = {role: chosen for role, patterns in lines.KERNELS.items() if (chosen := _names(patterns, log))}
    stage = _out_of_memory(log)
    return Capacity(
        weights_gib=_number(lines.WEIGHTS_GIB, log, max),
        kv_cache_gib=kv_gib,
        kv_cache_tokens=_whole(lines.KV_CACHE_TOKENS, log),
        context=_whole(lines.CONTEXT_TOKENS, log) or _whole(lines.SETTINGS["context"], log),
        max_concurrency=_number(lines.CONCURRENCY, log),
        graph_gib=_number(lines.GRAPHS_GIB, log, max),
        attention_backend=kernels.pop("attention", None),
        kernels=kernels,
        compile_cache=_compile_cache(log),
        out_of_memory=stage,
        lacking_gib=_lacking_gib(log, kv_gib) if stage else None,
        largest_context=_whole(failures.LARGEST_CONTEXT, log),
    )


def _number(pattern: str, log: str, choose: Callable[[list[float]], float] = min) -> float | None:
    found = [float(text.replace(",", "")) for text in re.findall(pattern, log)]
    return choose(found) if found else None


def _whole(pattern: str, log: str) -> int | None:
    return None if (number := _number(pattern, log)) is None else int(number)


def _names(patterns: Iterable[str], log: str) -> str:
    found = {name for pattern in patterns for name in re.findall(pattern, log)}
    return ", ".join(sorted(found - {"unquantized"}))


def _compile_cache(log: str) -> Literal["cold", "warm"] | None:
    if re.search(lines.COMPILING, log):
        return "cold"
    return "warm" if re.search(lines.COMPILED_ALREADY, log) else None


def _out_of_memory(log: str) -> str | None:
    if "Application startup complete" in log:
        return None
    if re.search(failures.KV_CACHE_DOES_NOT_FIT, log):
        return KV_SIZING
    if re.search(failures.TOO_LITTLE_FREE_MEMORY, log):
        return "start"
    if not re.search(r"CUDA out of memory|CUDA error: out of memory", log):
        return None
    return next((stage for stage, sign in _STAGES.items() if re.search(sign, log)), "start")


def _lacking_gib(log: str, kv_gib: float | None) -> float | None:
    pairs = (
        failures.KV_CACHE_SHORTFALL,
        failures.ALLOCATION_SHORTFALL,
    )
    for found in filter(None, (re.search(pattern, log) for pattern in pairs)):
        needed, free = (float(found[at].replace(",", "")) * _GIB[found[at + 1]] for at in (1, 3))
        return round(needed - free, 3)
    return -kv_gib if kv_gib is not None and kv_gib <= 0 else None
