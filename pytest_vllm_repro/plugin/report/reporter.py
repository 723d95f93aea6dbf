"""Stores records as tests end, and sums the run up. Under xdist only the controller has one."""

import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from pytest_vllm_repro.builds.install import check_spec
from pytest_vllm_repro.plugin.report.github import Location, annotations, under_actions
from pytest_vllm_repro.plugin.report.outcomes import explain
from pytest_vllm_repro.plugin.report.summary import SummaryEntry, summary_lines
from pytest_vllm_repro.plugin.workers import take_crash_record
from pytest_vllm_repro.process.environment import ignored_variables
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.records.store import RunWriter
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.paths import nearest_existing
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.trial.settings import Settings


class Reporter:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._writer = RunWriter(settings.results, settings.run_id)
        self._results: list[SummaryEntry] = []
        self._locations: dict[str, Location] = {}
        self._problem: str | None = None
        if link := config.getoption("vllm_link"):
            Path(link).symlink_to(settings.run_folder)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._config.getoption("collectonly") or not self._settings.specs:
            return
        try:
            for spec in self._settings.specs:
                check_spec(spec)
        except BadInput as error:
            raise pytest.UsageError(f"--vllm: {redact(str(error))}") from None
        nearest = nearest_existing(self._settings.results)
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise pytest.UsageError(
                f"cannot write results under {nearest}; choose a folder with --vllm-results=DIR"
            )

    def pytest_report_header(self) -> list[str]:
        if not self._settings.specs:
            return []
        return [f"vllm: {', '.join(map(str, self._settings.specs))} on {self._settings.describe_devices()}"]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record: Record | None = getattr(report, "vllm_record", None)
        if record is None:
            return
        self._results.append(SummaryEntry(record, unexpected=report.failed))
        file, line, _ = report.location
        self._locations[record["test"]] = (self._config.rootpath / file, (line or 0) + 1)
        try:
            self._writer.append(record)
        except Blocked as error:
            self._problem = str(error)
            # More tests would only lose more results.
            session = self._config.pluginmanager.get_plugin(
                "dsession"
            ) or self._config.pluginmanager.get_plugin("session")
            setattr(session, "shouldstop", self._problem)  # noqa: B010

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if record := take_crash_record(self._settings, crashitem):
            record["seconds"] = round(
                (datetime.now(UTC) - datetime.fromisoformat(record["started"])).total_seconds(), 2
            )
            report.when, report.longrepr = "setup", explain(record, None)
            vars(report).update(vllm_record=record)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        ran = any(result.record["verdict"] != "skipped" for result in self._results)
        if self._settings.require_hardware and not ran and not self._config.getoption("collectonly"):
            self._problem = (
                f"--vllm-require-hardware: no engine test ran; found {self._settings.describe_devices()}"
            )
        if self._problem and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._results and not self._problem:
            return
        terminalreporter.section("vLLM verdicts")
        targets = [target.label for target in self._settings.targets]
        for line in summary_lines(self._results, targets, terminalreporter.hasmarkup):
            terminalreporter.line(line)
        ignored = ignored_variables(joins_ray=bool(self._settings.ray))
        if ignored and any(result.record["trials"] for result in self._results):
            terminalreporter.line(
                f"Not passed on to engines: {', '.join(ignored)}. A test sets these with env=."
            )
        if self._problem:
            terminalreporter.line(self._problem, red=True)
        elif self._results:
            terminalreporter.line(f"Results: {_short_path(self._settings.run_folder)}")
        if under_actions():
            failed = [result.record for result in self._results if result.unexpected]
            for line in annotations(failed, self._locations):
                terminalreporter.line(line)


def _short_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
