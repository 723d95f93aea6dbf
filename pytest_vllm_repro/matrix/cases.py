"""What the cases themselves say: their explanations, their symptoms and their claims."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from packaging.specifiers import SpecifierSet

from pytest_vllm_repro.catalogue.pytest_runs import Catalogue
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.logs.cause import Cause, Frame
from pytest_vllm_repro.matrix.columns import MatrixBuild
from pytest_vllm_repro.matrix.pooling import ResultPool, Test
from pytest_vllm_repro.records.record import BugRecord, short_name
from pytest_vllm_repro.records.store import Stored
from pytest_vllm_repro.support.text import is_specifier
from pytest_vllm_repro.verdict.bug import bug_record, in_releases
from pytest_vllm_repro.verdict.symptoms import Crash, Symptom, symptom_from_json


def only_of(known: Catalogue, stored: Iterable[Stored]) -> Iterator[Stored]:
    tests = {(each.test, each.role, each.case) for each in known.tests}
    for each in stored:
        if (short_name(each.record["test"]), each.record["role"], each.record["case"]) in tests:
            yield each


def describe_cases(pool: ResultPool, known: Catalogue) -> dict[Test, Requirement]:
    """Puts today's tests in place of what the records say about them, and returns what each needs."""
    pool.bugs |= {id: bug_record(bug, known.docs[id]) for id, bug in known.bugs.items()}
    for each in known.tests:
        pool.digests[each.test] = each.digest
        if each.advice:
            pool.advice[each.test] = each.advice
    recorded = {short_name(result.test.name) for result in pool.results if "/" in result.test.name}
    return {
        Test(each.test, each.role, each.case): each.needs for each in known.tests if each.test not in recorded
    }


def is_for_other_hardware(tests: Iterable[Test], needs: Mapping[Test, Requirement], hardware: str) -> bool:
    wanted = [needs.get(test) for test in tests if test.role in ("trigger", "plain")]
    return bool(wanted) and all(each and _rules_out(each, hardware) for each in wanted)


def _rules_out(needs: Requirement, hardware: str) -> bool:
    """By what a label tells: CPU or GPU, and an NVIDIA card's capability."""
    if hardware == "cpu":
        return not needs.runs_on_cpu
    card = re.search(r"\(sm_(\d+)(\d)\b", hardware)
    return needs.count == 0 or bool(
        card and f"{card[1]}.{card[2]}" not in SpecifierSet(needs.capability or "")
    )


def symptoms_of(bug: BugRecord | None) -> list[Symptom]:
    """Less those that this release does not know."""
    symptoms = []
    for described in bug.get("symptoms", ()) if bug else ():
        with suppress(LookupError, TypeError, ValueError):
            symptoms.append(symptom_from_json(described))
    return symptoms


def name_masks(pool: ResultPool) -> None:
    """A run knows only the bugs that it collected, and the matrix knows those of all runs."""
    crashes = [
        (case, symptom)
        for case, bug in sorted(pool.bugs.items())
        for symptom in symptoms_of(bug)
        if isinstance(symptom, Crash)
    ]
    for result in pool.results:
        if found := result.sample.unexplained:
            frames = tuple(Frame("", 0, each.rpartition(" in ")[2]) for each in found.get("frames", ()))
            cause = Cause(found["exception"], found["message"], frames)
            masks = (case for case, each in crashes if case != result.test.case and each.matches_cause(cause))
            result.sample = result.sample._replace(masked_by=next(masks, None))


def claimed_ranges(bug: BugRecord | None) -> list[str]:
    return list(filter(is_specifier, bug.get("affects", ()))) if bug else []


def claims(ranges: list[str], build: MatrixBuild) -> bool | None:
    """Whether `affects` includes the build. None if it says nothing about it."""
    return in_releases(build.number, ranges) if ranges and build.kind == "release" and build.number else None
