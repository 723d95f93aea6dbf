"""Connects trials to pytest's hooks, and reports one result for all the trials of a test."""

from collections.abc import Generator, Mapping
from dataclasses import replace
from functools import partial
from typing import Literal

import pytest

from pytest_vllm_repro.plugin.endings import INTERRUPTS, as_ending, end_unjudged
from pytest_vllm_repro.plugin.fixtures import TRIAL
from pytest_vllm_repro.plugin.markers import PLAN
from pytest_vllm_repro.plugin.progress import progress_printer
from pytest_vllm_repro.plugin.report.outcomes import apply_verdict, mark_expected, without_secrets
from pytest_vllm_repro.plugin.workers import leave_crash_record, take_crash_record
from pytest_vllm_repro.support.errors import ReproError
from pytest_vllm_repro.trial.recording import keep_evidence, result_of
from pytest_vllm_repro.trial.resources import SessionResources
from pytest_vllm_repro.trial.result import Result
from pytest_vllm_repro.trial.runner import repeat
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.trial.trial import UNJUDGED, Trial
from pytest_vllm_repro.verdict.bug import Bug
from pytest_vllm_repro.verdict.expectation import Outcome
from pytest_vllm_repro.verdict.faults import EngineFault
from pytest_vllm_repro.verdict.judge import Verdict

_Phase = Literal["setup", "call", "teardown"]


class Runner:
    def __init__(self, config: pytest.Config, settings: Settings, bugs: Mapping[str, Bug]) -> None:
        self._settings = settings
        self._bugs = bugs
        self._resources = SessionResources(settings, progress_printer(config))
        self._is_worker = hasattr(config, "workerinput")
        self._sets_up_only = config.getoption("setuponly", False)
        self._reports: dict[Trial, list[pytest.TestReport]] = {}
        self._in_body = self._has_spoken_of_reruns = False

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_protocol")
    def pytest_around_test(self, item: pytest.Item) -> Generator[None, object, object]:
        # The trial's number stays 0 while another plugin runs the phases.
        self._number, self._warm = 0, False
        if PLAN in item.stash and self._is_worker:
            died = self._resources.new_trial(item.stash[PLAN])
            died.void("the xdist worker died while it ran this test")
            record = result_of(died).record | {"expected": None}
            leave_crash_record(self._settings, item.nodeid, record)
        try:
            return (yield)
        finally:
            self._reports.clear()
            if TRIAL in item.stash:
                self._abandon(item)
            if PLAN in item.stash and self._is_worker:
                take_crash_record(self._settings, item.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """Holds the reports back until the last teardown, which can change the verdict."""
        if not isinstance(item, pytest.Function) or PLAN not in item.stash:
            return None
        if self._sets_up_only or self._is_left_to_reruns(item):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self._report(item, repeat(self._settings, partial(self._run, item, nextitem))):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _is_left_to_reruns(self, item: pytest.Item) -> bool:
        """pytest-rerunfailures holds the reports back too, but only one plugin can repeat a test."""
        plugin = item.config.pluginmanager.get_plugin("rerunfailures")
        if not (plugin and plugin.get_reruns_count(item)):
            return False
        repeats = self._settings.warm or self._settings.trials > 1
        if repeats and not self._has_spoken_of_reruns:
            self._has_spoken_of_reruns = True
            self._resources.progress(
                "--reruns does not apply to engine tests with --vllm-trials or --vllm-warm"
            )
        return not repeats

    def _run(self, item: pytest.Function, nextitem: pytest.Item | None, number: int, warm: bool) -> Result:
        if warm != self._settings.warm:
            self._resources.clear()  # A cold retry shares nothing.
        self._number, self._warm = number, warm
        if _run_phase(item, "setup").passed:
            _run_phase(item, "call")
        trial = next(reversed(self._reports))
        # This tells pytest which fixtures may stay; the test's parent keeps all but the test's own.
        following = nextitem if trial.ends_trials or number == self._settings.trials else item.parent
        is_stopping = item.session.shouldfail or item.session.shouldstop
        _run_phase(item, "teardown", nextitem=None if is_stopping else following)
        # pytest has no public way to make a test forget its fixtures, so that it can run again.
        item._initrequest()
        return result_of(trial)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        if plan := item.stash.get(PLAN, None):
            if self._reports and not self._number:  # A rerun gets an evidence folder of its own.
                plan = replace(plan, node_id=f"{plan.node_id} {len(self._reports)}")
            item.stash[TRIAL] = self._resources.new_trial(plan, warm=self._warm, judged=True)
            self._reports[item.stash[TRIAL]] = []
        # An engine that a fixture starts can show the bug before the body begins.
        yield from self._judging_errors(item)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        self._in_body = True
        yield from self._judging_errors(item)
        if TRIAL in item.stash and (fault := item.stash[TRIAL].conclude(None, self._bugs.values()).fault):
            # Other plugins, xfail marks among them, must not see a pass.
            pytest.fail(fault.summary, pytrace=False)

    def _judging_errors(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        except BaseException as error:
            if TRIAL not in item.stash or isinstance(error, INTERRUPTS):
                raise
            verdict = item.stash[TRIAL].conclude(as_ending(error), self._bugs.values()).verdict
            if not isinstance(error, ReproError | EngineFault):
                raise
            if verdict is not Verdict.SKIPPED and item.config.getoption("usepdb", False):
                raise  # The debugger needs the test's own frames.
            # The verdict says it all, and pytest takes a tenth of a second to format a traceback.
            stop = pytest.skip if verdict is Verdict.SKIPPED else pytest.fail
            raise stop.Exception(str(error), pytrace=False) from None
        finally:
            self._in_body = False

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        trial = item.stash.get(TRIAL, None)
        if trial is None or self._sets_up_only:
            return (yield)
        if trial.judgement is UNJUDGED:
            end_unjudged(trial, self._reports[trial][-1])
        error = None
        try:
            yield
        except INTERRUPTS:
            raise
        except BaseException as raised:
            error = raised
        try:
            trial.conclude_teardown(error, self._bugs.values())
        except pytest.fail.Exception as timeout:
            error = error or timeout
        keep_evidence(trial, self._number or 1)
        self._release(item, nextitem if self._settings.trials == 1 else None)
        # The verdict reports the engine's fault already.
        if error and not (isinstance(error, EngineFault) and error.fault == trial.judgement.fault):
            raise error

    def _abandon(self, item: pytest.Item) -> None:
        """Ctrl-C gives no verdict, but whoever pressed it wants to know what the engine was doing."""
        trial = item.stash[TRIAL]
        try:
            if trial.opened and trial.opened.servers and not (trial.evidence or self._sets_up_only):
                trial.void("the run was interrupted")
                keep_evidence(trial, self._number or 1)
                if trial.evidence:
                    self._resources.progress(
                        f"interrupted; logs: {self._settings.run_folder / trial.evidence}"
                    )
        finally:
            self._release(item, None)

    def _release(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        trial = item.stash[TRIAL]
        del item.stash[TRIAL]
        self._resources.release(trial, nextitem.stash.get(PLAN, None) if nextitem else None)

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_runtest_makereport")
    def pytest_anticipate_verdict(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, object]:
        """Tells `--pdb`, `--reruns` and `subtests` at once that a failure is expected."""
        report = yield
        trial = item.stash.get(TRIAL, None)
        if trial is None or call.excinfo is None or not report.failed or call.when == "teardown":
            return report
        error = call.excinfo.value
        is_subtest = self._in_body
        if is_subtest and not isinstance(error, (*INTERRUPTS, pytest.xfail.Exception)):
            trial.conclude(as_ending(error), self._bugs.values())
        # A subtest's report cannot be taken back, and another trial may yet decide.
        is_early = is_subtest and (self._settings.trials > 1 or trial.needs_cold_retry)
        if is_early or trial.outcome in (Outcome.XFAIL, Outcome.SKIP):
            mark_expected(item, report)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, object]:
        report = yield
        if self._reports and not self._sets_up_only:
            trial = next(reversed(self._reports))
            self._reports[trial].append(without_secrets(report))
            if report.when == "teardown" and not self._number:
                self._report(item, result_of(trial))
        return report

    def _report(self, item: pytest.Item, result: Result) -> list[pytest.TestReport]:
        [deciding] = (reports for trial, reports in self._reports.items() if trial.id == result.trial_id)
        # Subtests have reported for themselves, between the set-up and the call.
        setup, *calls, teardown = deciding
        # A fixture's teardown error must show, whichever of the trials that count it came from.
        counted = [trial for trial in self._reports if self._number and not trial.needs_cold_retry]
        teardowns = (self._reports[trial][-1] for trial in counted)
        reports = [setup, *calls[-1:], next((report for report in teardowns if report.failed), teardown)]
        apply_verdict(item, reports, result)
        return reports

    def pytest_sessionfinish(self) -> None:
        self._resources.close()


def _run_phase(item: pytest.Item, when: _Phase, **more: object) -> pytest.TestReport:
    hook = partial(getattr(item.ihook, f"pytest_runtest_{when}"), item=item, **more)
    interrupts = () if item.config.getoption("usepdb", False) else (KeyboardInterrupt,)
    call = pytest.CallInfo.from_call(hook, when, reraise=(pytest.exit.Exception, *interrupts))
    report: pytest.TestReport = item.ihook.pytest_runtest_makereport(item=item, call=call)
    if call.excinfo and report.failed:
        item.ihook.pytest_exception_interact(node=item, call=call, report=report)
    return report
