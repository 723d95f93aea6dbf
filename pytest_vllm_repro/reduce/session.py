"""One reduction from end to end: record, replay, shrink, confirm, and keep the result on disk throughout."""

import os
import re
import shlex
import shutil
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_vllm_repro.builds.spec import Spec, parse_spec
from pytest_vllm_repro.catalogue.chosen import ChosenTest
from pytest_vllm_repro.logs.reader import read_log
from pytest_vllm_repro.records.record import Record, explanation, hardware_label, is_simulated
from pytest_vllm_repro.reduce.parts import reducible
from pytest_vllm_repro.reduce.reducer import Necessity, Reducer, what_was_dropped
from pytest_vllm_repro.scenario.case_file import case_source, relaunched_source
from pytest_vllm_repro.scenario.scenario import Scenario, read_scenario, write_files
from pytest_vllm_repro.support.errors import BadInput, Blocked, ReproError
from pytest_vllm_repro.support.output import say, write_text
from pytest_vllm_repro.support.redact import REDACTED
from pytest_vllm_repro.support.signals import OutOfTime, time_limit, uninterrupted
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.trial.evidence.folder import ENGINE_LOG
from pytest_vllm_repro.trial.plan import Target
from pytest_vllm_repro.trial.resources import SessionResources
from pytest_vllm_repro.trial.scenario_body import run_scenario
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.trial.warm import starts_warm
from pytest_vllm_repro.verdict.bug import Bug

Ending = Literal["minimal", "out of time", "interrupted"]


@dataclass(frozen=True)
class Reduction:
    scenario: Scenario
    findings: list[Necessity]
    dropped: list[str]
    ending: Ending
    doubt: str | None
    """Why the answer is not confirmed."""
    runs: int
    case_file: Path
    simulated_hardware: str | None

    @property
    def confirmed(self) -> bool:
        return self.doubt is None


class ReductionSession:
    """Candidates are replayed in this process, or run by pytest if they need the test's own code."""

    def __init__(
        self, chosen: ChosenTest, bug: Bug, spec: Spec, repeats: int, folder: Path, fixed: Spec | None = None
    ) -> None:
        """A candidate has to be clean on the `fixed` build."""
        if bug.is_in_answers and not fixed:
            raise BadInput(
                f"{bug.id} is a wrong answer, and without one of its flags that answer may be the right one; "
                "name an older or newer build that lacks the bug with --fixed"
            )
        self._chosen, self._bug, self._spec, self._fixed = chosen, bug, spec, fixed
        self._path, _, self._name = chosen.test.target.partition("::")
        self._keeps_code = bug.is_in_answers
        self._case_file = folder / f"test_{re.sub(r'[^a-z0-9]+', '_', bug.id.lower())}_reduced.py"
        patience = float(chosen.option("--vllm-lease-timeout") or Settings.lease_timeout)
        self._settings = Settings(
            chosen.results, trials=repeats, lease_timeout=patience, ray=chosen.option("--vllm-ray")
        )
        self._runs = 0
        self._simulated: str | None = None
        self._saved: Scenario
        self._saved_folders: list[str] = []

    def run(self, budget: float, *, allow_warm: bool, first: Record | None = None) -> Reduction:
        """`first` is the test's own run, if that has been done."""
        first = first or self._chosen.run(self._spec, trials=self._settings.trials)
        self._counted("the test as it is", first)
        if first["verdict"] != "reproduced":
            raise Blocked(
                f"nothing to reduce: {first['test']} is {first['verdict']} on this build"
                f"{_in_brackets(first)}; name a build that has the bug with --vllm, "
                "or raise --trials if it is flaky"
            )
        hardware, build = first["hardware"], first["build"]
        if build["spec"] != self._spec.label:  # An ini file or a pytest option has named it.
            self._spec = parse_spec(build["spec"], simulated=is_simulated(hardware))
        self._simulated = hardware_label(hardware) if is_simulated(hardware) else None
        warm = allow_warm and starts_warm(None, build.get("platform"), simulated=is_simulated(hardware))
        self._settings = replace(self._settings, warm=warm)
        with closing(SessionResources(self._settings, say)) as self._resources:
            # The last run needs its share of the budget.
            return self._reduce(self._evidence(first), time.monotonic() + budget - first["seconds"])

    def _reduce(self, evidence: Path, deadline: float) -> Reduction:
        recorded = read_scenario(evidence)
        original = reducible(recorded)
        self._keeps_code |= bool(recorded.pairs)
        if (
            self._keeps_code
        ):  # That code sends the requests and makes any cluster, so only the launch shrinks.
            original = replace(original, steps=(), ray_nodes={})
        self._saved = original
        self._replay(original)
        log = evidence / next(iter(recorded.engines)) / ENGINE_LOG
        reducer = Reducer(original, self._try, read_log(log).architecture)
        ending: Ending = "minimal"
        doubt: str | None = "interrupted before the last run."
        try:
            try:
                with time_limit(deadline - time.monotonic()):
                    reducer.shrink()
            except OutOfTime:
                ending = "out of time"
            doubt = self._confirm(self._saved)
        except KeyboardInterrupt:
            ending = "interrupted"
        except ReproError as error:
            raise Blocked(f"{error}\nThe smallest case so far is {self._case_file}") from None
        reducer.best = self._saved  # It can be one step behind after an early ending.
        dropped = what_was_dropped(original, reducer.best)
        findings = reducer.findings()
        return Reduction(
            self._saved, findings, dropped, ending, doubt, self._runs, self._case_file, self._simulated
        )

    def _replay(self, original: Scenario) -> None:
        """Require that the recording shows the bug, or later misses would be blamed on the wrong thing."""
        record = self._try(original, "its recording, replayed")
        if self._fixed and record["build"]["spec"] == self._fixed.label:
            raise Blocked(
                f"the test is not clean on {self._fixed}{_in_brackets(record)}; name another --fixed"
            )
        if record["verdict"] != "reproduced" and self._settings.warm:
            self._settings = replace(self._settings, warm=False)
            record = self._try(original, "the same from a cold start")
        if record["verdict"] != "reproduced":
            hidden = [
                name
                for name, value in original.launch.env.items()
                if value == REDACTED and name not in os.environ
            ]
            advice = (
                f"the values of {', '.join(hidden)} are not stored, so export them and run reduce again"
                if hidden
                else "the bug needs something else that the test does, or it is flaky and needs more --trials"
            )
            raise Blocked(
                f"the recorded launch and requests, replayed, are {record['verdict']}"
                f"{_in_brackets(record)}; {advice}"
            )

    def _try(self, scenario: Scenario, label: str) -> Record:
        record = self._counted(label, self._run_on(self._spec, scenario))
        if record["verdict"] == "reproduced" and self._fixed:
            other = self._counted(f"the same on {self._fixed}", self._run_on(self._fixed, scenario))
            if other["verdict"] != "clean":
                reason = f"on {self._fixed} too{_in_brackets(other)}"
                return other | {
                    "verdict": "failed" if other["trials"] else "blocked",
                    "reason": reason,
                    "cause": None,
                }
        if record["verdict"] == "reproduced":
            self._save(scenario, self._evidence(record))
        return record

    def _run_on(self, spec: Spec, scenario: Scenario) -> Record:
        if self._keeps_code:
            return self._written(scenario).run(spec, self._settings.warm, self._settings.trials)
        devices = self._resources.devices(Target(spec, self._chosen.simulated), bool(scenario.nodes))
        settings = replace(self._settings, run_id=f"run-{self._runs}")
        return run_scenario(
            scenario, self._resources.build(spec), devices, settings, self._bug, self._chosen.test.needs
        ).record

    def _written(self, scenario: Scenario) -> ChosenTest:
        """Write the scenario as a case, in a folder that has none of the project's settings."""
        # A folder for each, or Python could take one's compiled code for the next's.
        copy = self._chosen.results / f"case-{self._runs}" / self._case_file.name
        write_files(copy.parent, {**scenario.files, copy.name: self._source(scenario).encode()})
        if not self._keeps_code:
            return replace(self._chosen, test=replace(self._chosen.test, target=str(copy)))
        helpers = f"--override-ini=pythonpath={shlex.quote(os.path.dirname(self._path))}"
        test = replace(self._chosen.test, target=f"{copy}::{self._name}")
        return replace(self._chosen, test=test, options=[*self._chosen.options, helpers])

    def _source(self, scenario: Scenario) -> str:
        if self._keeps_code:
            return relaunched_source(
                Path(self._path).read_bytes(), self._name.partition("[")[0], scenario.launch
            )
        test, where = self._chosen.test, " and ".join(filter(None, (self._spec.label, self._simulated)))
        remark = f"From {test.test}, on {where}."
        return case_source(self._bug, scenario, test.needs, "Shrunk by `vllm-repro reduce`.", [remark])

    def _confirm(self, scenario: Scenario) -> str | None:
        """Run the case as it is written."""
        self._resources.close()
        written = self._written(scenario)
        record = self._counted(
            "the result, from a cold start", written.run(self._spec, trials=self._settings.trials)
        )
        if record["verdict"] == "reproduced":
            self._save(scenario, self._evidence(record))
            return None
        advice = "try --cold, or more --trials" if self._settings.warm else "try more --trials"
        return f"a fresh run was {record['verdict']}; {advice}."

    def _counted(self, label: str, record: Record) -> Record:
        self._runs += 1
        say(one_line(f"{self._runs}. {label}: {record['verdict']} ({record['seconds']:.0f} s)"))
        return record

    def _evidence(self, record: Record) -> Path:
        return self._chosen.results / record["run"] / str(record["evidence"])

    @uninterrupted()
    def _save(self, scenario: Scenario, evidence: Path) -> None:
        """`repro.sh` needs the files beside it, so the whole evidence comes along."""
        source, folder = self._source(scenario), self._case_file.parent
        try:
            for name in self._saved_folders:
                shutil.rmtree(folder / name, ignore_errors=True)
            self._saved_folders = [path.name for path in evidence.iterdir() if path.is_dir()]
            shutil.copytree(evidence, folder, dirs_exist_ok=True)
            write_files(folder, scenario.files)
            write_text(self._case_file, source)
        except OSError as error:
            raise Blocked(
                f"cannot write to {folder}: {error}; free some space or choose another --out"
            ) from None
        self._saved = scenario


def _in_brackets(record: Record) -> str:
    detail = one_line(explanation(record), 200)
    return f" ({detail})" if detail else ""
