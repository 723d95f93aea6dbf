"""The table of what each build gets from one kind of device. It is made from the answer's JSON."""

from collections.abc import Iterator
from typing import Any

from pytest_vllm_repro.qualify.defaults import KERNELS, KV_CAPACITY
from pytest_vllm_repro.support.text import one_line

Data = dict[str, Any]
SIDES = ("from", "to")

# Each figure's heading and form, and the measured errors that apply to it.
_KV_ERROR = "{kv_mean:.1%} on average, {kv_worst:.1%} at worst"
_FIGURES = {
    "weights_gib": ("weights on a card", "{:.2f} GiB", "{weights:.1%} at worst"),
    "kv_cache_gib": ("KV cache on a card", "{:.2f} GiB", _KV_ERROR + " ({kv_worst_gib:.2f} GiB)"),
    "kv_cache_tokens": ("KV cache", "{:,} tokens", _KV_ERROR),
    "max_concurrency": ("concurrency", "{:.2f}x at {context:,} tokens", _KV_ERROR),
    "graph_gib": ("CUDA graphs", "{:.2f} GiB", ""),
    "out_of_memory": ("out of memory in", "{}", ""),
    "largest_context": ("largest context that fits", "{:,} tokens", _KV_ERROR),
    "compile_cache": ("compile cache", "{}", ""),
    "attention_backend": ("attention", "{}", ""),
}


def table(hardware: Data, builds: Data) -> Iterator[str]:
    """Yield its lines. `builds` has each side's label."""
    error = hardware["measured_error"]
    heading = f"measured error (real launches: {error['launches']})" if error else ""
    rows = [("", builds["from"], builds["to"], heading), *_capacity_rows(hardware), *_other_rows(hardware)]
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    for side in SIDES:
        if hardware["starts"][side] is False:
            yield f"{builds[side]} says: {one_line(hardware['capacity'][side]['error'] or '', 700)}"
        if hardware["capacity"][side]["marginal"]:
            yield f"{builds[side]} is within the measured error of the limit. A real card may go either way."


def _capacity_rows(hardware: Data) -> Iterator[tuple[str, ...]]:
    sides, error = [hardware["capacity"][side] for side in SIDES], hardware["measured_error"]
    words = [{True: "yes", False: "no", None: "not known"}[hardware["starts"][side]] for side in SIDES]
    marked = [
        f"marginal ({word} here)" if side["marginal"] else word
        for word, side in zip(words, sides, strict=True)
    ]
    yield "starts", *marked, ""
    for name, (heading, form, its_error) in _FIGURES.items():
        cells = ["-" if side[name] is None else form.format(side[name], **side) for side in sides]
        if cells != ["-", "-"]:
            yield heading, *cells, its_error.format(**error) if error else ""
    for role in sides[0]["kernels"] | sides[1]["kernels"]:
        yield f"{role.replace('_', ' ')} kernel", *(side["kernels"].get(role, "-") for side in sides), ""


def _other_rows(hardware: Data) -> Iterator[tuple[str, ...]]:
    old, new = (hardware["defaults"][side] for side in SIDES)
    names_kernels = any(hardware["capacity"][side]["attention_backend"] for side in SIDES)
    for name in old | new:
        if name != KV_CAPACITY and not (name == KERNELS and names_kernels):
            yield name, old.get(name, "-"), new.get(name, "-"), ""
    for change in hardware["speed"]["changes"] if hardware["speed"] else ():
        yield change["measure"], _figures(change["reference"]), _figures(change["candidate"]), ""


def _figures(percentiles: dict[str, float]) -> str:
    if len(percentiles) == 1:
        return f"{percentiles['p50']:,.1f} tokens/s"
    return "/".join(f"{seconds * 1000:.0f}" for seconds in percentiles.values()) + " ms"
