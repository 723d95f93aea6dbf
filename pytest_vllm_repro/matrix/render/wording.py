"""The words that all formats share. They are plain text: each renderer escapes them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pytest_vllm_repro.matrix.answers import (
    BuildChoice,
    BuildSummary,
    Gap,
    History,
    MatrixReport,
    Span,
    Workaround,
)
from pytest_vllm_repro.matrix.baseline import Change
from pytest_vllm_repro.matrix.columns import Column, day
from pytest_vllm_repro.matrix.matrix import Cell, Matrix, PooledOutcome, State
from pytest_vllm_repro.matrix.pooling import Devices
from pytest_vllm_repro.support.text import count, one_line

MEANINGS = {
    State.REPRODUCED: "the bug's symptom appeared (hits/trials)",
    State.FAILED: "it failed in some other way",
    State.FIXED: "clean, and the same trigger reproduced on an earlier build here",
    State.CLEAN: "it passed, and the engine still generated afterwards",
    State.UNPROVEN: "clean, trigger unproven here",
    State.BLOCKED: "no fair trial was possible",
    State.SKIPPED: "hardware or a feature was missing",
    State.NOT_RUN: "never run",
}
STALE = "result of an earlier version of the test"
DOUBTFUL = "the bug is flaky, and so few trials could have missed it"
SIMULATED = "on a simulated card; it does not show what a real card does"
CONFIRM = "Confirm it on a real card."

_IN_SIMULATION = " in simulation"
_LONGEST_REASON = 140
_MOST_LISTED = 10


def summary(matrix: Matrix, *, with_runs: bool = True) -> str:
    pool = matrix.pool
    latest = f", the latest on {day(pool.latest)}" if pool.latest else ""
    return count(pool.records, "result") + f" from {count(pool.runs, 'run')}" * with_runs + latest


def tally(state: State, hits: int, trials: int, runs: int) -> str:
    if not trials:
        return ""
    if state is State.CLEAN:
        return f"{trials}/{trials}"
    return f"{min(max(hits, runs), trials) if state is State.FAILED else hits}/{trials}"


def cell_text(cell: Cell | None) -> str:
    if cell is None:
        return State.NOT_RUN.value
    counted = tally(cell.state, cell.hits, cell.trials, cell.runs)
    return f"{cell.state}{'?' * cell.doubtful} {counted}".rstrip() + "*" * cell.stale


def legend(report: MatrixReport) -> list[tuple[str, str]]:
    """Return the signs that occur, with their meanings."""
    states, stale, doubtful = set(), False, False
    for table in report.matrix.tables:
        for cells in table.cells.values():
            if len(cells) < len(table.builds):
                states.add(State.NOT_RUN)
            for cell in cells.values():
                states.add(cell.state)
                stale |= cell.stale
                doubtful |= cell.doubtful
    entries = [(state.value, meaning) for state, meaning in MEANINGS.items() if state in states]
    entries += [("simulated", SIMULATED)] * any(table.simulated for table in report.matrix.tables)
    return entries + [("?", DOUBTFUL)] * doubtful + [("*", STALE)] * stale


def devices_text(devices: Devices) -> str:
    what = devices.name
    if devices.number:
        what = f"{devices.number} x {what}" if what else count(devices.number, "device")
    parts = (what, devices.driver and f"driver {devices.driver}", devices.cuda and f"CUDA {devices.cuda}")
    return one_line(", ".join(filter(None, parts)))


def hardware_text(used: Sequence[Devices]) -> str:
    """Return one entry for each kind of machine, with the most devices that a test had."""
    most = {devices._replace(number=None): devices for devices in sorted(used, key=lambda d: d.number or 0)}
    return "; ".join(devices_text(devices) for devices in most.values() if devices.name or devices.driver)


def why(outcome: PooledOutcome) -> str:
    sample = outcome.result.sample
    masked = f"masked by {sample.masked_by}" if sample.masked_by else ""
    return one_line("; ".join(filter(None, (masked, sample.why[:1000]))), _LONGEST_REASON)


def report_text(url: str) -> str:
    if found := re.search(r"/(issues|pull|t/[^/]+)/(\d+)(?:$|[/#?])", url):
        kind = {"issues": "Issue", "pull": "Pull request"}.get(found[1], "Forum thread")
        return f"{kind} #{found[2]}"
    if re.search(r"/(?:blob|tree)/", url):
        return "No report: this links to the source"
    return "Report" if url else "No public report"


def spans_text(history: History) -> str:
    if not history.tried:
        return "no fair trial here"
    spans = "; back again: ".join(map(_span_text, history.spans)) or "never reproduced here"
    return f"in simulation only: {spans}" if history.simulated else spans


def _span_text(span: Span) -> str:
    if span.first_fixed:
        end = f"first fixed {span.first_fixed.label}" + " (too few trials to be sure)" * span.doubtful
    else:
        end = "no fix measured"
    last = f", last bad {span.last_bad.label}" if span.last_bad != span.first_bad else ""
    first = span.first_bad.label + " or earlier" * span.may_be_older
    return f"first bad {first}{last}, {end}" + f" ({STALE})" * span.stale


def workaround_text(workaround: Workaround) -> str:
    results = [
        f"{words}{_IN_SIMULATION * workaround.simulated} on {_labels(columns)}"
        for words, columns in (("held", workaround.held), ("did not hold", workaround.broke))
        if columns
    ]
    result = "; ".join(results) or "not tried on a bad build"
    advice = one_line(workaround.advice or workaround.test.name)
    return result + f" ({STALE})" * workaround.stale + f": {advice}"


def _labels(columns: Sequence[Column]) -> str:
    if len(columns) > 4:
        return f"{len(columns)} builds from {columns[0].label} to {columns[-1].label}"
    return ", ".join(column.label for column in columns)


class Listing(NamedTuple):
    heading: str
    entries: list[str]

    def shortened(self) -> list[str]:
        extra = len(self.entries) - _MOST_LISTED
        return self.entries if extra <= 1 else [*self.entries[:_MOST_LISTED], f"and {extra} more"]


def choice_text(choice: BuildChoice) -> str:
    where = _IN_SIMULATION * choice.simulated
    if choice.safe:
        confirm = f". {CONFIRM}" * choice.simulated
        return f"Newest clean build{where}: {choice.safe.column.label} ({clean_text(choice.safe)}){confirm}"
    if choice.nearest:
        return f"No build qualifies as clean{where}. Nearest: {choice.nearest.column.label}"
    return "No build qualifies as clean: no test had a fair trial here"


def clean_text(standing: BuildSummary) -> str:
    unproven = f", {standing.unproven} of them unproven here" if standing.unproven else ""
    doubtful = f", {standing.doubtful} flaky with too few trials" if standing.doubtful else ""
    return f"{count(standing.clean, 'test')} clean{unproven}{doubtful}"


def choice_listings(choice: BuildChoice) -> list[Listing]:
    found: list[tuple[str, list[Gap]]] = []
    if choice.safe:
        found.append((f"Untested on {choice.safe.column.label}", choice.safe.untested))
    if choice.safe and choice.nearest:
        heading = f"{choice.nearest.column.label} is newer and nothing failed on it, but it lacks"
        found.append((heading, choice.nearest.obstacles))
    elif choice.nearest:
        found.append((f"In the way on {choice.nearest.column.label}", choice.nearest.obstacles))
        found.append((f"Untested on {choice.nearest.column.label}", choice.nearest.untested))
    return [Listing(heading, list(map(gap_text, gaps))) for heading, gaps in found if gaps]


def gap_text(gap: Gap) -> str:
    test, outcome = gap
    name = one_line(f"{test.case} ({test.name})" if test.case else test.name)
    if outcome is None:
        return f"{name}: not run"
    verdict = outcome.result.verdict + f" ({STALE})" * outcome.stale
    return ": ".join(filter(None, (name, verdict, why(outcome))))


def changes_heading(report: MatrixReport) -> str:
    if not report.changes:
        return "No changes since the baseline"
    changes, regressions = count(len(report.changes), "change"), count(len(report.regressions), "regression")
    return f"{changes} since the baseline, {regressions}"


def change_text(change: Change) -> str:
    builds = " -> ".join(dict.fromkeys(filter(None, (change.old_build, change.new_build))))
    reason = why(change.new.lead) if change.new and change.regression else ""
    return (
        ("REGRESSION " if change.regression else "")
        + f"{one_line(change.row.id)} on {builds}, {one_line(change.hardware)}: "
        + f"{cell_text(change.old)} -> {cell_text(change.new)}"
        + (f" ({reason})" if reason else "")
    )
