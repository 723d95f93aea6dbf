"""Which known cases a reading fits. The version rules none out: nightlies lie outside every range."""

from dataclasses import dataclass, replace

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from pytest_vllm_repro.logs.reader import Reading
from pytest_vllm_repro.triage.known_bugs import KnownBug
from pytest_vllm_repro.verdict.bug import Bug
from pytest_vllm_repro.verdict.describing import GPU_FAULT


@dataclass(frozen=True)
class Match:
    bug: Bug
    doubt: str | None
    """Why the match is only possible."""
    explanation: str
    workarounds: tuple[str, ...]

    @property
    def sure(self) -> bool:
        return self.doubt is None

    @property
    def fixed_in(self) -> str | None:
        """The release at which the last affected range ends, if every range has an end."""
        ends = []
        for affected in self.bug.affects:
            bounds = [Version(clause.version) for clause in SpecifierSet(affected) if clause.operator == "<"]
            if not bounds:
                return None
            ends.append(min(bounds))
        return f"{max(ends).major}.{max(ends).minor}.{max(ends).micro}" if ends else None

    def is_fixed_in(self, version: str | None) -> bool:
        try:
            return Version(version or "") >= Version(self.fixed_in or "")
        except InvalidVersion:
            return False


def find_matches(reading: Reading, known: list[KnownBug]) -> list[Match]:
    """Return the sure matches, or else the possible ones."""
    matches = []
    for entry in known:
        doubts = [
            doubt for symptom in entry.bug.symptoms if (doubt := symptom.doubt_about(reading)) is not None
        ]
        if doubts:
            doubt = min(doubts, key=len) or None
            match = Match(entry.bug, doubt, entry.explanation, tuple(entry.workarounds))
            if match.sure and match.is_fixed_in(reading.version) and GPU_FAULT.search(str(reading.cause)):
                match = replace(
                    match, doubt=f"{reading.version} has the fix, and many bugs end in this fault"
                )
            matches.append(match)
    return sorted([match for match in matches if match.sure] or matches, key=lambda match: match.bug.id)
