"""Reads the figures that vLLM prints as it starts: its memory, its KV cache and the kernels that it chose."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

KV_SIZING, LOADING = "KV cache sizing", "loading"

_NUMBER = r"(-?[\d,]*\.?\d+)"
_SIZE = rf"{_NUMBER} (bytes|[KMG]iB)"
_GIB = {"bytes": 2**-30, "KiB": 2**-20, "MiB": 2**-10, "GiB": 1}
# A later pattern replaces an earlier one: from 0.34 on, the cache gets its final size after the warm-up.
_KV_GIB = (
    rf"reserved {_NUMBER} GiB memory for KV Cache",
    rf"Available KV cache memory: {_NUMBER} GiB",
    rf"KV cache blocks \({_NUMBER} GiB\) fit within",
    rf"Extended KV cache to \d+ blocks \({_NUMBER} GiB",
)
# The newest releases print one table in place of a line for each choice.
_TABLE_ROW = r"\] +{} +\| +\d+ \| ([^\s|]+)"
_ATTENTION = (
    r"Using (\w+) attention backend out of",
    r"Using AttentionBackendEnum\.(\w+) backend",
    r"Using (\w+) backend (?:\(selected via|out of potential)",
    _TABLE_ROW.format("attention"),
)
_KERNELS = {
    "linear": (
        r"(?:Using|Selected) (\w+Kernel) for ",
        r"Using (?:\w+\.)?(\w+) for (?:NV|MX)FP\d GEMM",
        _TABLE_ROW.format("linear"),
    ),
    "moe": (
        r"Using '?(\w+)'? (?:\w+ ){0,2}MoE backend",
        r"Using (\w+) backend for \w+ MoE",
        _TABLE_ROW.format("moe"),
    ),
    "mla_prefill": (r"Using (\w+) MLA prefill backend",),
    "gdn_prefill": (r"Using ([\w/]+) GDN prefill kernel",),
    "vision": (r"Using (?:backend )?(?:\w+\.)?(\w+) for (?:vit attention|MMEncoderAttention)",),
    "sampler": (r"Using (FlashInfer) for top-p",),
}
_KV_REFUSAL = r"No available memory for the cache blocks|larger than the available KV cache memory"
# The first that a traceback shows is the stage. Profiling calls the capture and the sampler too.
_STAGES = {
    "process_weights_after_loading": r", in process_weights_after_loading",
    LOADING: r", in load_model|Failed to load model - not enough GPU memory",
    "profiling": r", in determine_available_memory",
    "KV cache allocation": r", in initialize_kv_cache",
    "graph capture": r", in capture_model",
    "sampler warm-up": r"out of memory occurred when warming up sampler",
    "warm-up": r", in compile_or_warm_up_model",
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
    kv_gib = next((size for pattern in _KV_GIB[::-1] if (size := _number(pattern, log)) is not None), None)
    stage = _out_of_memory(log)
    return Capacity(
        weights_gib=_number(rf"Model loading took {_NUMBER} ?Gi?B", log, max),
        kv_cache_gib=kv_gib,
        kv_cache_tokens=_whole(rf"KV cache size: {_NUMBER} tokens", log),
        context=_whole(rf"Maximum concurrency for {_NUMBER} tokens", log)
        or _whole(r"\bmax_seq_len=(\d+)", log),
        max_concurrency=_number(rf"Maximum concurrency for \S+ tokens per request: {_NUMBER}x", log),
        graph_gib=_number(rf"Graph capturing finished in \S+ secs, took {_NUMBER} GiB", log, max),
        attention_backend=_names(_ATTENTION, log) or None,
        kernels={role: names for role, patterns in _KERNELS.items() if (names := _names(patterns, log))},
        compile_cache=_compile_cache(log),
        out_of_memory=stage,
        lacking_gib=_lacking_gib(log, kv_gib) if stage else None,
        largest_context=_whole(r"estimated maximum model length is (\d+)", log),
    )


def _number(pattern: str, log: str, choose: Callable[[list[float]], float] = min) -> float | None:
    found = [float(text.replace(",", "")) for text in re.findall(pattern, log)]
    return choose(found) if found else None


def _whole(pattern: str, log: str) -> int | None:
    return None if (number := _number(pattern, log)) is None else int(number)


def _names(patterns: Iterable[str], log: str) -> str:
    names = {name for pattern in patterns for name in re.findall(pattern, log)}
    return ", ".join(sorted(names - {"unquantized"}))


def _compile_cache(log: str) -> Literal["cold", "warm"] | None:
    if "Compiling a graph for" in log:
        return "cold"
    return "warm" if re.search(r"Directly load (?:AOT|the compiled graph)", log) else None


def _out_of_memory(log: str) -> str | None:
    if "Application startup complete" in log:
        return None
    if re.search(_KV_REFUSAL, log):
        return KV_SIZING
    if re.search(r"Free memory on device .* on startup is less than", log):
        return "start"
    if not re.search(r"CUDA out of memory|CUDA error: out of memory", log):
        return None
    return next((stage for stage, sign in _STAGES.items() if re.search(sign, log)), "start")


def _lacking_gib(log: str, kv_gib: float | None) -> float | None:
    pairs = (
        rf"\({_SIZE} KV cache is needed, which is larger than the available KV cache memory \({_SIZE}",
        rf"Tried to allocate {_SIZE}\. .{{0,80}}? of which {_SIZE} is free",
    )
    for found in filter(None, (re.search(pattern, log) for pattern in pairs)):
        needed, free = (float(found[at].replace(",", "")) * _GIB[found[at + 1]] for at in (1, 3))
        return round(needed - free, 3)
    return -kv_gib if kv_gib is not None and kv_gib <= 0 else None
