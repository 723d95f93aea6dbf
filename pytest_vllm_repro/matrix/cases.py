"""What the cases themselves say: their explanations, their symptoms and their claims."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from packaging.specifiers import SpecifierSet

from pytest_vllm_repro.catalogue.pytest_runs import Catalogue
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.matrix.columns import MatrixBuild
from pytest_vllm_repro.matrix.pooling import ResultPool, Test
from pytest_vllm_repro.records.record import BugRecord, short_name
from pytest_vllm_repro.records.store import Stored
from pytest_vllm_repro.support.text import is_specifier
from pytest_vllm_repro.verdict.bug import bug_record, in_releases
from pytest_vllm_repro.verdict.same_failure import cause_in
from pytest_vllm_repro.verdict.symptoms import Crash, Symptom, symptom_from_json


def only_of(known: Catalogue, stored: Iterable[Stored]) -> Iterator[Stored]:
    tests = {(test.test, test.role, test.case) for test in known.tests}
    for described in stored:
        if (
            short_name(described.record["test"]),
            described.record["role"],
            described.record["case"],
        ) in tests:
            yield described


def describe_cases(pool: ResultPool, known: Catalogue) -> dict[Test, Requirement]:
    """Put today's tests in place of what the records say about them, and return what each needs."""
    pool.bugs |= {id: bug_record(bug, known.docs[id]) for id, bug in known.bugs.items()}
    for test in known.tests:
        pool.digests[test.test] = test.digest
        if test.advice:
            pool.advice[test.test] = test.advice
    recorded = {short_name(result.test.name) for result in pool.results if "/" in result.test.name}
    return {
        Test(test.test, test.role, test.case): test.needs for test in known.tests if test.test not in recorded
    }


def is_for_other_hardware(tests: Iterable[Test], needs: Mapping[Test, Requirement], hardware: str) -> bool:
    wanted = [needs.get(test) for test in tests if test.role in ("trigger", "plain")]
    return bool(wanted) and all(test and _rules_out(test, hardware) for test in wanted)


def _rules_out(needs: Requirement, hardware: str) -> bool:
    """Return whether a label rules the test out, by CPU or GPU, or by an NVIDIA card's capability."""
    if hardware == "cpu":
        return not needs.runs_on_cpu
    card = re.search(r"\(sm_(\d+)(\d)\b", hardware)
    return needs.count == 0 or bool(
        card and f"{card[1]}.{card[2]}" not in SpecifierSet(needs.capability or "")
    )


def symptoms_of(bug: BugRecord | None) -> list[Symptom]:
    """Return the bug's symptoms, without those that this release does not know."""
    symptoms = []
    for described in bug.get("symptoms", ()) if bug else ():
        with suppress(LookupError, TypeError, ValueError):
            symptoms.append(symptom_from_json(described))
    return symptoms


def name_masks(pool: ResultPool) -> None:
    """Name the bug behind each masked failure. A run knows only the bugs that it collected."""
    crashes = [
        (case, symptom)
        for case, bug in sorted(pool.bugs.items())
        for symptom in symptoms_of(bug)
        if isinstance(symptom, Crash)
    ]
    for result in pool.results:
        if found := result.sample.unexplained:
            cause = cause_in(found)
            masks = (
                case for case, symptom in crashes if case != result.test.case and symptom.matches_cause(cause)
            )
            result.sample = result.sample._replace(masked_by=next(masks, None))


def claimed_ranges(bug: BugRecord | None) -> list[str]:
    return list(filter(is_specifier, bug.get("affects", ()))) if bug else []


def claims(ranges: list[str], build: MatrixBuild) -> bool | None:
    """Return whether `affects` includes the build. None if it says nothing about it."""
    return in_releases(build.number, ranges) if ranges and build.kind == "release" and build.number else None
