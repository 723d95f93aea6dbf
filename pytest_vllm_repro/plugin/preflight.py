"""`--vllm-preflight`: runs each test only up to its engine, and reports that apart from all verdicts."""

from collections.abc import Generator
from datetime import UTC, datetime
from typing import Any

import pytest

from pytest_vllm_repro.plugin.endings import as_ending
from pytest_vllm_repro.plugin.fixtures import TRIAL
from pytest_vllm_repro.plugin.markers import PLAN
from pytest_vllm_repro.plugin.progress import progress_printer
from pytest_vllm_repro.records.store import RunWriter
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.redact import redact, redact_data
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.support.times import iso
from pytest_vllm_repro.trial.pools.preflight import PreflightEngines, PreflightOver, PreflightPool
from pytest_vllm_repro.trial.resources import SessionResources
from pytest_vllm_repro.trial.runner import judge_ending
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.trial.trial import Trial

PREFLIGHT_FILE = "preflight.jsonl"
_LONGEST_REASON_SHOWN = 300


class Preflight:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._writer = RunWriter(settings.results, settings.run_id, PREFLIGHT_FILE)
        self._resources = SessionResources(settings, progress_printer(config))
        self._is_worker = hasattr(config, "workerinput")
        self._devices = PreflightPool(self._resources.progress, self._resources.fork_servers)
        self._lines: list[dict[str, Any]] = []
        self._problem: str | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if PLAN not in item.stash:
            return (yield)
        plan, settings = item.stash[PLAN], self._resources.settings
        trial = item.stash[TRIAL] = Trial(
            plan, self._devices, settings, self._resources.build, warm=settings.warm
        )
        try:
            return (yield)
        finally:
            self._resources.release(trial, None)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        trial = item.stash.get(TRIAL, None)
        ends_test = report.when == "call" or (report.when == "setup" and not report.passed)
        if trial and ends_test:
            result, reason = _result(trial, call.excinfo and call.excinfo.value)
            vars(report).pop("wasxfail", None)
            if result in ("rejected", "blocked"):
                report.outcome, report.longrepr = "failed", redact(f"preflight {result}: {reason}")
            else:
                # Never a pass: whoever reads pytest's own report must not take it for a test that ran.
                where = (str(item.path), (item.location[1] or 0) + 1)
                report.outcome, report.longrepr = "skipped", (*where, redact(f"Skipped: {reason}"))
            vars(report)["vllm_preflight"] = _line(trial, result, reason)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, str] | None:
        accepted = getattr(report, "vllm_preflight", {}).get("result") == "accepted"
        return ("accepted", "a", "ACCEPTED") if accepted else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._is_worker or (line := getattr(report, "vllm_preflight", None)) is None:
            return
        self._lines.append(line)
        try:
            self._writer.append(line)
        except Blocked as error:
            self._problem = str(error)

    def pytest_sessionfinish(self) -> None:
        self._resources.close()

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._lines:
            return
        terminalreporter.section("vLLM preflight (no engine ran; these are not verdicts)")
        for line in self._lines:
            why = (
                "" if line["result"] == "accepted" else f": {one_line(line['reason'], _LONGEST_REASON_SHOWN)}"
            )
            terminalreporter.line(f"{line['result']:<8} {line['test']} on {line['build']}{why}")
        terminalreporter.line(self._problem or f"Report: {self._writer.path}")


def _result(trial: Trial, error: BaseException | None) -> tuple[str, str]:
    if isinstance(error, PreflightOver):
        if error.problem is None:
            return "accepted", "preflight only; no engine ran"
        return "rejected", error.problem
    if error is None:
        return "skipped", "the test starts no engine"
    judgement = judge_ending(trial, as_ending(error)).judgement
    if judgement.is_fair:
        return "blocked", f"before its engine, the test raised {error!r}"
    return judgement.verdict.value, str(judgement.reason)


def _line(trial: Trial, result: str, reason: str) -> object:
    line = {
        "test": trial.plan.test,
        "case": trial.plan.role.bug and trial.plan.role.bug.id,
        "digest": trial.plan.digest,
        "build": trial.plan.spec.label,
        "version": trial.installed and trial.installed.version,
        "result": result,
        "reason": reason,
        "commands": trial.opened.commands if isinstance(trial.opened, PreflightEngines) else [],
        "time": iso(datetime.now(UTC)),
    }
    return redact_data(line)
