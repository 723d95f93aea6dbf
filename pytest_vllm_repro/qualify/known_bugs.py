"""The shipped cases that can hit a deployment, run on both builds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.host import Platform
from pytest_vllm_repro.catalogue.features import features, needs_of
from pytest_vllm_repro.catalogue.pytest_runs import CaseTest, Catalogue, run_tests
from pytest_vllm_repro.hardware.device import Inventory
from pytest_vllm_repro.records.record import Record, explanation
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.support.text import count, one_line
from pytest_vllm_repro.verdict.bug import in_releases


@dataclass(frozen=True)
class BugOnBothBuilds:
    id: str
    title: str
    url: str
    workarounds: list[str]
    hardware: str
    old: str
    new: str
    """The verdicts of its case."""
    reason: str
    """Why the new build has no verdict on the bug, if it has none."""
    flaky: bool
    is_expected: bool
    """Whether its `affects` leaves it possible on the new build."""

    @property
    def is_new(self) -> bool:
        return (self.old, self.new) == ("clean", "reproduced")

    @property
    def is_open(self) -> bool:
        """It may come in with the new build, and its case did not settle that."""
        if self.new == "reproduced":
            return self.old not in ("clean", "reproduced")
        return self.is_expected and self.old != "reproduced" and (self.flaky or self.new != "clean")


def triggers_for(
    cases: Catalogue, flags: Mapping[str, object], platform: Platform, devices: Inventory
) -> list[CaseTest]:
    """Return one trigger for each bug that some release is known to have. A fixed bug can come back."""
    chosen: dict[str | None, CaseTest] = {}
    for test in cases.tests:
        can_run = test.role == "trigger" and not test.needs.unmet(devices, platform)
        if can_run and test.affects and needs_of(test).features <= features(flags):
            chosen.setdefault(test.case, test)
    return list(chosen.values())


def run_known_bugs(
    cases: Catalogue,
    triggers: list[CaseTest],
    builds: Sequence[Build],
    results: Path,
    options: Sequence[str],
    *,
    warm: bool,
) -> list[BugOnBothBuilds]:
    """Run each trigger on both builds. A bug that comes in with warm starts is run again cold."""
    say(f"Running the cases of {count(len(triggers), 'known bug')} on both builds.")
    specs = list(dict.fromkeys(build.spec.text for build in builds))
    records = run_tests(
        [test.target for test in triggers], specs, results=results, warm=warm, options=options
    )
    if len(records) < len(triggers) * len(specs):
        raise Blocked("pytest ended before it had run them all")
    bugs = {bug.id: bug for bug in _compared(cases, triggers, builds, records)}
    if warm and (new := [test for test in triggers if bugs[test.case or ""].is_new]):
        bugs |= {bug.id: bug for bug in run_known_bugs(cases, new, builds, results, options, warm=False)}
    return list(bugs.values())


def _compared(
    cases: Catalogue, triggers: list[CaseTest], builds: Sequence[Build], records: list[Record]
) -> Iterator[BugOnBothBuilds]:
    by_case = {(record["case"], record["build"]["spec"]): record for record in records}
    for test in triggers:
        bug = cases.bugs[test.case or ""]
        old, new = (by_case[bug.id, build.spec.label] for build in builds)
        reason = "" if new["verdict"] in ("clean", "reproduced") else one_line(explanation(new), 200)
        yield BugOnBothBuilds(
            bug.id,
            bug.title,
            bug.url,
            workarounds=cases.workarounds(bug.id),
            hardware=new["hardware"]["label"],
            old=old["verdict"],
            new=new["verdict"],
            reason=reason,
            flaky=bug.flaky,
            is_expected=builds[1].release is None or in_releases(builds[1].release, test.affects),
        )
