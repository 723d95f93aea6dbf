"""What a build chose for the settings that the deployment leaves open, as its log says."""

import re
from collections.abc import Iterator

from pytest_vllm_repro.checks.replies import Difference
from pytest_vllm_repro.facts import lines

CONTEXT, KV_CAPACITY, KERNELS, IGNORED = "context", "KV cache capacity", "kernels", "ignored variables"
PATTERNS = {
    **lines.SETTINGS,
    KV_CAPACITY: lines.KV_CACHE_TOKENS,
    KERNELS: lines.ANY_KERNEL,
    IGNORED: lines.UNKNOWN_VARIABLE,
}
# The capacity follows the memory that happens to be free.
_CAPACITY_NOISE = 0.05


def defaults_in(log: str) -> dict[str, str]:
    found = {name: sorted(set(re.findall(pattern, log))) for name, pattern in PATTERNS.items()}
    return {name: ", ".join(values) for name, values in found.items() if values}


def unread_defaults(old: dict[str, str], new: dict[str, str]) -> list[str]:
    """Return the settings that cannot be compared, because a build did not state them."""
    return [name for name in PATTERNS if name != IGNORED and not (name in old and name in new)]


def changed_defaults(old: dict[str, str], new: dict[str, str]) -> Iterator[tuple[str, Difference]]:
    for name in PATTERNS:
        before, now = old.get(name, "none" if name == IGNORED else ""), new.get(name, "")
        if not (before and now) or before == now:
            continue
        if name == KV_CAPACITY and abs(_number(now) / _number(before) - 1) < _CAPACITY_NOISE:
            continue
        breaks = name == CONTEXT and _number(now) < _number(before)
        yield name, Difference("default", f"{name}: {before} became {now}", breaks=breaks)


def assertion_that_it_stays(name: str, value: str) -> str:
    """Return a line of a test that fails when `vllm_engine` chooses otherwise."""
    found = f"re.findall({PATTERNS[name]!r}, vllm_engine.log)"
    if name == CONTEXT:
        return f"assert vllm_engine.get('/v1/models').json()['data'][0]['max_model_len'] >= {_number(value)}"
    if name == KV_CAPACITY:
        least = round(_number(value) * (1 - _CAPACITY_NOISE))
        return f"assert int({found}[0].replace(',', '')) >= {least}"
    return f"assert sorted(set({found})) == {value.split(', ') if value else []!r}"


def _number(text: str) -> int:
    return int(text.split(", ")[0].replace(",", ""))
