"""What the evidence's copy of the plugin has to know besides the scenario."""

from typing import Any

from pytest_vllm_repro.engine.server import Server
from pytest_vllm_repro.scenario.given_files import GivenFiles
from pytest_vllm_repro.scenario.scenario import Request, Scenario
from pytest_vllm_repro.support.output import as_json
from pytest_vllm_repro.support.redact import REDACTED
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.evidence.own_code import NotReplayable, own_code
from pytest_vllm_repro.trial.evidence.plugin_copy import PLUGIN_COPY, plugin_copy
from pytest_vllm_repro.trial.trial import Trial
from pytest_vllm_repro.verdict.faults import FaultKind
from pytest_vllm_repro.verdict.judge import Verdict
from pytest_vllm_repro.verdict.same_failure import signature_of

_OWN_CODE = "the test failed in its own code, which is not replayed"
_REPLAYED = ("crash", "hang", "http", "garbage", "leak", "rejected", "interference", "body")


def replay_plan(
    scenario: Scenario, trial: Trial, engines: TrialEngines, given: GivenFiles
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Return the contents of `plan.json`, and the files that the replay needs."""
    files = {PLUGIN_COPY: plugin_copy()}
    described = {
        server.name: {
            "port": server.client.port,
            "signs": given.pointing_at_copies(server.signs.to_json()),
            "headers": dict.fromkeys(server.client.headers, f"Bearer {REDACTED}"),
            "is_container": engines.launcher.build.image is not None,
            "cluster": _cluster(server, engines),
        }
        for server in engines.servers
    }
    omissions, test = omissions_of(scenario, trial, engines), None
    if len({server.signs.runs_to_an_end for server in engines.servers}) > 1:
        omissions.append("it does not keep the order of a script and a server's requests")
    bug, verdict, fault = trial.plan.role.bug, trial.judgement.verdict, trial.judgement.fault
    engine_failed = fault is not None and fault.kind in (FaultKind.CRASH, FaultKind.HANG)
    needs_test = bool(bug and bug.is_in_answers)
    if needs_test:
        omissions = [omission for omission in omissions if omission != _OWN_CODE]
    if needs_test or (bug and engine_failed):
        try:
            test, code = _code_without_secrets(scenario, trial, engines)
            files |= code
        except NotReplayable as lack:
            omissions += [str(lack)] if needs_test else []
    runs_test = needs_test and test is not None
    plan = {
        "engines": described,
        "platform": engines.launcher.build.platform,
        "test": test,
        "is_in_answers": runs_test,
        "engine_failed": engine_failed,
        "symptoms": [symptom.to_json() for symptom in bug.symptoms] if bug else [],
        "needs_values": trial.needs_values,
        "failure": signature_of(trial.judgement) if verdict is Verdict.FAILED else None,
        # A trigger's evidence is about its bug alone.
        "any_failure_counts": verdict is Verdict.CLEAN and trial.plan.role.name != "trigger",
        "omissions": omissions,
        "when_clean": _when_clean(engines, runs_test=runs_test),
    }
    return plan, files


def _code_without_secrets(
    scenario: Scenario, trial: Trial, engines: TrialEngines
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Code that handles one secret may hold it, or others, in a form that redaction misses."""
    test, code = own_code(trial, engines)
    if REDACTED.encode() in b"".join([*code.values(), as_json([test, scenario.to_json()]).encode()]):
        raise NotReplayable("only the test's own code can tell, and it is left out since it handles a secret")
    return test, code


def _cluster(server: Server, engines: TrialEngines) -> tuple[str, list[str]]:
    """Return the names of the engine's Ray cluster and of its nodes on this host."""
    cluster = next((cluster for cluster in engines.clusters if cluster is server.watch.cluster), None)
    return (cluster.name, [node.command.name for node in cluster.running]) if cluster else ("no-ray", [])


def _when_clean(engines: TrialEngines, *, runs_test: bool) -> str:
    if all(server.signs.runs_to_an_end for server in engines.servers):
        return "the script ended with status 0"
    if runs_test:
        return "the test passed, and the engine is still alive"
    return (
        "the engine started, took the recorded requests and is still alive. The test's own checks did not run"
    )


def omissions_of(scenario: Scenario, trial: Trial, engines: TrialEngines) -> list[str]:
    """Return why it means nothing if the script sees no failure."""
    fault = trial.judgement.fault
    omissions = sorted(
        {omission for server in engines.servers for omission in server.client.recording.omissions}
    )
    requests = [step for step in scenario.steps if isinstance(step, Request)]
    if not trial.judgement.is_fair:
        omissions.append("the test ended without a verdict on the engine")
    elif engines.launcher.build.image and len(requests) < len(scenario.steps):
        omissions.append("it does not measure the memory of a container")
    elif fault is None:
        return omissions
    elif fault.kind is FaultKind.BODY and fault.log is None:
        omissions.append(_OWN_CODE)
    elif fault.kind in (FaultKind.CHANGED, FaultKind.SLOW):
        omissions.append("the comparison with the reference build is not replayed")
    elif fault.kind not in _REPLAYED:
        omissions.append("the check that failed is not replayed")
    elif fault.kind is FaultKind.GARBAGE and not any(request.checks_garbage for request in requests):
        omissions.append("the answer that was garbage is not among the recorded replies")
    elif fault.kind is FaultKind.LEAK and any(
        device.vendor != "cpu"
        and device.title in fault.summary
        and (device.vendor != "nvidia" or "SIGTERM" in fault.summary)
        for device in engines.launcher.lease.devices
    ):
        omissions.append("of a device's memory it measures only growth, on NVIDIA cards")
    return omissions
