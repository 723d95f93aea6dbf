"""Finds which releases have a reproduced bug: the newest, the first without it, and the one before."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from packaging.version import Version

from pytest_vllm_repro.bisection.installs import Installs
from pytest_vllm_repro.bisection.resume import resume_file_for
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.catalogue.chosen import ChosenTest
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.support.output import say

# The builds that a search installs are removed again once they take more than this.
_MOST_BYTES = 20 * 2**30


@dataclass
class ReleaseSearch:
    """`releases` are oldest first. `tried` holds the record of each one that was run, by its place there."""

    releases: Sequence[Spec]
    tried: dict[int, Record] = field(default_factory=dict)
    seen_after: int = -1
    """For a report from a nightly or a fork, the place of the last release before it."""

    def begin(self, reported: Record) -> int:
        """Take in the run of the report's own build, and return its place."""
        version = Version(Version(reported["build"]["version"] or "0").public)
        # A build that is older than every release has lost its tags, and may be of any age.
        earlier = sum(bool(spec.release and spec.release < version) for spec in self.releases)
        is_listed = any(spec.release == version for spec in self.releases)
        if reported["build"].get("release") and is_listed:
            self.tried[earlier] = reported
        else:
            self.seen_after = (earlier or len(self.releases)) - 1
        return earlier

    def next(self, reported: int) -> int | None:
        """Return the place of the release that says most about a bug which was seen at `reported`."""
        newest = len(self.releases) - 1
        if newest not in self.tried:
            return newest
        if open_places := self.undecided():
            return open_places[len(open_places) // 2]
        return reported - 1 if reported and reported - 1 not in self.tried else None

    def places(self, verdict: str) -> list[int]:
        return sorted(place for place, record in self.tried.items() if record["verdict"] == verdict)

    def first_without(self) -> int | None:
        """Return the earliest clean release after the last one with the bug."""
        return next((place for place in self.places("clean") if place > self._last_with()), None)

    def _last_with(self) -> int:
        return max([self.seen_after, *self.places("reproduced")])

    def between(self) -> range:
        """Return the releases that may hold the fix, before the first that is known to."""
        return range(self._last_with() + 1, self.first_without() or 0)

    def undecided(self) -> list[int]:
        return [place for place in self.between() if place not in self.tried]

    def labels(self, places: Sequence[int]) -> list[str]:
        return [self.releases[place].label for place in places]

    def to_json(self) -> dict[str, object]:
        fixed = self.first_without()
        return {
            "verdicts": {
                self.releases[place].label: self.tried[place]["verdict"] for place in sorted(self.tried)
            },
            "first_without": None if fixed is None else self.releases[fixed].label,
            "undecided": self.labels(self.between()),
        }


class ReleaseRunner:
    """Runs a test on one release after another, within a cap on disk."""

    def __init__(self, chosen: ChosenTest) -> None:
        self._chosen = chosen
        self._installs = Installs(resume_file_for(chosen, fresh=True), cap_bytes=_MOST_BYTES, say=say)

    def run(self, spec: Spec) -> Record:
        """Raises BadInput or Blocked if the release cannot be had."""
        self._installs.trim(needed=set(), useful=set())
        self._installs.install(spec)
        return self._chosen.run(spec)
