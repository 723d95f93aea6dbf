"""Runs the recorded trial again, and judges it as the plugin does."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_vllm_repro.engine.watch import Conditions
from pytest_vllm_repro.guest.replay.player import Reply, Step, in_thread, play
from pytest_vllm_repro.simulator.claims import on_simulated_cards
from pytest_vllm_repro.simulator.report import ReportReader
from pytest_vllm_repro.trial.playback import BadReply, play_scenario, start_in_order
from pytest_vllm_repro.trial.replay.engines import Folders, ReplayedEngine
from pytest_vllm_repro.trial.replay.steps import perform
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FirstFault, body_fault, http_fault
from pytest_vllm_repro.verdict.judge import Judgement, Verdict, judge
from pytest_vllm_repro.verdict.same_failure import signature_of
from pytest_vllm_repro.verdict.symptoms import Symptom, symptom_from_json

SHOWN, NOT_SHOWN, CANNOT_TELL = 1, 0, 2

_FRAMES_SHOWN = 6
_DEATH_NOTICED_SECONDS = 0.15


@dataclass(frozen=True)
class _RecordedBug:
    symptoms: tuple[Symptom, ...]


class ReplayedTrial:
    def __init__(
        self,
        plan: Mapping[str, Any],
        scenario: Mapping[str, Any],
        folders: Folders,
        conditions: Conditions,
        python: str,
    ) -> None:
        self._plan, self._folders, self._python = plan, folders, python
        self._first_fault = FirstFault()
        self._scenario, self._conditions = scenario, conditions
        self._paired = {
            side
            for name, start in scenario["starts"].items()
            if start["takes_kv_from"]
            for side in (name, start["takes_kv_from"])
        }
        self._engines: dict[str, ReplayedEngine] = {}
        self._met_server_error = self._has_passed_kv = False
        self.omissions: list[str] = list(plan["omissions"])
        state = os.environ.get("SIMULATED_CARD_STATE")
        self._simulator = ReportReader(Path(state, "report")) if state else None

    def run(self) -> Judgement:
        body = in_thread(self._first_failure)
        while not (wait([body], 0.2).done or self._first_fault.fault or self._has_met_gap()):
            pass
        fault = self._first_fault.fault or (body.result() if body.done() else None)
        started = [*self._engines.values()]
        for engine in started:
            engine.shut_down()
        symptoms = tuple(map(symptom_from_json, self._plan["symptoms"]))
        bug = _RecordedBug(symptoms) if symptoms else None
        judgement = judge(fault, bug, ())
        if self._simulator is None:
            return judgement
        stacks = "".join(engine.watch.stacks for engine in started)
        return on_simulated_cards(
            judgement, self._simulator.read(), needs_values=self._plan["needs_values"], stacks=stacks
        )

    def _has_met_gap(self) -> bool:
        return bool(self._simulator and self._simulator.read().gaps)

    def _first_failure(self) -> Fault | None:
        """Return the first fault. A bad reply may be the first sign of a death, so every engine is probed."""
        own = None
        try:
            if self._plan["is_in_answers"]:
                engines = start_in_order(self._scenario["starts"], [], self._launch, self._perform)
                self._run_own_code(self._scenario["steps"], engines)
            else:
                play_scenario(self._scenario, self._launch, self._perform)
                if self._plan["engine_failed"] and self._met_server_error:
                    self._let_the_test_decide()
        except (EngineFault, BadReply, AssertionError) as raised:
            own = body_fault(raised) if isinstance(raised, AssertionError) else raised.fault
            time.sleep(_DEATH_NOTICED_SECONDS)
        try:
            for engine in self._engines.values():
                engine.prove_alive()
        except EngineFault as raised:
            return raised.fault
        return own

    def _let_the_test_decide(self) -> None:
        """A live engine has answered 500 where the recorded one failed. Some tests accept that."""
        for engine in self._engines.values():
            engine.prove_alive()
        if self._plan["test"] and not any(engine.stopped for engine in self._engines.values()):
            self._run_own_code([], iter(self._engines.values()))
        else:
            self.omissions.append("only the test can tell whether it accepts the server's error")

    def _launch(self, name: str) -> ReplayedEngine:
        described = self._plan["engines"][name]
        engine = self._engines[name] = ReplayedEngine(
            name, described, self._folders, self._first_fault, self._conditions
        )
        if name in self._paired:
            engine.probes = []  # Neither side may be asked directly.
        return engine

    def _perform(self, step: Step) -> Reply | None:
        # A pair that cannot pass on its first KV never served.
        self._set_phase_of_pair()
        reply = perform(self._engines[step["engine"]], step)
        if step.get("number") and reply and (reply.status or 0) >= 500 and not step["is_earlier"]:
            self._met_server_error = True
        self._has_passed_kv |= bool(step.get("follows") and reply and reply.status)
        self._set_phase_of_pair()
        return reply

    def _set_phase_of_pair(self) -> None:
        for name in self._paired & self._engines.keys():
            self._engines[name].watch.phase = "serving" if self._has_passed_kv else "start"

    def _run_own_code(self, steps: list[Step], engines: Iterator[ReplayedEngine]) -> None:
        if self._python != sys.executable:  # The test needs httpx, which comes with vLLM.
            asking = [self._python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
            sys.path.append(subprocess.check_output(asking, text=True).strip())
        from pytest_vllm_repro.guest.replay.body import failed_assertion

        recorded, new_errors = {step.get("status") for step in steps}, []

        def serve() -> ReplayedEngine:
            engine = next(engines)
            engine.wait_until_ready()
            play(
                [step for step in steps if step.get("is_earlier") and step["engine"] == engine.name],
                self._perform,
            )
            return engine

        def on_reply(path: str, reply: Reply) -> None:
            if (reply.status or 0) >= 400 and reply.status not in recorded:
                new_errors.append(http_fault(path, reply.status, reply.text, in_stream=reply.in_stream))

        try:
            message = failed_assertion(self._plan["test"], self._folders.evidence, serve, on_reply)
        except (EngineFault, BadReply, NotImplementedError, ImportError):
            raise
        except Exception as error:
            raise EngineFault(new_errors[-1] if new_errors else body_fault(error)) from None
        if message is not None:
            wrong = replace(body_fault(AssertionError(message)), assertion=message)
            raise EngineFault(new_errors[-1] if new_errors else wrong)


def exit_status(judgement: Judgement, plan: Mapping[str, Any]) -> tuple[int, str]:
    """Return the script's exit status, and a line that says what it means."""
    if judgement.verdict is Verdict.CLEAN:
        if plan["omissions"]:
            why = "; ".join(plan["omissions"])
            return CANNOT_TELL, f"Cannot tell: this script is unable to show the failure, as {why}."
        return NOT_SHOWN, f"No failure: {plan['when_clean']}."
    if not judgement.is_fair:
        return CANNOT_TELL, "Cannot tell: there was no fair trial."
    if judgement.verdict is Verdict.REPRODUCED:
        return SHOWN, "FAILED with the bug's symptom."
    if plan["any_failure_counts"]:
        return SHOWN, "FAILED, which the recorded run did not."
    if plan["failure"] == list(signature_of(judgement)):
        return SHOWN, "FAILED as the recorded run did."
    return CANNOT_TELL, "Cannot tell: this is not the recorded failure."


def main(evidence: str, work: str, logs: str, python: str, start: str, hang: str) -> int:
    folders = Folders(Path(evidence), Path(work), Path(logs))
    plan = json.loads((folders.evidence / "replay" / "plan.json").read_bytes())
    scenario = json.loads((folders.evidence / "scenario.json").read_bytes())
    on_cpu = plan["platform"] == "cpu" or "SIMULATED_CARD" in os.environ
    replay = ReplayedTrial(plan, scenario, folders, Conditions(float(start), float(hang), on_cpu), python)
    judgement = replay.run()
    status, meaning = exit_status(judgement, plan | {"omissions": replay.omissions})
    if cause := judgement.fault and judgement.fault.cause:
        print(*(f"    {frame}" for frame in cause.frames[-_FRAMES_SHOWN:]), sep="\n")
    if status != CANNOT_TELL or judgement.verdict is not Verdict.CLEAN:
        print(": ".join(filter(None, ("Verdict", judgement.verdict, judgement.reason))))
    print(meaning)
    return status
