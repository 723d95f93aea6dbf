"""The one test that a command's CASE stands for, and running it through pytest on a build."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.catalogue.pytest_runs import CaseTest, find_tests, run_tests
from pytest_vllm_repro.hardware.device import Inventory
from pytest_vllm_repro.hardware.inventory import inventory
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.simulator.cards import SimulatedHost
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.verdict.bug import Bug


@dataclass(frozen=True)
class ChosenTest:
    test: CaseTest
    bug: Bug | None
    results: Path
    options: Sequence[str]
    simulated: SimulatedHost | None = None

    def option(self, name: str) -> str | None:
        """Return the value that pytest is given for it."""
        values = [option.removeprefix(f"{name}=") for option in self.options if option.startswith(f"{name}=")]
        return values[-1] if values else None

    def inventory(self) -> Inventory:
        return self.simulated.inventory() if self.simulated else inventory()

    def run(self, spec: Spec, warm: bool = False, trials: int = 1) -> Record:
        specs = [spec.text] if spec.text else []
        records = run_tests(
            [self.test.target], specs, results=self.results, trials=trials, warm=warm, options=self.options
        )
        if len(records) != 1:
            raise BadInput(
                f"{self.test.target} gave {len(records)} results on {spec}, not one. Name one test that uses "
                "this plugin's fixtures, and pass pytest no option that selects tests or builds."
            )
        return records[0]

    def run_controls(self, spec: Spec) -> list[Record]:
        """Run the controls of its bug that are in its file, even if CASE named only the trigger."""
        tests = find_tests(self.test.target.partition("::")[0]).tests if self.test.case else []
        controls = (test for test in tests if test.role in ("control", "workaround"))
        targets = [test.target for test in controls if test.case == self.test.case]
        return run_tests(targets, [spec.text], results=self.results, options=self.options) if targets else []

    def unmet(self, ends: Sequence[Spec]) -> str | None:
        found = self.inventory()
        for spec in () if self.option("--vllm-ray") else ends:
            if reason := self.test.needs.unmet(found, spec.platform):
                return f"on {spec}: it {reason}"
        return None


def choose_test(
    case: str, ends: Sequence[Spec], results: Path, options: Sequence[str], simulated: SimulatedHost | None
) -> ChosenTest:
    """Raise BadInput when CASE is not one test that this host can run on these builds."""
    found = find_tests(case)
    tests = _candidates(case, found.tests)
    choices = [
        ChosenTest(test, found.bugs.get(test.case or ""), results, options, simulated) for test in tests
    ]
    unmet = [choice.unmet(ends) for choice in choices]
    if all(unmet):
        raise BadInput(f"{tests[0].test} cannot run here {unmet[0]}.\nUse a host and builds that suit it.")
    chosen = choices[unmet.index(None)]
    say(f"Test: {chosen.test.test}" + (f", on a simulated {simulated.label}" if simulated else ""))
    if others := [test.target for test in tests if test is not chosen.test]:
        say(f"Not run, unless you name it as CASE: {', '.join(others)}")
    return chosen


def _candidates(case: str, tests: list[CaseTest]) -> list[CaseTest]:
    """Return one test, or the triggers of one bug."""
    triggers = [test for test in tests if test.role == "trigger"]
    if len({test.case for test in tests}) == 1 and triggers:
        return triggers
    if len(tests) != 1:
        listed = "".join(f"\n  {test.target}" for test in tests[:20])
        raise BadInput(f"{case} holds {len(tests)} tests. Name one of them:{listed}")
    return tests
