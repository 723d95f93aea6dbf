"""Runs one deployment on both builds, on one kind of device, and finds what differs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import httpx

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.checks.load import Load
from pytest_vllm_repro.checks.replies import Difference, reply_differences
from pytest_vllm_repro.checks.speed import SpeedComparison, compare_speed
from pytest_vllm_repro.guest.probe import entry_modules
from pytest_vllm_repro.qualify.defaults import CONTEXT, changed_defaults, unread_defaults
from pytest_vllm_repro.qualify.deployment.deployment import Deployment, option_name
from pytest_vllm_repro.qualify.probes import COMPLETIONS, EMBEDDINGS, Probe, own_probes, users_probes
from pytest_vllm_repro.qualify.side import Side
from pytest_vllm_repro.qualify.start import Start, start
from pytest_vllm_repro.simulator.accuracy import MeasuredError, measured_error
from pytest_vllm_repro.simulator.covers import Covers
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.trial.comparison import short_load
from pytest_vllm_repro.verdict.faults import EngineFault, FaultKind
from pytest_vllm_repro.verdict.judge import Judgement, Verdict

START, SPEED = "starts", "speed"
# A CPU takes seconds for a few hundred tokens. These still fill two blocks of its cache.
_LONGEST_PROMPT = {"cpu": 300}
_LONGEST_ON_CARDS = 16_000


@dataclass
class UpgradeOutcome:
    """What the two builds did on one kind of device."""

    hardware: str = ""
    card: str | None = None
    """The simulated card, as --vllm-simulate names it."""
    old: Start = field(default_factory=Start)
    new: Start = field(default_factory=Start)
    covers: Covers = field(default_factory=Covers)
    error: MeasuredError | None = None
    """The simulation's measured error."""
    differences: list[tuple[str, Difference]] = field(default_factory=list)
    """Each difference, after the name of the check that found it."""
    obstacles: list[str] = field(default_factory=list)
    """What kept a check from a fair trial."""
    notes: list[str] = field(default_factory=list)
    """The checks that fail on the old build already."""
    not_compared: list[str] = field(default_factory=list)
    replies: list[tuple[Probe, httpx.Response]] = field(default_factory=list)
    """The old build's replies."""
    compared: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    """Options that the new build does not know."""
    load: Load | None = None
    speed: SpeedComparison | None = None


class Upgrade:
    def __init__(self, deployment: Deployment, old: Side, new: Side, card: str | None) -> None:
        self._deployment, self._old, self._new = deployment, old, new
        self.outcome = UpgradeOutcome(card=card, error=measured_error() if card else None)
        self._probes: list[Probe] = []

    def run(self, requests: list[Probe], limit: float, seconds: float) -> UpgradeOutcome:
        """Run the old build's checks and then the new one's, since a GPU holds one engine at a time."""
        outcome, old = self.outcome, self._old
        outcome.old, outcome.hardware = self._start(old, START), old.hardware
        outcome.covers = old.covers
        if outcome.old.serves:
            self._draw_up_probes(requests)
        else:
            how = "does not serve" if outcome.old.serves is False else "could not be tried"
            outcome.obstacles.append(f"{old.build.spec}, which is the reference, {how}: {outcome.old.error}")
        module = self._deployment.module
        if module and _lacks(self._new.build, module) and not _lacks(old.build, module):
            gone = Difference("command", f"it has no module {module}", "Start it with `vllm serve`.")
            outcome.differences.append((START, gone))
        before = {probe.name: self._ask_old(probe) for probe in self._probes}
        if self._start_new() and outcome.old.serves:
            for probe in self._probes:
                self._ask_new(probe, *before[probe.name])
            self._require_an_answer()
            if seconds and outcome.covers.timing:
                self._compare_speed(limit, seconds)
        return outcome

    def _start(self, side: Side, check: str) -> Start:
        return start(side, check, self.outcome.error.kv_worst_gib if self.outcome.error else None)

    def _draw_up_probes(self, requests: list[Probe]) -> None:
        flags, covers = self._deployment.flags, self.outcome.covers
        longest = _LONGEST_PROMPT.get(self._old.build.platform if covers.timing else "cpu", _LONGEST_ON_CARDS)

        def ask_what_it_serves() -> None:
            engine = self._old.contender.engine()
            own = own_probes(engine, flags, longest, has_values=covers.values)
            self._probes = [*own, *users_probes(requests, engine, flags)]

        judged = self._old.check("first_requests", ask_what_it_serves)
        if judged.verdict is not Verdict.CLEAN:
            self.outcome.obstacles.append(f"{self._old.build.spec} fails its first requests: {judged.reason}")

    def _start_new(self) -> bool:
        """Go on without the options that it does not know, so that one run finds the other changes too."""
        outcome, contender = self.outcome, self._new.contender
        outcome.new = started = self._start(self._new, START)
        if outcome.old.serves and (unknown := _unknown_options(started, self._deployment)):
            outcome.removed = [*map(option_name, unknown)]
            gone = Difference("flag", f"it does not start: it has no option {', '.join(unknown)}")
            outcome.differences.append((START, replace(gone, detail="The other checks ran without it.")))
            contender.launch = replace(
                contender.launch, args=tuple(self._deployment.without(outcome.removed).args)
            )
            started = self._start(self._new, "starts_without_them")
            outcome.new = replace(started, serves=False, error=outcome.new.error)
        if started.serves is None:
            outcome.obstacles.append(f"{self._new.build.spec} could not be tried: {started.error}")
        elif started.is_marginal:
            outcome.obstacles.append(f"whether {self._new.build.spec} fits in memory is marginal")
        elif not started.serves and outcome.old.serves:
            outcome.differences.append((START, Difference("start", "it does not start", started.error or "")))
        if started.serves and outcome.old.serves:
            self._compare_defaults(outcome.old.defaults, started.defaults)
        return bool(started.serves)

    def _compare_defaults(self, old: dict[str, str], new: dict[str, str]) -> None:
        outcome = self.outcome
        outcome.differences += [(default_check(name), change) for name, change in changed_defaults(old, new)]
        outcome.not_compared += [f"{name}, which a build did not state" for name in unread_defaults(old, new)]
        if not outcome.covers.values:
            outcome.not_compared.append("what the replies say, since the weights have no values")
        if (CONTEXT in old) != (CONTEXT in new):
            outcome.obstacles.append("only one build states its context, so a shorter one would go unseen")

    def _ask_old(self, probe: Probe) -> tuple[Judgement, httpx.Response | None]:
        replies = []
        judged = self._old.check(probe.name, lambda: replies.append(probe.send(self._old.contender.engine())))
        if judged.verdict is not Verdict.CLEAN:
            return judged, None
        self.outcome.replies.append((probe, replies[-1]))
        return judged, replies[-1]

    def _ask_new(self, probe: Probe, before: Judgement, reference: httpx.Response | None) -> None:
        found: list[Difference] = []

        def compare() -> None:
            reply = probe.send(self._new.contender.engine())
            if reference is not None:
                found[:] = reply_differences(reply, reference, values=self.outcome.covers.values)
                _raise_first(found, reply.status_code)

        judged = self._new.check(probe.name, compare)
        if reference is None:
            # What the new build does by itself counts, even where there is nothing to compare it with.
            self._count(probe.name, judged, [])
        if not before.is_fair:
            self.outcome.obstacles.append(f"{probe.name} on {self._old.build.spec}: {before.reason}")
        elif reference is None:
            how = "on both builds" if judged.fault else "only on the old build"
            self.outcome.notes.append(f"{probe.name} fails {how}: {one_line(before.reason or '', 300)}")
        elif self._count(probe.name, judged, found):
            if reference.is_error and not (found or judged.fault) and probe.name != "refusal":
                said = one_line(reference.text, 200)
                self.outcome.notes.append(
                    f"both builds answer {probe.name} with {reference.status_code}: {said}"
                )
            else:
                self.outcome.compared.append(probe.name)
                if self.outcome.covers.values and not probe.has_comparable_answer:
                    self.outcome.not_compared.append(
                        f"the answer to {probe.name}, beyond its status and fields"
                    )

    def _count(self, check: str, judged: Judgement, found: list[Difference]) -> bool:
        """Return whether the check was a fair trial."""
        is_our_error = judged.fault and judged.fault.kind is FaultKind.BODY and judged.fault.log is None
        if not judged.is_fair or is_our_error:
            self.outcome.obstacles.append(f"{check} on {self._new.build.spec}: {judged.reason}")
            return False
        if judged.fault and judged.fault.kind not in (FaultKind.CHANGED, FaultKind.SLOW):
            found = [Difference(judged.fault.kind.value, one_line(judged.fault.summary, 300))]
        self.outcome.differences += [(check, difference) for difference in found]
        self.outcome.obstacles += [
            f"{check}: {difference.summary}" for difference in found if difference.kind == "undecided"
        ]
        return True

    def _require_an_answer(self) -> None:
        if not any(reply.is_success for probe, reply in self.outcome.replies if probe.body):
            self.outcome.obstacles.append(
                "the model answered none of the requests. Give your own with --requests."
            )

    def _compare_speed(self, limit: float, seconds: float) -> None:
        outcome, found = self.outcome, list[Difference]()
        answered = {probe.path for probe, reply in outcome.replies if reply.is_success}
        if answered.isdisjoint((COMPLETIONS, EMBEDDINGS)):
            return
        context = outcome.old.defaults.get(CONTEXT, "")
        outcome.load = load = short_load(
            self._old.build.platform, int(context) if context.isdigit() else None
        )
        self._old.contender.replace_if_faulty()

        def compare() -> None:
            sides = self._old.contender.engine, self._new.contender.engine
            embeds = COMPLETIONS not in answered
            outcome.speed = speed = compare_speed(*sides, load, limit=limit, seconds=seconds, embeds=embeds)
            found[:] = [
                change.as_difference(speed.rounds) for change in speed.changes if change.exceeds(limit)
            ][:1]
            _raise_first(found, None)

        say(f"Comparing their speed, with {seconds:g} s of load, or more if it looks slower.")
        if self._count(SPEED, self._new.check(SPEED, compare), found):
            outcome.compared.append(SPEED)
        if outcome.speed and not found and (throughput := outcome.speed.changes[0]).may_exceed(limit):
            outcome.obstacles.append(
                f"it loses {throughput.least_loss:.0%} to {throughput.most_loss:.0%} of the throughput, "
                "which may be within --max-slowdown. Allow more time with --speed-seconds."
            )


def default_check(name: str) -> str:
    return "default_" + name.lower().replace(" ", "_")


def _lacks(build: Build, module: str) -> bool:
    """Return whether the build's files lack the module. The checks cannot tell, as they run `vllm serve`."""
    modules = build.image.entry_modules if build.image else entry_modules(build.vllm_site / "vllm")
    return bool(modules) and module not in modules


def _raise_first(differences: Sequence[Difference], status: int | None) -> None:
    for difference in differences:
        if difference.breaks:
            raise EngineFault(difference.as_fault(status))


def _unknown_options(started: Start, deployment: Deployment) -> list[str]:
    is_rejected = started.fault and started.fault.kind is FaultKind.REJECTED
    named = re.findall(r"--[\w-]+", (started.error or "").partition("unrecognized arguments:")[2])
    own = {option_name(option[0]) for option in deployment.options}
    return [flag for flag in dict.fromkeys(named) if is_rejected and option_name(flag) in own]
