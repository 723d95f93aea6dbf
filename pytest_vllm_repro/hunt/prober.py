"""Keeps one engine up for as long as it lives, and says what each request does to it."""

import re
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import httpx

from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.guest.replay.endpoint import Stream
from pytest_vllm_repro.guest.replay.player import OWN_MODEL
from pytest_vllm_repro.guest.replay.promises import assert_keeps_promises
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.hunt.setups import OFFLINE
from pytest_vllm_repro.logs.reader import read_log
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.scenario.scenario import Request, Scenario
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.signals import uninterrupted
from pytest_vllm_repro.trial.observe import observed_fault
from pytest_vllm_repro.trial.plan import Plan, Role, Target
from pytest_vllm_repro.trial.recording import make_record
from pytest_vllm_repro.trial.resources import SessionResources
from pytest_vllm_repro.trial.trial import Trial
from pytest_vllm_repro.verdict.bug import Bug
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind
from pytest_vllm_repro.verdict.judge import Judgement, Verdict, is_refusal, judge

# How a start that vLLM declines differs from one that breaks.
_DECLINING = ("ValueError", "ValidationError", "NotImplementedError", "ImportError", "ModuleNotFoundError")
_EXPLAINS = re.compile(r"(?i)support|require|must|compatible|not allowed|not available|install|disable")
_SERVER_ERRORS = range(500, 600)
_NOT_IMPLEMENTED = 501


@dataclass(frozen=True)
class Outcome:
    fault: Fault | None = None
    """Only one that counts as a finding."""
    reply: httpx.Response | None = None
    """None if the engine is gone."""


class Prober:
    def __init__(self, resources: SessionResources, target: Target) -> None:
        self._resources, self._target = resources, target
        self.plan = Plan("hunt", target, Role(), Requirement(cpu=True))
        self.is_warm = resources.settings.warm
        self.trial: Trial | None = None
        self.engine: Engine | None = None
        self.history: list[Request] = []
        """What the engine has been sent and has not refused."""
        self.starts = self.requests = 0
        self._launch: Launch | None = None

    def open(self) -> Trial:
        """Stops the engine, if there is one."""
        self.close()
        self.trial = self._resources.new_trial(self.plan, warm=self.is_warm)
        self.trial.begin()
        return self.trial

    def close(self) -> None:
        self.engine = None
        if self.trial and self.trial.opened:
            with uninterrupted():
                self.trial.opened.close()
        self.trial = None

    def serve(self, launch: Launch, *, fresh: bool = False) -> Fault | None:
        """Without a fault `engine` may still be None: the options were refused, or the start was unfair."""
        if self.engine and launch == self._launch and not (fresh and self.history):
            return None
        trial, self._launch, self.history = self.open(), launch, []
        self.starts += 1
        try:
            engine = trial.engines.serve(VllmServe(replace(launch, env=OFFLINE)))
            trial.engines.prove_alive()
        except (EngineFault, Blocked) as error:
            return self._ended_by(error)
        self.engine = engine
        return None

    def send(self, request: Request) -> Outcome:
        assert self.engine
        assert self.trial
        self.requests += 1
        self.history.append(request)
        began, reply, log = time.monotonic(), None, self.engine._server.running.log
        logged = log.stat().st_size
        try:
            reply = _post(self.engine, request)
            if reply.is_client_error:
                self.history.pop()
            elif reply.status_code != _NOT_IMPLEMENTED and reply.is_server_error:
                reply.raise_for_status()
            elif error_event := Stream(200, content=reply.content).error:
                raise httpx.RequestError(error_event, request=reply.request)
            elif request.checks_promises:
                assert_keeps_promises(reply)
        except (EngineFault, AssertionError, httpx.HTTPError, ValueError) as error:
            fault = observed_fault(self.trial.engines, error, began, judges_answers=True)
            if fault is None or self.trial.engines.fault():
                return Outcome(self._ended_by(error))
            if fault.status in _SERVER_ERRORS:
                return Outcome(replace(fault, cause=read_log(log, start=logged).survived), reply)
            return Outcome(fault if fault.assertion else None, reply)
        return Outcome(None, reply)

    def _ended_by(self, error: Exception) -> Fault | None:
        assert self.trial
        self.engine = None
        judgement = self.trial.conclude(error)
        fault = judgement.fault
        is_finding = fault and fault.kind in (FaultKind.CRASH, FaultKind.HANG) and not _declines(fault)
        return fault if is_finding and judgement.is_fair else None

    def attempt(self, scenario: Scenario, bug: Bug, *, fresh: bool) -> Record:
        """Unless `fresh`, on an engine that earlier requests may have changed."""
        fault = self.serve(scenario.launch, fresh=fresh)
        for step in scenario.steps:
            if self.engine and isinstance(step, Request):
                fault = self.send(step).fault
        return self.record(fault, bug)

    def record(self, fault: Fault | None, bug: Bug | None) -> Record:
        assert self.trial
        earlier = self.trial._judgement
        if fault or self.engine:
            self.trial._judgement = judge(fault, bug, ()) if fault else Judgement(Verdict.CLEAN)
        record, self.trial._judgement = make_record([self.trial], datetime.now(UTC)), earlier
        return record


def _post(engine: Engine, request: Request) -> httpx.Response:
    body = request.body
    if isinstance(body, dict) and body.get("model") == OWN_MODEL:
        body = body | {"model": engine.model}
    if request.leaves_after:
        return engine.stream(path=request.path, leave_after=request.leaves_after, **body)
    return engine.post(request.path, json=body)


def _declines(fault: Fault) -> bool:
    cause = fault.cause
    if fault.phase != "start" or cause is None:
        return is_refusal(fault)
    return cause.exception in _DECLINING or bool(_EXPLAINS.search(cause.message))
