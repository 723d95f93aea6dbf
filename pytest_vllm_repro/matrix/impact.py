"""What a bug does to a server."""

from collections.abc import Iterable
from enum import StrEnum

from pytest_vllm_repro.verdict.faults import FaultKind
from pytest_vllm_repro.verdict.symptoms import Symptom

IN_SCRIPT = "script"
"""Stands for the phase where a script's own check raised, and not vLLM."""


class Impact(StrEnum):
    """The worst comes first."""

    KILLS = "kills the engine"
    HANGS = "hangs"
    STOPS_START = "stops the start"
    CRASHES = "crashes"
    """No run has shown when."""
    WRONG = "gives a wrong answer"
    DEGRADES = "leaks or slows down"
    FAILS_REQUEST = "fails one request"
    UNKNOWN = ""

    @property
    def rank(self) -> int:
        return list(Impact).index(self)


_OF_KIND = {
    FaultKind.HANG: Impact.HANGS,
    FaultKind.HTTP: Impact.FAILS_REQUEST,
    FaultKind.LEAK: Impact.DEGRADES,
    FaultKind.SLOW: Impact.DEGRADES,
}


def impact_of(symptoms: Iterable[Symptom], phases: set[str | None]) -> Impact:
    """`phases` are those in which the bug was reproduced, or IN_SCRIPT."""
    if phases == {IN_SCRIPT}:
        return Impact.WRONG
    crash = (
        Impact.KILLS if "serving" in phases else Impact.STOPS_START if "start" in phases else Impact.CRASHES
    )
    impacts = (
        (_OF_KIND | {FaultKind.CRASH: crash}).get(symptom.fault_kind, Impact.WRONG) for symptom in symptoms
    )
    return min(impacts, key=lambda impact: impact.rank, default=Impact.UNKNOWN)
