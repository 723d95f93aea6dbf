"""Tells a leak from caches that fill, for `assert_no_leak` and for `repro.sh` alike.

An engine keeps memory for each new shape of batch. On a busy host the shapes vary, and that can go on for
long. Requests that are sent one by one have the same shapes on any host, so growth under those is a leak.
"""

import statistics
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from pytest_vllm_repro.verdict.faults import Fault, FaultKind

History = dict[str, list[int]]
"""The bytes in use after each round, by the place that holds them."""

_JUDGED_ROUNDS = 5
_FEWEST_ROUNDS = 8
_USUAL_ROUNDS = 60
_MOST_ROUNDS = 240
# A cache fills ever more slowly, and a leak keeps at least this share of its pace.
_KEPT_PACE = 0.8
# Pages of mapped files are left out: the kernel drops and shares those as it likes.
_OWN_MEMORY = ("RssAnon:", "RssShmem:", "VmSwap:")


def watch_memory(
    run_round: Callable[[int, bool], Mapping[str, int]], requests: int, kib_per_request: float
) -> tuple[History, Fault | None]:
    """Run rounds until memory settles. `run_round` gets a number, and whether to send one by one."""
    history: History = {}

    def grows_after(count: int, one_by_one: bool) -> str | None:
        for _ in range(count):
            done = len(next(iter(history.values()), ()))
            for place, used in run_round(done + 1, one_by_one).items():
                history.setdefault(place, []).append(used)
        worst = max(history, key=lambda place: steady_growth(history[place]))
        return worst if steady_growth(history[worst]) > kib_per_request * 1024 * requests else None

    for number in range(_FEWEST_ROUNDS, _MOST_ROUNDS + 1):
        place = grows_after(_FEWEST_ROUNDS if number == _FEWEST_ROUNDS else 1, False)
        if place is None:
            return history, None
        if number == _USUAL_ROUNDS and (leaking := grows_after(_FEWEST_ROUNDS, True)):
            return history, Fault(FaultKind.LEAK, _describe(leaking, history[leaking], requests))
        if number == _USUAL_ROUNDS:
            grows_after(_JUDGED_ROUNDS, False)  # The quiet rounds must not pass for settling.
    assert place
    sizes, quarter = history[place], _MOST_ROUNDS // 4
    earlier, latest = sizes[-2 * quarter] - sizes[-3 * quarter], sizes[-1] - sizes[-quarter - 1]
    summary = _describe(place, sizes, requests)
    if latest >= _KEPT_PACE * earlier:
        return history, Fault(FaultKind.LEAK, summary)
    doubt = "but ever more slowly, as a cache does; run it on a quieter host, or with a smaller load"
    return history, Fault(FaultKind.INTERFERENCE, f"{summary}, {doubt}")


def parts_of_round(load: Mapping[str, Any], number: int, one_by_one: bool) -> list[dict[str, Any]]:
    """Return the fields of the loads that make up a round. No two rounds share a prompt."""
    if not one_by_one:
        return [{**load, "seed": load["seed"] + number}]
    first = load["seed"] + 2 * _MOST_ROUNDS + number * load["count"]
    return [{**load, "count": 1, "seed": first + index} for index in range(load["count"])]


def steady_growth(sizes: Sequence[int]) -> float:
    """Return the median of the latest steps, which neither a warm-up nor one pool's expansion moves."""
    return statistics.median([later - earlier for earlier, later in pairwise(sizes[-_JUDGED_ROUNDS - 1 :])])


def own_bytes(pid: int) -> int:
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return 0
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(_OWN_MEMORY))


def _describe(place: str, sizes: Sequence[int], requests: int) -> str:
    return (
        f"memory on {place} still grows by {steady_growth(sizes) / requests / 1024:.0f} KiB a request after "
        f"{len(sizes) * requests} requests: from {sizes[0] >> 20} to {sizes[-1] >> 20} MiB"
    )
