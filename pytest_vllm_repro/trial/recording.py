"""A trial's evidence folder, its record and its result."""

import hashlib
import re
from datetime import UTC, datetime
from typing import cast

from pytest_vllm_repro.hardware.inventory import hardware_record
from pytest_vllm_repro.process.environment import ignored_variables
from pytest_vllm_repro.records.record import FORMAT, BuildRecord, HardwareRecord, Record
from pytest_vllm_repro.support.redact import redact, redact_data
from pytest_vllm_repro.support.text import shorten
from pytest_vllm_repro.support.times import iso
from pytest_vllm_repro.trial.evidence.capture import learn_secrets_sent
from pytest_vllm_repro.trial.evidence.folder import ENGINE_LOG, command_line, write_evidence
from pytest_vllm_repro.trial.result import Result
from pytest_vllm_repro.trial.trial import WARM_ATTEMPT, Trial
from pytest_vllm_repro.verdict.bug import bug_record
from pytest_vllm_repro.verdict.expectation import expectation
from pytest_vllm_repro.verdict.judge import Verdict
from pytest_vllm_repro.verdict.same_failure import failure_fields

_LONGEST_TEXT = 4000


def keep_evidence(trial: Trial, number: int) -> None:
    """Call it once the trial is judged, before its engines are closed. Without evidence it is blocked."""
    plan, verdict = trial.plan, trial.judgement.verdict
    if verdict is Verdict.SKIPPED:
        return
    readable = f"{plan.test.rpartition('::')[2][:70]}-{plan.target.id[-40:]}"
    unique = hashlib.sha256(f"{plan.path}{plan.node_id}".encode()).hexdigest()[:6]
    name = f"{re.sub(r'[^A-Za-z0-9_.]+', '-', readable)}-{unique}"
    name += f"/trial-{number}" if trial.settings.trials > 1 else ""
    name += f"/{WARM_ATTEMPT}" if trial.needs_cold_retry else ""
    try:
        write_evidence(trial.settings.run_folder / name, trial)
        trial.evidence = name
    except OSError as error:
        trial.void(
            f"the test was {verdict}, but its evidence cannot be written: {error}. "
            "Free some space, or choose another folder with --vllm-results=DIR."
        )


def result_of(trial: Trial) -> Result:
    """Return the trial's result as it stands. Ask once its engines are released, which can add notes."""
    exchanges = trial.opened.exchanges() if trial.opened else []
    if trial.opened and not trial.evidence:
        learn_secrets_sent(trial.opened)
    return Result(
        trial.judgement,
        trial.outcome,
        trial.covers,
        _record(trial),
        trial.settings.run_folder / trial.evidence if trial.evidence else None,
        trial.id,
        notes=(),
        ends_trials=trial.ends_trials,
        needs_cold_retry=trial.needs_cold_retry,
        requests=tuple(
            hash((sent.method, sent.path, bytes(sent.body or b""))) for sent in exchanges if not sent.probe
        ),
    ).with_notes(*trial.notes, *trial.retry_notes)


def _record(trial: Trial) -> Record:
    role, judgement, engines = trial.plan.role, trial.judgement, trial.opened
    fault, expected = judgement.fault, expectation(role.affects, trial.installed, trial.settings.expect)
    servers = engines.servers if engines else []
    blamed = next(
        (server for server in servers if fault and server.running.log == fault.log), next(iter(servers), None)
    )
    platform = trial.installed.platform if trial.installed else trial.plan.spec.platform
    hardware = hardware_record(
        trial.devices.inventory, platform, engines.launcher.lease.devices if engines else ()
    )
    explanation = shorten(redact(trial.plan.doc), _LONGEST_TEXT)
    failure = failure_fields(judgement)
    if cause := failure["cause"]:
        cause["message"] = shorten(redact(cause["message"]), _LONGEST_TEXT)
    record: Record = {
        "format": FORMAT,
        "test": trial.plan.test,
        "case": role.bug.id if role.bug else None,
        "role": role.name,
        "digest": trial.plan.digest,
        "verdict": judgement.verdict.value,
        "hits": int(judgement.verdict is Verdict.REPRODUCED),
        "trials": int(judgement.is_fair),
        "reason": judgement.reason and shorten(redact(judgement.reason), _LONGEST_TEXT),
        "masked_by": judgement.masked_by.id if judgement.masked_by else None,
        "cause": cause,
        "build": _build_record(trial),
        "hardware": cast(HardwareRecord, hardware),
        "started": iso(trial.started),
        "seconds": round((datetime.now(UTC) - trial.started).total_seconds(), 2),
        "evidence": trial.evidence,
        "run": trial.settings.run_id,
        "folder": trial.plan.folder,
        "bug": {**bug_record(role.bug, explanation), "flaky": role.flaky} if role.bug else None,
        "advice": role.advice,
        "expected": expected if role.name == "trigger" else "fix",
        "fault": failure["fault"],
        "phase": failure["phase"],
        "status": failure["status"],
        "command": command_line(blamed, engines.launcher.folder) if blamed and engines else None,
        "log": f"{blamed.running.command.name}/{ENGINE_LOG}" if blamed else None,
        "start": engines.started if engines else None,
        "notes": _notes(trial),
    }
    if trial.plan.target.simulated:
        record["unrun_kernels"] = list(trial.simulator_report.unrun)
    free_text = {
        name: redact_data(record.get(name))
        for name in ("reason", "cause", "notes", "bug", "command", "advice")
    }
    return cast(Record, record | free_text)


def _build_record(trial: Trial) -> BuildRecord:
    if trial.installed:
        return cast(BuildRecord, trial.installed.to_json())
    spec = trial.plan.spec
    version = str(spec.version) if spec.version else None
    return {"id": None, "spec": spec.label, "version": version, "release": spec.release is not None}


def _notes(trial: Trial) -> list[str]:
    notes = list(trial.installed.notes) if trial.installed else []
    if trial.opened:
        notes += [*trial.opened.notes, *trial.opened.launcher.lease.notes]
        if ignored := ignored_variables(joins_ray=trial.opened.joins_users_ray):
            notes.append(f"not passed on from the caller's environment: {', '.join(ignored)}")
    notes += trial.simulator_report.notes
    return list(dict.fromkeys(notes))
