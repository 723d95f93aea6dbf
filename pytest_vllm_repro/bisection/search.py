"""Chooses the next build to try. It knows builds only by position, oldest first, and runs nothing."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from math import ceil, log2
from typing import Literal

from pytest_vllm_repro.bisection.belief import Belief, Tally

Direction = Literal["break", "fix"]

# Trials of each end before "both are clean" is believed. 50 miss a one-in-ten bug once in 200 times.
FLAKY_PATIENCE = 50
_INSTALL_COST = 2.0  # in trials
_QUANTILES = (0.3, 0.4, 0.5)
# The chance that an untried build works, by how many of its two nearest tried neighbours did not.
_CHANCE_USABLE = (1.0, 0.7, 0.1)


@dataclass(frozen=True)
class Boundary:
    direction: Direction
    before: int
    after: int
    confidence: float
    """The probability that the change lies after `before`, and no later than `after`."""
    narrowest: bool
    """No build between the two is left to try."""
    hits: int
    trials: int
    """The number of trials of the builds that are known to have the bug."""

    @property
    def good(self) -> int:
        return self.before if self.direction == "break" else self.after

    @property
    def bad(self) -> int:
        return self.after if self.direction == "break" else self.before


@dataclass(frozen=True)
class Bisection:
    """Everything known about a line of `size` builds. Each answer is a function of these fields alone."""

    size: int
    tallies: Mapping[int, Tally] = field(default_factory=dict)
    broken: Set[int] = frozenset()
    """Tried, with no fair trial. Such builds tend to come in stretches."""
    missing: Set[int] = frozenset()
    installed: Set[int] = frozenset()
    confidence: float = 0.95
    patience: int = 1

    def with_trial(self, position: int, hit: bool) -> "Bisection":
        tally = self.tallies.get(position, Tally()).after(hit)
        return replace(self, tallies={**self.tallies, position: tally}, installed=self.installed | {position})

    def next(self) -> int | None:
        """Return the build to try now; None when the search is over, or the ends agree or cannot run."""
        ends = (0, self.size - 1)
        if self._narrowing:
            position = self._narrowing.next()
            return None if position is None else self._oriented(position)
        if any(end in self.broken or end in self.missing for end in ends):
            return None
        tallies = [self.tallies.get(end, Tally()) for end in ends]
        if all(tally.hits for tally in tallies):
            return None
        misses, end = min(
            (tally.misses, end) for tally, end in zip(tallies, ends, strict=True) if not tally.hits
        )
        return end if misses < self.patience else None

    def likely_install(self, running: int) -> int | None:
        """Return the build most worth installing while `running` has its trial."""
        likely_hit = self._narrowing is not None and self._narrowing.chance_hit(self._oriented(running)) > 0.5
        for hit in (likely_hit, not likely_hit):
            position = self.with_trial(running, hit).next()
            if position is not None and position != running and position not in self.installed:
                return position
        return None

    def boundary(self) -> Boundary | None:
        """Return the best answer so far, or None until one end has shown the bug and the other not."""
        narrowing = self._narrowing
        if narrowing is None:
            return None
        before, after = sorted(map(self._oriented, (narrowing.last_good, narrowing.first_bad)))
        bad = [
            tally for position, tally in narrowing.known.tallies.items() if position >= narrowing.first_bad
        ]
        return Boundary(
            direction="fix" if self._is_fix else "break",
            before=before,
            after=after,
            confidence=narrowing.confidence,
            narrowest=narrowing.narrowest,
            hits=sum(tally.hits for tally in bad),
            trials=sum(tally.hits + tally.misses for tally in bad),
        )

    def likely_range(self) -> tuple[int, int]:
        """Two builds that probably hold the change between them."""
        if self._narrowing is None:
            return 0, self.size - 1
        before, after = sorted(map(self._oriented, (self._narrowing.likely_good, self._narrowing.first_bad)))
        return before, after

    @cached_property
    def _is_fix(self) -> bool:
        return self.tallies.get(0, Tally()).hits > 0

    def _oriented(self, position: int) -> int:
        """Map a position to its distance from the good end, and back."""
        return self.size - 1 - position if self._is_fix else position

    @cached_property
    def _narrowing(self) -> "_Narrowing | None":
        good, bad = (self.tallies.get(self._oriented(end), Tally()) for end in (0, self.size - 1))
        if good.hits or not good.misses or not bad.hits:
            return None
        if not self._is_fix:
            return _Narrowing(self)
        mirrored = replace(
            self,
            tallies={self._oriented(position): tally for position, tally in self.tallies.items()},
            broken=set(map(self._oriented, self.broken)),
            missing=set(map(self._oriented, self.missing)),
            installed=set(map(self._oriented, self.installed)),
        )
        return _Narrowing(mirrored)


class _Narrowing:
    """The search proper, on a line whose first build was clean and whose last has the bug."""

    def __init__(self, known: Bisection) -> None:
        self.known = known
        self.belief = Belief(known.tallies)
        self.first_bad = self.belief.first_hit
        self._clean = sorted(at for at in known.tallies if at < self.first_bad and at not in known.broken)
        self.last_good = self._clean[-1] if self._clean else 0
        self.confidence = self.belief.confidence_good(self.last_good)
        self.narrowest = not any(map(self._is_untried, range(self.last_good + 1, self.first_bad)))

    @property
    def likely_good(self) -> int:
        if self.belief.looks_steady:
            return self.last_good
        return min(self.last_good, self.belief.quantile(0.1))

    def chance_hit(self, position: int) -> float:
        return self.belief.chance_bad(position) * self.belief.rate_if_bad(position)

    def next(self) -> int | None:
        if not self.narrowest:
            return max(self._options())[1]
        if self.confidence >= self.known.confidence or not self._clean:
            return None
        if not self.belief.looks_steady or self.first_bad in self.known.broken:
            return self.last_good
        # Another hit on the bad side is evidence that a single clean trial can be believed.
        tallies = self.known.tallies
        return min(
            (Belief({**tallies, at: tallies[at].after(hit)}).chance_bad(self.last_good), at)
            for at, hit in ((self.last_good, False), (self.first_bad, True))
        )[1]

    def _options(self) -> Iterator[tuple[float, int]]:
        """Return the builds that are worth a trial, each with what it would teach for its cost."""
        for position in self._clean:
            yield self._worth(position), position
        steady = self.belief.looks_steady
        targets = [self.belief.quantile(share) for share in _QUANTILES]
        floor = self.likely_good
        tried = sorted(at for at in {*self.known.tallies, *self.known.broken} if at <= self.first_bad)
        for low, high in pairwise(tried):
            if high <= floor:
                continue
            broken_sides = (low in self.known.broken) + (high in self.known.broken)
            aims = [(low + high) // 2]
            if not steady and not broken_sides:
                aims += [target for target in targets if low < target < high]
            # While the bug looks steady, no choice may cost more steps than halving would.
            reach = 2 ** (ceil(log2(high - low)) - 1) if steady else high - low
            choices = {self._nearest_untried(aim, low, high) for aim in aims}
            choices |= {at for at in self.known.installed if high - reach <= at <= low + reach}
            for choice in choices:
                if choice is not None and low < choice < high and self._is_untried(choice):
                    yield self._worth(choice) * _CHANCE_USABLE[broken_sides], choice

    def _worth(self, position: int) -> float:
        """Return the bits learned for the time spent, at this build's best number of trials."""
        bad, rate = self.belief.chance_bad(position), self.belief.rate_if_bad(position)
        if position in self.known.installed:
            return _entropy(bad * rate) - bad * _entropy(rate)
        best = 0.0
        for trials in {1, ceil(0.6 / rate), ceil(1.2 / rate)}:
            caught = 1 - (1 - rate) ** trials
            cost = _INSTALL_COST + (1 - bad) * trials + bad * caught / rate
            best = max(best, (_entropy(bad * caught) - bad * _entropy(caught)) / cost)
        return best

    def _is_untried(self, position: int) -> bool:
        known = self.known
        return (
            position not in known.tallies and position not in known.broken and position not in known.missing
        )

    def _nearest_untried(self, aim: int, low: int, high: int) -> int | None:
        for distance in range(high - low):
            for position in (aim + distance, aim - distance):
                if low < position < high and self._is_untried(position):
                    return position
        return None


def _entropy(chance: float) -> float:
    return -chance * log2(chance) - (1 - chance) * log2(1 - chance) if 0 < chance < 1 else 0.0
