"""Who gets which free devices. Every waiter works out the same plan, so there is no scheduler."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class QueuedRequest:
    name: str
    count: int
    groups: Sequence[Sequence[str]]  # `count` devices from any one of these will do
    insists: bool = False  # it has been overtaken often enough


def plan(queue: Iterable[QueuedRequest], free: Iterable[str]) -> dict[str, list[str]]:
    """Return the devices that each wish may take now, all or none. `queue` is oldest first.

    A small wish may overtake a large one that does not fit yet, which keeps devices busy. Once
    the large one insists, what comes free is kept for it, which keeps it from starving.
    """
    left = set(free)
    granted = {}
    for wish in queue:
        offers = [[key for key in group if key in left] for group in wish.groups if len(group) >= wish.count]
        if not offers:
            continue
        best = max(offers, key=lambda offer: min(len(offer), wish.count))[: wish.count]
        if len(best) == wish.count:
            granted[wish.name] = best
        if len(best) == wish.count or wish.insists:
            left.difference_update(best)
    return granted
