"""From a failure to a case: reduce it, compare it with an older build, and run its file from a cold start."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from pytest_vllm_repro.catalogue.pytest_runs import run_tests
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.hunt.findings import QUOTED, Finding, HuntFolder, State
from pytest_vllm_repro.hunt.known import asks_the_same
from pytest_vllm_repro.hunt.prober import Prober
from pytest_vllm_repro.hunt.requests import varied_fields
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.reduce.reducer import Reducer
from pytest_vllm_repro.scenario.case_file import case_source
from pytest_vllm_repro.scenario.scenario import Request, Scenario, read_scenario, scenario_from_json
from pytest_vllm_repro.support.output import say, write_text
from pytest_vllm_repro.support.paths import shipped_cases_dir
from pytest_vllm_repro.support.text import count, one_line
from pytest_vllm_repro.trial.plan import Target
from pytest_vllm_repro.verdict.bug import Bug
from pytest_vllm_repro.verdict.same_failure import failure_signature
from pytest_vllm_repro.verdict.symptoms import symptom_from_json

_MOST_EARLIER_REQUESTS = 6


def suspects(history: list[Request]) -> tuple[Request, ...]:
    """Return the last request, the one before it, and the first few that share a field with the last."""
    shared = varied_fields(history[-1:])
    related = [request for request in history[:-2] if varied_fields([request]) & shared][
        :_MOST_EARLIER_REQUESTS
    ]
    return tuple(replace(request, number=number) for number, request in enumerate(related + history[-2:], 1))


def sent_in(scenario: Scenario) -> list[Request]:
    return [step for step in scenario.steps if isinstance(step, Request)]


class Confirmer:
    def __init__(self, prober: Prober, folder: HuntFolder, since: Target | None, options: list[str]) -> None:
        self._prober, self._folder, self._since, self._options = prober, folder, since, options
        self._triggers: dict[str, list[tuple[Record, Scenario]]] = {}

    def reduce(self, finding: Finding) -> None:
        """Most failures need only the last request, and that can be shrunk with few restarts."""
        bug = Bug(
            id=finding.id, title=one_line(finding.summary, 90), symptom=symptom_from_json(finding.symptom)
        )
        found = scenario_from_json(finding.scenario, {})
        tries = [(replace(found, steps=found.steps[-1:]), False), (found, True)]
        for start, fresh in tries if len(found.steps) > 1 else tries[:1]:

            def attempt(candidate: Scenario, change: str = "", fresh: bool = fresh) -> Record:
                return self._prober.attempt(candidate, bug, fresh=fresh)

            if attempt(start, fresh=True)["verdict"] == "reproduced":
                reducer = Reducer(start, attempt, None)
                reducer.shrink()
                self._write_case(finding, bug, reducer.best)
                finding.scenario, finding.state = reducer.best.to_json(), "reduced"
                break
        else:
            finding.state = "not repeated"
        self._folder.save(finding)

    def confirm(self, findings: list[Finding]) -> None:
        """Run the reduced ones' files from a cold start. Those that their engine survives share one."""
        waiting = [finding for finding in findings if finding.state == "reduced"]
        if waiting and self._since:
            self._run(waiting, self._since, {"reproduced": "in the older build"}, warm=True)
        if waiting := [finding for finding in waiting if finding.state == "reduced"]:
            outcomes: dict[str, State] = {
                "reproduced": "confirmed",
                "clean": "not repeated",
                "failed": "not repeated",
            }
            self._run(waiting, self._prober.plan.target, outcomes, warm=False)

    def _write_case(self, finding: Finding, bug: Bug, scenario: Scenario) -> None:
        steps = [replace(step, checks_promises=bug.is_in_answers) for step in sent_in(scenario)]
        # Whether the error came as a status or inside a stream, the last reply is the one to blame.
        steps[-1:] = [
            replace(step, blamed=True, in_stream="stream" in varied_fields([step])) for step in steps[-1:]
        ]
        source = case_source(
            bug,
            replace(scenario, steps=tuple(steps)),
            Requirement(cpu=True),
            "Found by `vllm-repro hunt`.",
            [f"On {finding.build} and {finding.hardware}, with seed {finding.seed}."],
            shared=not finding.is_fatal and len(steps) == 1,
        )
        write_text(self._folder.case_of(finding), source)

    def _run(self, findings: list[Finding], target: Target, states: dict[str, State], *, warm: bool) -> None:
        """`states` are by verdict. The files run in a folder without the user's pytest settings."""
        self._prober.close()
        say(f"running {count(len(findings), 'case')} on {target.label}")
        with tempfile.TemporaryDirectory(prefix="hunt-") as scratch:
            copies = [str(shutil.copy(self._folder.case_of(finding), scratch)) for finding in findings]
            options = [*target.options(), *self._options]
            for record in run_tests(copies, [], results=Path(scratch), warm=warm, options=options):
                [finding] = (waiting for waiting in findings if waiting.id == record["case"])
                finding.state = states.get(record["verdict"], finding.state)
                if finding.state == "confirmed":
                    evidence = Path(scratch, record["run"], str(record["evidence"]))
                    shutil.copytree(evidence, self._folder.path / finding.id, dirs_exist_ok=True)
                    self._label(finding, record)
                self._folder.save(finding)

    def _label(self, finding: Finding, record: Record) -> None:
        """Name the shipped bug whose trigger asks for the same, and gets the same reply on this build."""
        found = scenario_from_json(finding.scenario, {})
        for name in finding.similar:
            if name not in self._triggers:
                self._triggers[name] = self._reproductions(str(shipped_cases_dir() / name))
            for own, scenario in self._triggers[name]:
                if _reply(own) == _reply(record) and asks_the_same(scenario, found):
                    finding.known = own["case"]

    def _reproductions(self, target: str) -> list[tuple[Record, Scenario]]:
        options = [*self._prober.plan.target.options(), *self._options]
        with tempfile.TemporaryDirectory(prefix="hunt-") as scratch:
            ran = run_tests([target], [], results=Path(scratch), warm=self._prober.is_warm, options=options)
            return [
                (record, read_scenario(Path(scratch, record["run"], str(record["evidence"]))))
                for record in ran
                if record["verdict"] == "reproduced"
            ]


def _reply(record: Record) -> str:
    """Return the error reply without its route, the kind of body that was wrong, or any number."""
    return QUOTED.sub("", failure_signature(record)[1].partition(" answered ")[2].replace('"', ""))
