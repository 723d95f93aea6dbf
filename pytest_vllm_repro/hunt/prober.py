"""Keeps one engine up for as long as it lives. Its start, and each request that goes wrong, is a trial."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.guest.replay.player import Reply, Step
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.hunt.coverage import Coverage, tally
from pytest_vllm_repro.hunt.setups import OFFLINE
from pytest_vllm_repro.logs.reader import read_log
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import Request, Scenario, step_to_json
from pytest_vllm_repro.support.signals import uninterrupted
from pytest_vllm_repro.trial.plan import Plan, Role, Target
from pytest_vllm_repro.trial.playback import BadReply, send_step
from pytest_vllm_repro.trial.resources import SessionResources
from pytest_vllm_repro.trial.result import Result
from pytest_vllm_repro.trial.runner import judge_ending, run_once
from pytest_vllm_repro.trial.trial import Trial
from pytest_vllm_repro.verdict.bug import Bug
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind
from pytest_vllm_repro.verdict.judge import Judgement, is_refusal
from pytest_vllm_repro.verdict.remedy import remedies_for

_LACKS_PACKAGE = re.compile(
    r"(?:Import|ModuleNotFound)Error: .*(?:No module named '(?!vllm\b)|[Ii]nstall)", re.S
)
# Only a running engine knows how much room there is, so these checks of the options come late.
_LATE_CHECKS = ("kv-cache-too-small", "no-room-for-kv-cache", "mamba-cache-too-small")
_SERVER_ERRORS = range(500, 600)
_NOT_IMPLEMENTED = 501


@dataclass(frozen=True)
class RequestEffect:
    """What a request did."""

    fault: Fault | None = None
    """The fault, if it counts as a finding."""
    reply: Reply | None = None
    """The reply, or None if the engine is gone or broke a promise."""


class Prober:
    def __init__(self, resources: SessionResources, target: Target, known_bugs: Collection[Bug] = ()) -> None:
        self._resources, self._known_bugs = resources, known_bugs
        self.plan = Plan("hunt", target, Role(), Requirement(cpu=True), judges_answers=True)
        self.is_warm = resources.settings.warm
        self.engine: Engine | None = None
        self.history: list[Request] = []
        """What the engine has been sent and has not refused."""
        self.starts = self.requests = 0
        self.coverage = Coverage()
        self.why_not_serving: str | None = None
        self._owner: Trial | None = None
        self._launch: Launch | None = None

    def open(self) -> Trial:
        """Stop any engine, and return a trial that owns the devices for the next."""
        self.close()
        self._owner = self._resources.new_trial(self.plan, warm=self.is_warm)
        self._owner.begin()
        return self._owner

    def close(self) -> None:
        self.engine = None
        if self._owner:
            with uninterrupted():
                self._owner.close()
        self._owner = None

    def serve(self, launch: Launch, *, fresh: bool = False) -> Fault | None:
        """Return any finding. Without one `engine` may still be None: the start was declined, or unfair."""
        result = self._start(launch, self.plan, fresh=fresh)
        if result is None or self.engine:
            return None
        judgement = result.judgement
        self.why_not_serving = judgement.reason
        if is_declined(judgement):
            tally(self.coverage.declined, judgement.reason)
            return None
        return self._finding_in(judgement)

    def send(self, request: Request) -> RequestEffect:
        assert self.engine
        log = self.engine._server.running.log
        logged = log.stat().st_size
        result, reply = self._ask(request, self.plan)
        fault = self._finding_in(result.judgement) if result else None
        self.coverage.requests += result is None or result.judgement.is_fair
        if fault and fault.status:
            fault = replace(fault, cause=read_log(log, start=logged).survived)
        return RequestEffect(fault, reply if self.engine else None)

    def attempt(self, scenario: Scenario, bug: Bug, *, fresh: bool) -> Record:
        """Return the record of the last step. Unless `fresh`, the engine has had earlier requests."""
        plan = replace(self.plan, role=Role("trigger", bug))
        result = self._start(scenario.launch, plan, fresh=fresh)
        for step in scenario.steps:
            if self.engine and isinstance(step, Request):
                result, _ = self._ask(step, plan)
        return self._noted(result or run_once(self._trial(plan), lambda trial: None)).record

    def _trial(self, plan: Plan) -> Trial:
        assert self._owner
        return Trial.on(self._owner.engines, plan, self._owner.devices, self._owner.settings)

    def _start(self, launch: Launch, plan: Plan, *, fresh: bool) -> Result | None:
        """Return None if the engine that is up will do."""
        if self.engine and launch == self._launch and not (fresh and self.history):
            return None
        self.open()
        self._launch, self.history = launch, []
        self.starts += 1

        def start(trial: Trial) -> None:
            self.engine = trial.engines.serve(VllmServe(replace(launch, env=OFFLINE)))

        return self._noted(run_once(self._trial(plan), start, known_bugs=self._known_bugs))

    def _ask(self, request: Request, plan: Plan) -> tuple[Result | None, Reply | None]:
        """Send a request. One that goes well gets no result, since the next proves that the engine lives."""
        assert self.engine
        self.requests += 1
        self.history.append(request)
        trial = self._trial(plan)
        try:
            reply = send_step(self.engine._server, step_to_json(request), _is_failure)
        except (EngineFault, BadReply, AssertionError, ValueError) as error:
            return self._noted(judge_ending(trial, error)), error.reply if isinstance(
                error, BadReply
            ) else None
        if reply.is_refusal and not reply.in_stream:
            self.history.pop()
        return None, reply

    def _noted(self, result: Result) -> Result:
        """Give up the engine if it has had a fault, or if nothing that it does would be judged."""
        assert self._owner
        if self._owner.engines.fault() or not result.judgement.is_fair:
            self.engine = None
        return result

    def _finding_in(self, judgement: Judgement) -> Fault | None:
        fault = judgement.fault
        if not (judgement.is_fair and fault):
            tally(self.coverage.blocked, judgement.reason)
            return None
        is_fatal = fault.kind in (FaultKind.CRASH, FaultKind.HANG)
        if is_fatal or fault.status in _SERVER_ERRORS or fault.assertion:
            return fault
        if self.engine is None:  # It lives, but with these options it does not generate.
            tally(self.coverage.declined, judgement.reason)
        return None


def is_declined(judgement: Judgement) -> bool:
    """Return whether a failed start is no finding. A refusal that comes after vLLM's checks is one."""
    fault = judgement.fault
    if fault is None or judgement.masked_by:
        return False
    if fault.phase != "start" or fault.cause is None:
        return False
    is_late_check = any(remedy.id in _LATE_CHECKS for remedy in remedies_for(str(fault.cause), ()))
    return is_refusal(fault) or is_late_check or bool(_LACKS_PACKAGE.match(str(fault.cause)))


def _is_failure(step: Step, reply: Reply) -> bool:
    return reply.status is None or (reply.status in _SERVER_ERRORS and reply.status != _NOT_IMPLEMENTED)
