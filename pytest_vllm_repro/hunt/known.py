"""Which shipped case a finding is. The catalogue only ever labels what was found without it."""

from collections.abc import Iterator
from pathlib import Path

from pytest_vllm_repro.catalogue.pytest_runs import Catalogue
from pytest_vllm_repro.hunt.requests import varied_fields
from pytest_vllm_repro.scenario.scenario import Request, Scenario
from pytest_vllm_repro.verdict.faults import Fault, FaultKind

# Cases set these to be short and repeatable.
_INCIDENTAL = {"max_tokens", "temperature"}


def surely_known(fault: Fault, catalogue: Catalogue) -> str | None:
    """Return the bug that names this crash's root cause. Many bugs give the same reply, or hang."""
    symptoms = ((bug.id, symptom) for bug in catalogue.bugs.values() for symptom in bug.symptoms)
    fitting = (id for id, symptom in symptoms if symptom.identifies_bug and symptom.matches(fault))
    return next(fitting, None) if fault.kind is FaultKind.CRASH else None


def similar_triggers(fault: Fault, requests: list[Request], catalogue: Catalogue) -> Iterator[str]:
    """Yield the triggers with this error status whose file names every field that the last request varies."""
    fields = {field.rpartition(".")[2] for field in varied_fields(requests[-1:])}
    for test in (test for test in catalogue.tests if test.role == "trigger" and fault.status):
        source = Path(test.target.partition("::")[0]).read_text("utf-8")
        for symptom in catalogue.bugs[str(test.case)].symptoms:
            if symptom.matches(fault) and (fields or symptom.is_precise) and all(f in source for f in fields):
                yield test.test


def asks_the_same(trigger: Scenario, found: Scenario) -> bool:
    """Return whether their flags are equal, and the request that failed in each varies the same fields."""
    blamed = [step for step in trigger.steps if isinstance(step, Request) and step.blamed]
    last = [step for step in found.steps[-1:] if isinstance(step, Request)]
    same_fields = varied_fields(blamed) ^ varied_fields(last) <= _INCIDENTAL
    return same_fields and [launch.flags for launch in trigger.engines.values()] == [found.launch.flags]
