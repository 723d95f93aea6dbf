"""How likely each place for a boundary is, given trials of a bug that may not show every time.

Builds are numbered from the good end. Every build from the boundary on has the bug, and shows it at one
unknown rate. A build before the boundary never shows it, because a symptom matches only its own bug.
"""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from math import exp, log

# A third of the prior says "every time". The rest is spread evenly over the logarithm of the rate.
_FLAKY_RATES = tuple(0.88 * 0.75**step for step in range(12))
_PRIOR = ((1.0, 1 / 3), *((rate, 2 / 3 / len(_FLAKY_RATES)) for rate in _FLAKY_RATES))
# A posterior is right on average over the prior's rates, and too bold at some of them, most of all near 0.5.
# With the odds of error multiplied by this, a stated confidence holds at each rate in the benchmark.
_CAUTION = 4


@dataclass(frozen=True)
class Tally:
    """The fair trials of one build."""

    hits: int = 0
    misses: int = 0

    def after(self, hit: bool) -> "Tally":
        return Tally(self.hits + hit, self.misses + (not hit))


@dataclass(frozen=True)
class _Stretch:
    """Neighbouring places that the trials cannot tell apart, and the totals of all places before them."""

    first: int
    last: int
    weight: float  # of each place
    rate: float
    weight_before: float
    rate_weight_before: float

    def weight_to(self, position: int) -> float:
        return self.weight_before + self.weight * (position - self.first + 1)


class Belief:
    """The posterior over the first bad build. Place 0 stands for "the good end has the bug too"."""

    def __init__(self, tallies: Mapping[int, Tally]) -> None:
        self.first_hit = min(position for position, tally in tallies.items() if tally.hits)
        hits = sum(tally.hits for tally in tallies.values())
        misses = sum(tally.misses for tally in tallies.values())
        known_misses = sum(tally.misses for position, tally in tallies.items() if position >= self.first_hit)
        self.looks_steady = known_misses == 0
        priors = _rate_posterior(hits, known_misses)
        self._stretches: list[_Stretch] = []
        first, total, rate_total = 0, 0.0, 0.0
        for last in sorted(position for position in tallies if position <= self.first_hit):
            weights = [(rate, prior * (1 - rate) ** (misses - known_misses)) for rate, prior in priors]
            weight = sum(share for _, share in weights)
            rate_weight = sum(rate * share for rate, share in weights)
            rate = rate_weight / weight if weight else 1.0
            self._stretches.append(_Stretch(first, last, weight, rate, total, rate_total))
            total += weight * (last - first + 1)
            rate_total += rate_weight * (last - first + 1)
            misses -= tallies[last].misses
            first = last + 1
        self._total = total
        self._lasts = [stretch.last for stretch in self._stretches]

    def chance_bad(self, position: int) -> float:
        """Return the probability that this build has the bug."""
        if position >= self.first_hit:
            return 1.0
        return self._stretch(position).weight_to(position) / self._total

    def confidence_good(self, position: int) -> float:
        """Return how sure we claim to be that this build is free of the bug."""
        bad = self.chance_bad(position)
        return (1 - bad) / (1 - bad + _CAUTION * bad)

    def rate_if_bad(self, position: int) -> float:
        """Return the hit rate to expect on this build, if it has the bug."""
        position = min(position, self.first_hit)
        stretch = self._stretch(position)
        weight = stretch.weight_to(position)
        rate_weight = stretch.rate_weight_before + (weight - stretch.weight_before) * stretch.rate
        return min(1.0, rate_weight / weight) if weight else 1.0

    def quantile(self, share: float) -> int:
        """Return the first build that has the bug with at least this probability."""
        wanted = share * self._total
        for stretch in self._stretches:
            if stretch.weight and stretch.weight_to(stretch.last) >= wanted:
                places = int((wanted - stretch.weight_before) / stretch.weight)
                return min(stretch.last, stretch.first + places)
        return self.first_hit

    def _stretch(self, position: int) -> _Stretch:
        return self._stretches[bisect_left(self._lasts, position)]


def _rate_posterior(hits: int, misses: int) -> list[tuple[float, float]]:
    """Return each hit rate with its weight, given the trials of bad builds. Weights are scaled."""
    logs = [
        (rate, log(prior) + hits * log(rate) + (misses * log(1 - rate) if misses else 0))
        for rate, prior in _PRIOR
        if rate < 1 or not misses
    ]
    top = max(value for _, value in logs)
    return [(rate, exp(value - top)) for rate, value in logs]
