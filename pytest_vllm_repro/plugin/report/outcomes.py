"""Rewrites pytest's reports of a trial so that they say what its verdict says."""

from pathlib import Path

import pytest

from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.support.text import inert, one_line, printable
from pytest_vllm_repro.trial.plan import target_label
from pytest_vllm_repro.trial.result import Result
from pytest_vllm_repro.verdict.expectation import Outcome

_FRAMES_SHOWN = 6
_EXPECTED = "the test's verdict decides"


def mark_expected(item: pytest.Item, report: pytest.TestReport) -> None:
    """Mark a report as an expected failure, until `apply_verdict` says more."""
    if not item.config.getoption("runxfail", False):
        report.outcome, report.wasxfail = "skipped", _EXPECTED


def without_secrets(report: pytest.TestReport) -> pytest.TestReport:
    """Redact a report, since a traceback shows the test's arguments and JUnit files get published."""
    if isinstance(report.longrepr, tuple):
        report.longrepr = (*report.longrepr[:2], redact(report.longrepr[2]))
    elif redact(text := report.longreprtext) != text:
        report.longrepr = redact(text)
    report.sections = [(title, redact(content)) for title, content in report.sections]
    return report


def apply_verdict(item: pytest.Item, reports: list[pytest.TestReport], result: Result) -> None:
    """The last report before the teardown's gets the verdict, and carries the record as `vllm_record`."""
    (verdict, teardown), record = reports[-2:], result.record
    is_own = record.get("fault") in ("body", "http") and not verdict.passed
    if not _is_own_xfail(verdict, record):
        vars(verdict).pop("wasxfail", None)
        _apply(item, verdict, result, verdict.longreprtext if is_own else "")
    vars(verdict).update(vllm_record=record)
    properties = [
        ("verdict", record["verdict"]),
        ("build", record["build"]["spec"]),
        ("hardware", record["hardware"]["label"]),
        *([("simulated", record["hardware"]["card"])] if "card" in record["hardware"] else []),
        *([("case", record["case"])] if record["case"] else []),
    ]
    for report in (verdict, teardown):
        report.user_properties = [*report.user_properties, *properties]
    verdict.when = "setup" if result.outcome in (Outcome.ERROR, Outcome.SKIP) else "call"


def _is_own_xfail(report: pytest.TestReport, record: Record) -> bool:
    """A plain test's xfail mark keeps its usual meaning, but never hides that the test was blocked."""
    is_xfail = getattr(report, "wasxfail", _EXPECTED) != _EXPECTED
    marked = is_xfail or str(report.longrepr).startswith("[XPASS(strict)]")
    if record["verdict"] == "failed" and report.passed:
        return False  # The mark saw a pass, and the fault came after the body.
    return marked and record["role"] == "plain" and record["verdict"] in ("failed", "clean")


def _apply(item: pytest.Item, report: pytest.TestReport, result: Result, own: str) -> None:
    outcome, record = result.outcome, result.record
    if outcome is Outcome.PASS:
        report.outcome, report.longrepr = "passed", None
    elif outcome is Outcome.SKIP:
        line = (item.location[1] or 0) + 1
        report.outcome, report.longrepr = "skipped", (str(item.path), line, f"Skipped: {record['reason']}")
    else:
        report.outcome, report.longrepr = "failed", explain(record, result.evidence, own)
        if outcome is Outcome.XFAIL and not item.config.getoption("runxfail", False):
            report.outcome, report.wasxfail = "skipped", one_line(_headline(record), 300)


def explain(record: Record, evidence: Path | None, own_failure: str = "") -> str:
    lines = [_headline(record)]
    if record["cause"] and record["verdict"] != "blocked":
        lines += [f"    {frame}" for frame in record["cause"].get("frames", [])[-_FRAMES_SHOWN:]]
    if own_failure:
        lines += ["", own_failure, ""]
    if evidence:
        if log := record.get("log"):
            lines.append(f"log:      {evidence / log}")
        lines.append(f"evidence: {evidence}")
    return inert(printable("\n".join(lines)))


def _headline(record: Record) -> str:
    case, build, reason = record["case"], target_label(record), record["reason"]
    where = " (simulated)" if record["hardware"].get("simulated") else ""
    match record["verdict"]:
        case "clean":
            return (
                f"clean, but {case} was expected on {build}. Either the trigger misses here, "
                "or this build has the fix and `affects` should say so."
            )
        case "reproduced" if record["role"] != "trigger":
            return f"reproduced{where} {case} in a {record['role']}, which must be clean: {reason}"
        case "reproduced" if record.get("expected") == "fix":
            return f"reproduced {case}, which should be fixed on {build}: {reason}"
        case "reproduced":
            return f"reproduced{where} {case}: {reason}"
        case "failed" if record["masked_by"]:
            return f"failed{where}, masked by {record['masked_by']}: {reason}"
        case "failed" if case:
            return f"failed{where}, but not with the symptom of {case}: {reason}"
    return f"{record['verdict']}{where}: {reason}"
