"""Runs a bisect: installs and tries the builds that the search asks for, releases and then commits."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, log, log2

from pytest_vllm_repro.bisection.belief import Tally
from pytest_vllm_repro.bisection.build_range import BuildRange, Candidate
from pytest_vllm_repro.bisection.clone import Clone
from pytest_vllm_repro.bisection.ends import check_ends, explain_ends
from pytest_vllm_repro.bisection.installs import Installs
from pytest_vllm_repro.bisection.resume import ResumeFile
from pytest_vllm_repro.bisection.search import FLAKY_PATIENCE, Bisection, Boundary
from pytest_vllm_repro.bisection.trial_history import TrialHistory
from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.builds.upstream.nightly import has_wheel
from pytest_vllm_repro.builds.upstream.web import Unreachable
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.text import count
from pytest_vllm_repro.trial.warm import starts_warm

RunTrial = Callable[[Spec, bool], Record]
"""Runs the test once on a build, warm or cold."""

# So many unusable builds in a row point at this host, or at a stretch that is not worth walking through.
_GIVE_UP_AFTER = 20


@dataclass(frozen=True)
class SearchLimits:
    confidence: float = 0.95
    max_trials: int = 1000
    flaky: bool = False
    warm: bool | None = None  # None: on CPU builds and simulated cards
    prefetch: bool = True
    clone: Clone | None = None  # for the commits that have no wheel


class BisectRun:
    def __init__(
        self,
        build_range: BuildRange,
        limits: SearchLimits,
        *,
        resume: ResumeFile,
        installs: Installs,
        run_trial: RunTrial,
        say: Callable[[str], None],
    ) -> None:
        self.build_range, self.limits = build_range, limits
        self._builds = build_range.candidates  # It grows in place.
        self._resume, self._installs, self._run_trial, self._say = resume, installs, run_trial, say
        self.history = TrialHistory((self._builds[0].label, self._builds[-1].label), self._still_valid())
        self.missing: dict[str, str] = {}
        """Why a build could not be had, by label."""
        self.notes: list[str] = []
        self.stopped: str | None = None
        """Why the search ended before its answer was complete."""
        self._trials = self._unusable_in_a_row = 0
        self._has_wheel: set[str] = set()
        self._status = ""

    def run(self) -> Boundary:
        """Raise BadInput when the ends hold no boundary."""
        if earlier := sum(map(len, self.history.by_label.values())):
            self._say(f"Resuming with {count(earlier, 'earlier trial')}; --fresh starts over.")
        try:
            while self._step():
                pass
        except Blocked as error:
            if self._search().boundary() is None:
                raise
            self.stopped = str(error)
        finally:
            self._installs.stop()
        boundary = self._search().boundary()
        if boundary is None:
            raise BadInput(
                explain_ends(self.build_range, self.history, out_of_budget=self.stopped is not None)
            )
        self._trim(self._search(), boundary.before, boundary.after)
        bad, good = (self._builds[position].label for position in (boundary.bad, boundary.good))
        if incomparable := self.history.incomparable(bad, good):
            raise BadInput(incomparable)
        return boundary

    def _step(self) -> bool:
        check_ends(self.build_range, self.history)
        search = self._search()
        position, cold = search.next(), False
        if position is None:
            boundary = search.boundary()
            if boundary is None:
                return False
            if boundary.confidence < self.limits.confidence:
                self.stopped = f"{self._builds[boundary.good].name} can no longer be tried."
                return False
            if self.build_range.can_deepen(boundary.before, boundary.after):
                self._deepen(boundary)
                return True
            if self.limits.clone and self.build_range.can_use_clone(boundary.before, boundary.after):
                self.missing |= self.build_range.use_clone(self.limits.clone, boundary.before, boundary.after)
                return True
            if self._cold_contradicts(boundary):
                self._go_cold()
                return True
            position, cold = self._unconfirmed(boundary), True
            if position is None:
                return False
        if self._trials >= self.limits.max_trials:
            self.stopped = f"The budget of {count(self.limits.max_trials, 'trial')} (--max-trials) is spent."
        elif self._unusable_in_a_row >= _GIVE_UP_AFTER:
            self.stopped = f"{_GIVE_UP_AFTER} trials in a row were blocked or failed in another way."
        elif self._exists(self._builds[position]):
            self._try(search, position, cold)
        return self.stopped is None

    def _search(self) -> Bisection:
        labels = {build.label: position for position, build in enumerate(self._builds)}
        tried = [label for label in self.history.by_label if label in labels]
        tallies = {labels[label]: self.history.tally(label) for label in tried}
        return Bisection(
            size=len(labels),
            tallies={position: tally for position, tally in tallies.items() if tally != Tally()},
            broken={labels[label] for label in tried if self.history.obstacle(label)},
            missing={labels[label] for label in self.missing if label in labels},
            installed={at for at, build in enumerate(self._builds) if self._installs.is_ready(build.spec)},
            confidence=self.limits.confidence,
            patience=FLAKY_PATIENCE if self.limits.flaky or self.history.flaky else 1,
        )

    def _try(self, search: Bisection, position: int, cold: bool) -> None:
        build = self._builds[position]
        self._show_status(search, cold)
        try:
            self._installs.install(build.spec)
        except BadInput as error:
            if position in (0, search.size - 1):
                raise
            self.missing[build.label] = str(error)
            return
        self._trim(search, position)
        self._prefetch_likely(position)
        record = self._run_trial(build.spec, not cold and self._starts_warm(build))
        self._trials += 1
        self.history.add(build.label, record)
        self._unusable_in_a_row = 0 if self.history.is_fair(record) else self._unusable_in_a_row + 1
        self._say(self.history.progress(self._trials, build.name, record))
        if cold and self.history.is_hit(record) and not search.tallies[position].hits:
            self._go_cold()

    def _exists(self, build: Candidate) -> bool:
        is_unknown = not build.spec.is_edit and build.label not in self._has_wheel
        if build.commit and is_unknown and not self._installs.is_ready(build.spec):
            if has_wheel(build.commit.hash, build.spec.variant):
                self._has_wheel.add(build.label)
            else:
                self.missing[build.label] = "no wheel for this host"
        return build.label not in self.missing

    def _prefetch_likely(self, running: int) -> None:
        while self.limits.prefetch and self._installs.can_prefetch:
            position = self._search().likely_install(running)
            if position is None:
                return
            if self._exists(build := self._builds[position]):
                self._installs.prefetch(build.spec)
                return

    def _trim(self, search: Bisection, *needed: int) -> None:
        low, high = search.likely_range()
        self._installs.trim(
            needed={self._builds[position].label for position in needed},
            useful={build.label for build in self._builds[low : high + 1]},
        )

    def _deepen(self, boundary: Boundary) -> None:
        before, after = (self._builds[boundary.before], self._builds[boundary.after])
        self._say(f"The {boundary.direction} lies between {before.name} and {after.name}. Listing commits.")
        try:
            self.build_range.deepen(boundary.before, boundary.after)
        except Unreachable as error:
            if not self.limits.clone:
                raise
            self.notes.append(f"Only the clone's commits were searched. {error}")
        except BadInput as error:
            raise Blocked(f"The commits between them cannot be listed. {error}") from error

    def _starts_warm(self, build: Candidate) -> bool:
        if self._resume.notes.cold_only:
            return False
        # The platform of an interpreter or an image is known only from a record.
        seen = {
            record["build"].get("platform") for tried in self.history.by_label.values() for record in tried
        }
        platform = build.spec.platform or ("cpu" if seen - {None} == {"cpu"} else None)
        return starts_warm(self.limits.warm, platform, simulated=build.spec.simulated)

    def _unconfirmed(self, boundary: Boundary) -> int | None:
        """Return the side of the boundary that has not yet shown its verdict from a cold start."""
        if not self._cold_tally(boundary.bad).hits:
            return boundary.bad
        unconfirmed = not self._cold_tally(boundary.good).misses
        return boundary.good if unconfirmed and boundary.good not in self._search().broken else None

    def _cold_tally(self, position: int) -> Tally:
        return self.history.tally(self._builds[position].label, cold_only=True)

    def _cold_contradicts(self, boundary: Boundary) -> bool:
        cold = self._cold_tally(boundary.bad)
        if cold.hits:
            return False
        # Enough misses that a bug which showed cold at the warm rate would have shown 99 times in 100.
        rate = boundary.hits / (boundary.trials - cold.misses + 1)
        return cold.misses >= log(0.01) / log(1 - rate) or boundary.bad in self._search().broken

    def _go_cold(self) -> None:
        self.notes.append("Cold starts did not confirm the warm ones, so only cold trials count.")
        self._say(self.notes[-1])
        self._resume.notes.cold_only = True
        self._resume.save()
        self.history.drop_warm()

    def _show_status(self, search: Bisection, cold: bool) -> None:
        builds, boundary = self._builds, search.boundary()
        low, high = search.likely_range()
        if boundary is None:
            status = f"Trying both ends: {builds[0].name} and {builds[-1].name}"
        elif cold:
            status = "Confirming the answer with cold starts"
        elif boundary.narrowest:
            pair = f"{builds[boundary.before].name} and {builds[boundary.after].name}"
            status = (
                f"Confirming a {boundary.direction} between {pair}: {int(boundary.confidence * 100)}% so far"
            )
        else:
            left = sum(at not in search.missing and at not in search.broken for at in range(low + 1, high))
            status = (
                f"Looking for a {boundary.direction}: {count(left, 'build')} left between "
                f"{builds[low].name} and {builds[high].name}, "
                f"about {count(max(1, ceil(log2(left + 1))), 'step')} to go"
                + (", then commits" if self.build_range.can_deepen(low, high) else "")
            )
        if status != self._status:
            self._say(status)
        self._status = status

    def _still_valid(self) -> list[Record]:
        """Earlier records, but for those of a path, tag or branch that has since become another build."""
        specs = {build.label: build.spec for build in self._builds}
        labels = {record["build"]["spec"] for record in self._resume.earlier}
        current = {
            label: self._current_id(specs[label]) for label in labels & specs.keys() if specs[label].moves
        }
        return [
            record
            for record in self._resume.earlier
            if current.get(record["build"]["spec"], record["build"]["id"]) == record["build"]["id"]
        ]

    def _current_id(self, spec: Spec) -> str | None:
        try:
            return ensure_build(spec, self._say).id
        except Blocked:
            return None
