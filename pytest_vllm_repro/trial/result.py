"""What a finished trial leaves behind. Callers read it, and nothing changes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import cast

from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.simulator.covers import Covers
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.support.text import shorten
from pytest_vllm_repro.support.times import iso
from pytest_vllm_repro.verdict.expectation import Outcome
from pytest_vllm_repro.verdict.judge import Judgement, Verdict, precedence


@dataclass(frozen=True, eq=False)
class Result:
    judgement: Judgement
    outcome: Outcome
    """How the verdict counts on this build."""
    covers: Covers
    record: Record
    evidence: Path | None
    trial_id: int
    """The `id` of the trial that decided."""
    notes: tuple[str, ...]
    """The record's notes that are about this trial, and not about its build or host."""
    ends_trials: bool
    """Whether another trial would give the same for certain."""
    needs_cold_retry: bool
    requests: tuple[int, ...]
    """A hash of each request that the test sent."""

    def with_notes(self, *notes: str) -> "Result":
        added = tuple(map(redact, notes))
        record = self.record | {"notes": list(dict.fromkeys([*self.record.get("notes", ()), *added]))}
        return replace(self, record=record, notes=(*self.notes, *added))


def combine(results: Sequence[Result], started: datetime) -> Result:
    """Return one result for all the trials of a test. The verdict that comes first in precedence decides."""
    deciding = min(results, key=lambda result: precedence(result.judgement.verdict))
    notes: list[str] = []
    for number, result in enumerate(results, 1):
        notes += result.notes
        verdict, reason = result.judgement.verdict, result.judgement.reason
        if result is not deciding and verdict in (Verdict.BLOCKED, Verdict.FAILED):
            notes.append(shorten(redact(f"trial {number}: {verdict}: {reason}"), 300))
    totals = {
        "hits": sum(result.record["hits"] for result in results),
        "trials": sum(result.record["trials"] for result in results),
        "started": iso(started),
        "seconds": round((datetime.now(UTC) - started).total_seconds(), 2),
    }
    return replace(deciding, record=cast(Record, deciding.record | totals)).with_notes(*notes)
