"""From a log to a confirmed bug: draft a case, run it, reduce it, and try other releases."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_vllm_repro.builds.cache.installed import is_installed
from pytest_vllm_repro.catalogue.chosen import ChosenTest, choose_test
from pytest_vllm_repro.logs.reader import Reading
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.records.record import Record, explanation
from pytest_vllm_repro.reduce.session import Reduction, ReductionSession
from pytest_vllm_repro.scenario.sizes import device_count
from pytest_vllm_repro.simulator.cards import MOST_CARDS, SimulatedHost
from pytest_vllm_repro.support.command_line import flag_of
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.triage.attempts import as_reported, attempts, text_only
from pytest_vllm_repro.triage.draft import Draft, draft_case
from pytest_vllm_repro.triage.releases import ReleaseRunner, ReleaseSearch
from pytest_vllm_repro.triage.setting import Setting
from pytest_vllm_repro.triage.traffic import with_traffic
from pytest_vllm_repro.verdict.describing import gpu_fault_in
from pytest_vllm_repro.verdict.judge import precedence

PytestOptions = Callable[[SimulatedHost | None], Sequence[str]]


@dataclass
class Reproduction:
    case_file: Path
    """The smallest case that was written."""
    record: Record
    """Of the attempt that came nearest."""
    attempt: str
    """A few words on that attempt."""
    releases: ReleaseSearch
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The report's flags that the attempt did not have."""
    reduction: Reduction | None = None

    @property
    def newest(self) -> Record | None:
        return self.releases.tried.get(len(self.releases.releases) - 1)


class Reproducer:
    def __init__(self, setting: Setting, folder: Path, options: PytestOptions) -> None:
        self._setting, self._folder, self._options = setting, folder, options

    def run(self, reading: Reading, source: str | None, case_file: Path, budget: int) -> Reproduction:
        """`budget` is the seconds for reducing, and again for trying other releases."""
        drafts = self._drafts(reading, source, case_file)
        draft = next(iter(drafts.values()))
        self._announce(draft)
        chosen, found = self._try_attempts(drafts, case_file)
        if found.record["verdict"] != "reproduced":
            return found
        kept = drafts[found.attempt].scenario.launch.flags
        found.left_out = [flag_of(name) for name in reading.options if name not in kept]
        if gpu_fault_in(draft.cause):
            found.notes.append(
                "A GPU fault surfaces at whichever call comes next, so it was matched by its kind and by the "
                "step that it happened in, not by the kernel that reported it."
            )
        if budget:
            self._reduce(chosen, draft, found, budget)
        self._try_releases(self._choose(found.case_file, chosen.simulated), found, budget)
        return found

    def _drafts(self, reading: Reading, source: str | None, case_file: Path) -> dict[str, Draft]:
        """Return the attempts by label. A CPU build would have to hold a full-size model's weights."""
        small = draft_case(reading, case_file, source, must_be_generated=True)
        frames = " ".join(map(str, small.cause.frames))
        without_encoders = text_only(small.scenario, self._setting.build.release, frames)
        scenarios = attempts(without_encoders, gpu_fault=bool(gpu_fault_in(small.cause)))
        drafts = {label: replace(small, scenario=scenario) for label, scenario in scenarios.items()}
        if self._setting.card:
            whole = draft_case(reading, case_file, source, must_be_generated=True, full_size=True)
            model = whole.scenario.launch.model
            size = (
                "at full size" if isinstance(model, GeneratedModel) and model.is_full_size else "in miniature"
            )
            drafts = {
                f"the report's flags and its kind of model {size}": replace(
                    whole, scenario=as_reported(whole.scenario)
                ),
                **drafts,
            }
        return {
            label: replace(
                draft,
                scenario=with_traffic(draft.scenario, reading.batch),
                needs=replace(draft.needs, cpu=draft.needs.cpu or not self._setting.card),
                todo=[f"This attempt has {label}.", *draft.todo],
            )
            for label, draft in drafts.items()
        }

    def _announce(self, draft: Draft) -> None:
        build, card = self._setting.build, self._setting.card
        say(f"\nReproducing on {build}" + (f" and a simulated {card.card.name}." if card else "."))
        for note in self._setting.notes:
            say(note)
        plan = "It is installed." if is_installed(build) else "It will be installed, which takes up to 10 GB."
        ray = " Ray is added to a build that lacks it." if draft.scenario.nodes else ""
        say(f"{plan}{ray} If the crash shows, other releases are installed and tried too.")

    def _try_attempts(self, drafts: dict[str, Draft], case_file: Path) -> tuple[ChosenTest, Reproduction]:
        notes = list(self._setting.notes)
        tried: dict[str, tuple[ChosenTest, Record]] = {}
        for number, (label, draft) in enumerate(drafts.items()):
            count = device_count(draft.scenario.launch.options)
            draft.write(case_file, overwrite=bool(number))
            try:
                chosen = self._choose(case_file, self._setting.host_of(min(count, MOST_CARDS)))
            except BadInput as unmet:
                if not tried and number == len(drafts) - 1:
                    raise
                notes.append(f"Not tried with {label}: {one_line(str(unmet))}")
                continue
            record = chosen.run(self._setting.build)
            why = f" ({one_line(explanation(record), 200)})" if explanation(record) else ""
            say(f"With {label}: {record['verdict']} after {record['seconds']:.0f} s{why}")
            tried[label] = chosen, record
            if record["verdict"] == "reproduced":
                break
        label = min(tried, key=lambda label: precedence(tried[label][1]["verdict"]))
        drafts[label].write(case_file, overwrite=True)
        chosen, record = tried[label]
        return chosen, Reproduction(case_file, record, label, ReleaseSearch(self._setting.releases), notes)

    def _try_releases(self, chosen: ChosenTest, found: Reproduction, budget: int) -> None:
        """The newest is tried whatever the budget."""
        search, deadline, runner = found.releases, time.monotonic() + budget, ReleaseRunner(chosen)
        reported = search.begin(found.record)
        while search.releases and (place := search.next(reported)) is not None:
            if found.newest and time.monotonic() >= deadline:
                return
            say(f"Trying {search.releases[place]}.")
            try:
                search.tried[place] = runner.run(search.releases[place])
            except (BadInput, Blocked) as error:
                found.notes.append(f"{search.releases[place]} could not be tried: {error}")
                return

    def _choose(self, case_file: Path, host: SimulatedHost | None) -> ChosenTest:
        return choose_test(
            str(case_file), [self._setting.build], self._folder / "results", self._options(host), host
        )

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
