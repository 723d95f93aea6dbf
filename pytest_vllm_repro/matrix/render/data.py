"""The matrix as JSON, one list item to a line."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_vllm_repro.matrix.answers import BuildSummary, Gap, History, MatrixReport, Section
from pytest_vllm_repro.matrix.baseline import Change
from pytest_vllm_repro.matrix.matrix import HardwareTable, Matrix, PooledOutcome, Row, State
from pytest_vllm_repro.records.record import is_simulated_label

Json = dict[str, Any]


def render_json(report: MatrixReport) -> str:
    matrix = report.matrix
    lists: dict[str, Iterable[object]] = {
        "builds": (column.label for column in matrix.columns),
        "rows": (_row(matrix, row) for row in matrix.rows),
        "hardware": map(_hardware, report.sections),
        "bugs": (
            _history(section.table, history)
            for section in report.sections
            for history in section.histories.values()
        ),
        "cells": (cell for table in matrix.tables for cell in _cells(matrix, table)),
    }
    if report.changes is not None:
        lists["changes"] = map(_change, report.changes)
    fields = [f'"format": 1, "records": {matrix.pool.records}, "runs": {matrix.pool.runs}']
    for name, items in lists.items():
        listed = ",\n".join(map(json.dumps, items))
        fields.append(f'"{name}": [\n{listed}\n]')
    return "{" + ",\n".join(fields) + "}\n"


def _row(matrix: Matrix, row: Row) -> Json:
    bug = matrix.pool.bugs.get(row.id) if row.kind == "bug" else None
    return {
        "case": row.id,
        "kind": row.kind,
        "title": bug and bug.get("title"),
        "url": bug and bug.get("url"),
    }


def _hardware(section: Section) -> Json:
    table = section.table
    return {
        "label": table.hardware,
        "simulated": table.simulated,
        "devices": [
            {"name": name, "count": number, "driver": driver, "cuda": cuda}
            for name, number, driver, cuda in table.devices
        ],
        "builds": [
            {"label": column.label, "kind": build.kind, "id": build.id, "spec": build.spec}
            | {"version": build.version, "commit": build.commit}
            for column, build in table.builds.items()
        ],
        "newest_clean": _standing(section.choice.safe),
        "nearest": _standing(section.choice.nearest),
    }


def _standing(standing: BuildSummary | None) -> Json | None:
    if standing is None:
        return None
    return {
        "build": standing.column.label,
        "clean": standing.clean,
        "unproven": standing.unproven,
        "doubtful": standing.doubtful,
        "obstacles": list(map(_gap, standing.obstacles)),
        "untested": list(map(_gap, standing.untested)),
    }


def _gap(gap: Gap) -> Json:
    found = _outcome(gap.outcome) if gap.outcome else {"test": gap.test.name, "state": State.NOT_RUN}
    return {"case": gap.test.case} | found


def _history(table: HardwareTable, history: History) -> Json:
    spans = [
        {
            "first_bad": span.first_bad.label,
            "last_bad": span.last_bad.label,
            "first_fixed": span.first_fixed and span.first_fixed.label,
            "doubtful": span.doubtful,
            "stale": span.stale,
        }
        for span in history.spans
    ]
    return {
        "case": history.row.id,
        "hardware": table.hardware,
        "simulated": table.simulated,
        "first_bad": spans[0]["first_bad"] if spans else None,
        # A fix that did not last is no answer to "which build is rid of it?".
        "first_fixed": spans[-1]["first_fixed"] if spans else None,
        "spans": spans,
        "workarounds": [
            {
                "test": workaround.test.name,
                "advice": workaround.advice,
                "held": [column.label for column in workaround.held],
                "did_not_hold": [column.label for column in workaround.broke],
                "stale": workaround.stale,
            }
            for workaround in history.workarounds
        ],
    }


def _cells(matrix: Matrix, table: HardwareTable) -> Iterator[Json]:
    for row, cells in table.cells.items():
        for column, cell in cells.items():
            yield {
                "case": row.id,
                "build": column.label,
                "hardware": table.hardware,
                "simulated": table.simulated,
                "state": cell.state,
                "verdict": cell.verdict,
                "hits": cell.hits,
                "trials": cell.trials,
                "stale": cell.stale,
                "doubtful": cell.doubtful,
                "tests": list(map(_outcome, table.outcomes_of(matrix.rows[row], column))),
            }


def _outcome(outcome: PooledOutcome) -> Json:
    result, sample = outcome.result, outcome.result.sample
    return {
        "test": result.test.name,
        "role": result.test.role,
        "state": outcome.state,
        "hits": result.hits,
        "trials": result.trials,
        "stale": outcome.stale,
        "why": sample.why or None,
        "masked_by": sample.masked_by,
        "started": sample.started,
        "evidence": sample.evidence and f"{sample.folder.name}/{sample.evidence}",
    } | ({"unrun_kernels": sample.unrun_kernels} if sample.unrun_kernels else {})


def _change(change: Change) -> Json:
    return {
        "case": change.row.id,
        "hardware": change.hardware,
        "simulated": is_simulated_label(change.hardware),
        "old_build": change.old_build,
        "new_build": change.new_build,
        "old": change.old.state if change.old else State.NOT_RUN,
        "new": change.new.state if change.new else State.NOT_RUN,
        "regression": change.regression,
    }
