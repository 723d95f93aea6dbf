"""From a log to a confirmed bug: draft a case, run it, reduce it, and try the newest release."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_vllm_repro.builds.cache.installed import is_installed
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.catalogue.chosen import ChosenTest, choose_test
from pytest_vllm_repro.records.record import Record, explanation
from pytest_vllm_repro.reduce.session import Reduction, ReductionSession
from pytest_vllm_repro.scenario.sizes import device_count
from pytest_vllm_repro.simulator.cards import MOST_CARDS, SimulatedHost
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.triage.attempts import attempts, for_simulation, text_only
from pytest_vllm_repro.triage.draft import Draft
from pytest_vllm_repro.triage.setting import Setting
from pytest_vllm_repro.verdict.describing import gpu_fault_in
from pytest_vllm_repro.verdict.judge import precedence

PytestOptions = Callable[[SimulatedHost | None], Sequence[str]]


@dataclass
class Reproduction:
    case_file: Path
    """The smallest case that was written."""
    record: Record
    """Of the attempt that came nearest."""
    notes: list[str] = field(default_factory=list)
    reduction: Reduction | None = None
    newest: Record | None = None


class Reproducer:
    def __init__(self, setting: Setting, folder: Path, options: PytestOptions) -> None:
        self._setting, self._folder, self._options = setting, folder, options

    def run(self, draft: Draft, case_file: Path, budget: int) -> Reproduction:
        self._announce(draft)
        chosen, found = self._try_attempts(draft, case_file)
        if found.record["verdict"] != "reproduced":
            return found
        if gpu_fault_in(draft.cause):
            found.notes.append(
                "A GPU fault surfaces at whichever call comes next, so it was matched by its kind and by the "
                "step that it happened in, not by the kernel that reported it."
            )
        if budget:
            self._reduce(chosen, draft, found, budget)
        if newest := self._newer_release():
            say(f"Trying the newest release, {newest}.")
            try:
                found.newest = self._choose(found.case_file, newest, chosen.simulated).run(newest)
            except (BadInput, Blocked) as error:
                found.notes.append(f"{newest} could not be tried: {error}")
        elif self._setting.newest:
            found.newest = found.record
        return found

    def _newer_release(self) -> Spec | None:
        newest = self._setting.newest
        return newest if newest and newest.release != self._setting.build.release else None

    def _announce(self, draft: Draft) -> None:
        builds = [self._setting.build, *filter(None, [self._newer_release()])]
        missing = [f"vLLM {spec} (up to 10 GB)" for spec in builds if not is_installed(spec)]
        card = self._setting.card
        say(f"\nReproducing on {builds[0]}" + (f" and a simulated {card.card.name}." if card else "."))
        for note in self._setting.notes:
            say(note)
        ray = " Ray is added to a build that lacks it." if draft.scenario.nodes else ""
        plan = f"It will install {' and '.join(missing)}." if missing else "No build needs installing."
        say(plan + ray)

    def _try_attempts(self, draft: Draft, case_file: Path) -> tuple[ChosenTest, Reproduction]:
        spec, cause = self._setting.build, draft.cause
        frames = " ".join(map(str, cause.frames))
        scenario = text_only(draft.scenario, spec.release, frames)
        notes = list(self._setting.notes)
        if self._setting.card:
            scenario = for_simulation(scenario, spec.release, frames)
        else:
            draft = replace(draft, needs=replace(draft.needs, cpu=True))
        tried: list[tuple[ChosenTest, Record, Draft]] = []
        for label, candidate in attempts(scenario, gpu_fault=bool(gpu_fault_in(cause))).items():
            count = device_count(candidate.launch.options)
            attempt = replace(draft, scenario=candidate, todo=[f"This attempt has {label}.", *draft.todo])
            attempt.write(case_file, overwrite=bool(tried))
            try:
                chosen = self._choose(case_file, spec, self._setting.host_of(min(count, MOST_CARDS)))
            except BadInput as unmet:
                if not tried:
                    raise
                notes.append(f"Not tried with {label}: {one_line(str(unmet))}")
                continue
            record = chosen.run(spec)
            why = f" ({one_line(explanation(record), 200)})" if explanation(record) else ""
            say(f"With {label}: {record['verdict']} after {record['seconds']:.0f} s{why}")
            tried.append((chosen, record, attempt))
            if record["verdict"] == "reproduced":
                break
        chosen, record, attempt = min(tried, key=lambda attempt: precedence(attempt[1]["verdict"]))
        attempt.write(case_file, overwrite=True)
        return chosen, Reproduction(case_file, record, notes)

    def _choose(self, case_file: Path, spec: Spec, host: SimulatedHost | None) -> ChosenTest:
        return choose_test(str(case_file), [spec], self._folder / "results", self._options(host), host)

    def _reduce(self, chosen: ChosenTest, draft: Draft, found: Reproduction, budget: int) -> None:
        say("Reducing it. Each line is one run.")
        session = ReductionSession(chosen, draft.bug, self._setting.build, 1, self._folder / "reduced")
        try:
            found.reduction = session.run(budget, allow_warm=True, first=found.record)
        except Blocked as error:
            found.notes.append(f"It was not reduced: {error}")
            return
        if found.reduction.ending == "interrupted":
            say(f"The smallest case so far is {found.reduction.case_file}")
            raise KeyboardInterrupt
        if found.reduction.confirmed:
            found.case_file = found.reduction.case_file
