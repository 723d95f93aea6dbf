"""One run of one test on one build: what it was given, and how it is judged."""

import errno
import itertools
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Self

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.engine.server import Server
from pytest_vllm_repro.engine.values import were_values_read
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.simulator.claims import on_simulated_cards
from pytest_vllm_repro.simulator.covers import Covers, covered_on
from pytest_vllm_repro.simulator.report import SimulatorReport
from pytest_vllm_repro.support.errors import BadInput, Blocked, Unavailable
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.support.text import shorten
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.observe import fault_when_probed, observed_fault
from pytest_vllm_repro.trial.plan import Plan
from pytest_vllm_repro.trial.pools.pool import DevicePool
from pytest_vllm_repro.trial.questions import serve_flags, with_near_flags
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.verdict.bug import Bug
from pytest_vllm_repro.verdict.damaged_build import damage_behind
from pytest_vllm_repro.verdict.expectation import Outcome, expectation, outcome
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind
from pytest_vllm_repro.verdict.judge import Judgement, Verdict, is_refusal, judge

WARM_ATTEMPT = "warm-attempt"
UNJUDGED = Judgement(Verdict.BLOCKED, "the test was ended before it could be judged")
_STILL_WAITING = Judgement(Verdict.BLOCKED, "the test was ended while its last requests were under way")
_OWN_FAILURES = (FaultKind.BODY, FaultKind.HTTP)
# Mistakes in the test itself, however its engine was started.
_MISTAKES = (BadInput, NameError, ImportError)
_NOT_RETRIED = "not retried cold, since a new engine would lack the requests of the tests before this one"

_ids = itertools.count()


class StartCutShort(Blocked):
    """A time limit on the whole test ended it while its build, devices or engine were being made ready."""


class Trial:
    """A trial under way. Only its own methods judge it, and `recording.result_of` gives its result."""

    def __init__(
        self,
        plan: Plan,
        devices: DevicePool,
        settings: Settings,
        install: Callable[[Spec], Build],
        *,
        warm: bool = False,
        take_kept: Callable[[Plan], TrialEngines | None] = lambda plan: None,
        confirm_import: Callable[[Build, Path | None], None] = lambda build, log: None,
    ) -> None:
        """`take_kept` offers what an earlier trial has left running.

        `confirm_import` is called before a verdict stands, for a build that `install` has not checked.
        """
        self.plan, self.devices, self.settings = plan, devices, settings
        self._install, self._warm, self._take_kept = install, warm, take_kept
        self._confirm_import = confirm_import
        self.id, self.started = next(_ids), datetime.now(UTC)
        self._began = time.monotonic()
        self.installed: Build | None = None
        self.opened: TrialEngines | None = None
        self.shared: Server | None = None
        """The engine of the `vllm` marker, once it serves."""
        self._judgement = UNJUDGED
        self.simulator_report = SimulatorReport()
        self.evidence: str | None = None
        """Its folder, relative to the run's."""
        self.notes: list[str] = []
        self.ending: BaseException | None = None
        """What ended the body."""
        self._judged_at = self._began
        self._failed_while_pending = self._is_build_damaged = self._borrows_engines = False

    @classmethod
    def on(cls, engines: TrialEngines, plan: Plan, devices: DevicePool, settings: Settings) -> Self:
        """Return a trial on engines that belong to the caller, and that outlast it."""
        trial = cls(plan, devices, settings, lambda spec: engines.launcher.build)
        trial.opened, trial._borrows_engines = engines, True
        return trial

    @property
    def judgement(self) -> Judgement:
        return self._judgement

    @property
    def covers(self) -> Covers:
        return covered_on(self.plan.target.simulated, self.simulator_report)

    def void(self, reason: str) -> None:
        """Block the trial, because something outside it has cut it short or lost its evidence."""
        self._judgement = Judgement(Verdict.BLOCKED, reason)

    def close(self) -> None:
        if self.opened and not self._borrows_engines:
            self.opened.close()

    def begin(self) -> None:
        """Skip before installing where it can, and again once the build is known."""
        self._require(None)
        self.installed = self._install(self.plan.spec)
        self.installed = self.devices.adapt(self.installed)
        self._require(self.installed)
        if self.plan.flags:
            known = serve_flags(self.installed, self.plan.packages, lambda: self.engines)
            if reason := self.plan.lacks_flags(known):
                raise Unavailable(reason)

    def _require(self, build: Build | None) -> None:
        self.devices.require(self.plan, build)
        if reason := self.plan.lacks_release(build.runs_like if build else self.plan.spec.release):
            raise Unavailable(reason)

    @property
    def build(self) -> Build:
        return self.installed or self._install(self.plan.spec)

    def other_build(self, spec: Spec) -> Build:
        build = self._install(spec)
        self._confirm_import(build, None)
        return build

    @property
    def engines(self) -> TrialEngines:
        """Leases the devices on first use."""
        if self.opened is None:
            self.opened = self._take_kept(self.plan)
            self.shared = self.opened.servers[0] if self.opened and self.opened.servers else None
        if self.opened is None:
            self.opened = self.devices.open(self.plan, self.build, self.settings, warm=self._warm)
        return self.opened

    def shared_engine(self) -> Engine:
        if self.plan.shared is None:
            raise BadInput("vllm_engine needs @pytest.mark.vllm(model, **flags) to say which engine")
        engines = self.engines
        self.shared = self.shared or engines.serve(VllmServe(self.plan.shared))._server
        return Engine(self.shared)

    def conclude(self, error: BaseException | None, known_bugs: Iterable[Bug] = ()) -> Judgement:
        """`error` is what ended the body, or a subtest. A skip is given as `Unavailable`.

        The first failure decides, so a later call changes only a verdict that is clean or skipped.
        """
        if self.judgement.fault or (self.ending and self.judgement.verdict is Verdict.BLOCKED):
            return self.judgement
        self.ending, self._judged_at = error or self.ending, time.monotonic()
        if isinstance(error, Exception) and self.opened:
            self._failed_while_pending = self.opened.has_pending_requests
        return self._settle(self._fault_behind(self.ending), known_bugs)

    def conclude_teardown(self, error: BaseException | None, known_bugs: Iterable[Bug] = ()) -> None:
        """Judge what the fixtures' teardown and the last requests did to the engine, as this test's doing."""
        earlier, engines = self.judgement, self.opened
        if engines is None or earlier.verdict is Verdict.BLOCKED:
            return
        if earlier.fault is None:
            self._judgement = _STILL_WAITING
            if isinstance(error, EngineFault):
                late = observed_fault(engines, error, self._began)
            else:
                late = fault_when_probed(engines) if self._has_new_requests(engines) else engines.fault()
            self._settle(self._unless_skipped_over(late), known_bugs)
        elif earlier.fault.kind in _OWN_FAILURES:
            # A body that gave up on a request has seen only the start of what that request does.
            late = fault_when_probed(engines) if self._failed_while_pending else engines.fault()
            if late is None or late.kind in _OWN_FAILURES:
                return
            if self._failed_while_pending:
                self._settle(late, known_bugs)
            else:
                self.notes.append(shorten(redact(f"after the test had failed, {late.summary}"), 300))

    def _has_new_requests(self, engines: TrialEngines) -> bool:
        return engines.has_pending_requests or any(
            not exchange.probe and (exchange.ended is None or exchange.ended > self._judged_at)
            for exchange in engines.exchanges()
        )

    def _fault_behind(self, ending: BaseException | None) -> Fault | None:
        """Return the fault behind an ending. An engine's fault comes before any skip or block after it."""
        if isinstance(ending, Unavailable):
            return self._unless_skipped_over(observed_fault(self.opened, None, self._began))
        if _why_blocked(ending):
            return self.opened.fault() if self.opened else None
        bug = self.plan.role.bug
        judges_answers = self.plan.judges_answers or bool(bug and bug.is_in_answers)
        return observed_fault(self.opened, ending, self._began, judges_answers=judges_answers)

    def _unless_skipped_over(self, fault: Fault | None) -> Fault | None:
        """Return the fault, unless the test tried its options and skipped because the parser lacks them."""
        is_skipped = fault and fault.kind is FaultKind.REJECTED and isinstance(self.ending, Unavailable)
        return None if is_skipped else fault

    def _settle(self, fault: Fault | None, known_bugs: Iterable[Bug]) -> Judgement:
        # This comes first, so that no verdict stands if it is interrupted.
        if self.installed and (failure := self._import_failure(self.installed)):
            self._judgement, self._is_build_damaged = Judgement(Verdict.BLOCKED, failure), True
            return self.judgement
        if fault and self.opened:
            fault = with_near_flags(fault, self.opened, self.plan.packages)
        self._judgement = judge(fault, self.plan.role.bug, known_bugs) if fault else self._without_fault()
        if self.installed and (damage := damage_behind(self.judgement, self.installed)):
            self._judgement = Judgement(Verdict.BLOCKED, f"{self.judgement.reason}\n{damage}", fault)
            self._is_build_damaged = True
        if self.opened:
            self.opened.note_cold_children()
            # A comparison is no truer than the reference's values.
            for engines in (*self.opened.references, self.opened):
                if simulation := engines.launcher.simulation:
                    self.simulator_report = simulation.report.read()
                    stacks = "".join(server.watch.stacks for server in self.opened.servers)
                    self._judgement = on_simulated_cards(
                        self.judgement, self.simulator_report, needs_values=self.needs_values, stacks=stacks
                    )
        return self.judgement

    def _import_failure(self, build: Build) -> str | None:
        try:
            self._confirm_import(build, self.opened.log_of_import() if self.opened else None)
        except Blocked as error:
            return str(error)
        return None

    @property
    def needs_values(self) -> bool:
        """Whether the test is about what the model computes: by its marker, its symptom or its reading."""
        symptoms = self.plan.role.bug.symptoms if self.plan.role.bug else ()
        return (
            self.plan.needs_values
            or any(symptom.needs_values for symptom in symptoms)
            or were_values_read(self._began, self.opened.exchanges() if self.opened else ())
        )

    def _without_fault(self) -> Judgement:
        if isinstance(self.ending, Unavailable):
            return Judgement(Verdict.SKIPPED, str(self.ending))
        if reason := _why_blocked(self.ending):
            return Judgement(Verdict.BLOCKED, reason)
        if self.opened is not None and self.opened.has_served:
            return Judgement(Verdict.CLEAN)
        if self.plan.starts_engines:
            return Judgement(Verdict.BLOCKED, "the test started no engine, so it shows nothing about vLLM")
        return Judgement(Verdict.CLEAN, "the test uses no engine")

    @property
    def outcome(self) -> Outcome:
        """How the verdict counts on this build."""
        role, mask, forced = self.plan.role, self.judgement.masked_by, self.settings.expect
        expected = expectation(role.affects, self.installed, forced) if role.name == "trigger" else "fix"
        mask_expected = mask is not None and expectation(mask.affects, self.installed, forced) == "bug"
        return outcome(self.judgement.verdict, expected, flaky=role.flaky, mask_expected=mask_expected)

    @cached_property
    def ends_trials(self) -> bool:
        """Whether to run no further trial: a skip repeats, as does a test that starts no engine.

        It is cached, since pytest is told before the teardown.
        """
        return self.judgement.verdict is Verdict.SKIPPED or not (self.opened and self.opened.servers)

    @property
    def needs_cold_retry(self) -> bool:
        """Whether the warm start may be to blame, and a new engine could be shown all that this one saw."""
        return self._may_blame_warm_start() and not self._has_inherited_requests()

    @property
    def retry_notes(self) -> list[str]:
        return [_NOT_RETRIED] if self._may_blame_warm_start() and self._has_inherited_requests() else []

    def _has_inherited_requests(self) -> bool:
        exchanges = self.opened.exchanges() if self.opened else []
        return any(exchange.sent < self._began and not exchange.probe for exchange in exchanges)

    def _may_blame_warm_start(self) -> bool:
        verdict, fault = self.judgement.verdict, self.judgement.fault
        if (
            verdict not in (Verdict.FAILED, Verdict.BLOCKED)
            or not self.opened
            or self.opened.started != "warm"
        ):
            return False
        if self._is_build_damaged or not self.covers.every_call or self.judgement.masked_by:
            return False
        if fault and fault.kind is not FaultKind.BODY:
            return not is_refusal(fault) and fault.kind not in (FaultKind.CHANGED, FaultKind.SLOW)
        return not isinstance(self.ending, (*_MISTAKES, StartCutShort))


def _why_blocked(error: BaseException | None) -> str | None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error}. Free some space and run the test again."
    return str(error) if isinstance(error, Blocked | BadInput) else None
