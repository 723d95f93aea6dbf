"""A known bug: how to recognise it, and which releases have it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from pytest_vllm_repro.records.record import BugRecord
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.text import is_specifier
from pytest_vllm_repro.verdict.faults import Fault
from pytest_vllm_repro.verdict.symptoms import (
    HttpError,
    Symptom,
    WrongAnswer,
    symptom_from_json,
    symptom_types,
)

__tracebackhide__ = True

Releases = str | Sequence[str]


@dataclass(frozen=True, init=False)
class Bug:
    """A known bug. Any one symptom may match. `affects` holds PEP 440 specifiers, or nothing is expected."""

    id: str
    title: str
    url: str
    """The report's address. It is empty for a bug that has no public report."""
    symptoms: tuple[Symptom, ...]
    affects: tuple[str, ...]
    flaky: bool

    def __init__(
        self,
        *,
        id: str,
        title: str,
        url: str | None = None,
        symptom: Symptom | Sequence[Symptom],
        affects: Releases | None = None,
        flaky: bool = False,
    ) -> None:
        if not (isinstance(id, str) and re.fullmatch(r"[A-Za-z0-9][\w.-]*", id, re.ASCII)):
            raise BadInput(f"Bug(id={id!r}): use letters, digits and dashes, as in 'ray-pp-layer-keyerror'")
        if not (isinstance(title, str) and title.strip() and isinstance(url, str | None)):
            raise BadInput(
                f"Bug {id}: title is one line that says what goes wrong, and url the report's address"
            )
        symptoms = tuple(symptom) if isinstance(symptom, list | tuple) else (symptom,)
        if not symptoms or not all(isinstance(given, Symptom) for given in symptoms):
            raise BadInput(
                f"Bug {id}: symptom={symptom!r} is not a symptom; give "
                f"{', '.join(f'{name}(...)' for name in symptom_types())} or a list of them"
            )
        if not isinstance(flaky, bool):
            raise BadInput(f"Bug {id}: flaky={flaky!r} must be True or False")
        ranges = () if affects is None else parse_releases(affects)
        vars(self).update(id=id, title=title, url=url or "", symptoms=symptoms, affects=ranges, flaky=flaky)

    @property
    def symptom(self) -> Symptom | tuple[Symptom, ...]:
        return self.symptoms[0] if len(self.symptoms) == 1 else self.symptoms

    @property
    def refusals(self) -> list[int]:
        """The 4xx replies that are this bug. Where there is none, a replay takes any 5xx for a failure."""
        return [
            symptom.status
            for symptom in self.symptoms
            if isinstance(symptom, HttpError) and symptom.status < 500
        ]

    @property
    def is_in_answers(self) -> bool:
        """Whether only the test's own code can tell that it showed."""
        return any(isinstance(symptom, WrongAnswer) for symptom in self.symptoms)

    def is_identified_by(self, fault: Fault) -> bool:
        """Return whether the fault shows this bug even in a test that was written for another."""
        return any(symptom.identifies_bug and symptom.matches(fault) for symptom in self.symptoms)


def bug_to_json(bug: Bug) -> dict[str, Any]:
    return {**vars(bug), "symptoms": [symptom.to_json() for symptom in bug.symptoms]}


def bug_record(bug: Bug, explanation: str) -> BugRecord:
    return {
        "title": bug.title,
        "url": bug.url,
        "flaky": bug.flaky,
        "affects": list(bug.affects),
        "symptoms": [symptom.to_json() for symptom in bug.symptoms],
        "explanation": explanation.strip(),
    }


def bug_from_json(data: dict[str, Any]) -> Bug:
    symptoms = [symptom_from_json(symptom) for symptom in data["symptoms"]]
    same = {name: data[name] for name in ("id", "title", "url", "flaky")}
    return Bug(**same, symptom=symptoms, affects=data["affects"] or None)


def parse_releases(releases: Releases) -> tuple[str, ...]:
    ranges = tuple(releases) if isinstance(releases, list | tuple) else (releases,)
    if not ranges or not all(map(is_specifier, ranges)):
        raise BadInput(
            f"{releases!r} is not a range of releases; give a PEP 440 specifier such as '>=0.11.1,<0.21' "
            "or '==0.19.0', or a list of them"
        )
    return tuple(map(str, ranges))


def in_releases(release: Version, ranges: Sequence[str]) -> bool:
    return any(SpecifierSet(specifier).contains(release, prereleases=True) for specifier in ranges)
