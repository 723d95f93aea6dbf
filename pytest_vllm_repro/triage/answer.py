"""Triage's answer for the logs that it was given."""

from collections.abc import Sequence
from typing import Any

from pytest_vllm_repro.support.text import printable
from pytest_vllm_repro.triage.inputs import Log
from pytest_vllm_repro.triage.known_bugs import known_bugs
from pytest_vllm_repro.triage.matches import find_matches
from pytest_vllm_repro.triage.report import report_json, report_text


class TriageAnswer:
    def __init__(self, logs: list[Log], cases: Sequence[str] = (), named: str | None = None) -> None:
        """`named` is how the user named the input, for the command that reproduces it."""
        self._named = named
        readings = [log.reading for log in logs if not log.reading.rejected]
        can_match = cases or any(
            reading.cause or reading.survived or reading.unreachable_side for reading in readings
        )
        known = known_bugs(cases) if can_match else []
        self._matched = [(log, find_matches(log.reading, known)) for log in logs]

    def to_json(self) -> dict[str, Any]:
        first, *others = (
            report_json(log, matches, self._named) | ({"log": log.found_at} if log.found_at else {})
            for log, matches in self._matched
        )
        return first | ({"others": others} if "log" in first else {})

    def __str__(self) -> str:
        return "\n\n".join(
            (printable(f"==> {log.found_at} <==\n") if log.found_at else "")
            + report_text(log, matches, self._named)
            for log, matches in self._matched
        )
