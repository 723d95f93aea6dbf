"""What the page's script draws from. `page/model.js` reads it."""

import heapq
import math
import os
import shlex
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.catalogue.features import RULES
from pytest_vllm_repro.matrix.anonymous import hide_paths
from pytest_vllm_repro.matrix.answers import MatrixReport, Section
from pytest_vllm_repro.matrix.cases import claimed_ranges, claims, symptoms_of
from pytest_vllm_repro.matrix.columns import Column, MatrixBuild
from pytest_vllm_repro.matrix.excerpts import cause_line, find_log, read_excerpt
from pytest_vllm_repro.matrix.matrix import Matrix, PooledOutcome, Row, State
from pytest_vllm_repro.matrix.moves import best_build, weigh_builds
from pytest_vllm_repro.matrix.pooling import Devices, PooledResult
from pytest_vllm_repro.matrix.render import wording
from pytest_vllm_repro.matrix.render.moves import (
    CLAIMED,
    EFFECT_HEADINGS,
    NO_TRIAL,
    THIN,
    TOO_FEW,
    UNKNOWN_BUGS,
)
from pytest_vllm_repro.support.command_line import SHORT_FLAGS
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.support.text import count, one_line, printable, shorten
from pytest_vllm_repro.verdict.judge import precedence

_LOG_BUDGET = 8 * 1024 * 1024
_MOST_LOGS = 4000
_FAULT_EXCERPT = 16 * 1024
_CLEAN_EXCERPT = 2 * 1024
_LONGEST_TEXT = 4000
_TRIES_PER_HIT = 3  # A flaky bug then shows at least 19 times in 20.
_STATES = {state: index for index, state in enumerate(State)}

Json = dict[str, Any]


def page_data(report: MatrixReport, folder: Path | None, private_paths: bool) -> Json:
    matrix = report.matrix
    packer = _Packer(matrix, _logs(matrix, folder, private_paths))
    tables = [packer.table(section) for section in report.sections]
    return {
        "states": [{"name": state, "meaning": wording.MEANINGS[state]} for state in State],
        "marks": {"stale": wording.STALE, "doubtful": wording.DOUBTFUL},
        "effects": EFFECT_HEADINGS,
        "words": {
            "claimed": CLAIMED,
            "thin": THIN,
            "noTrial": NO_TRIAL,
            "tooFew": TOO_FEW,
            "unknownBugs": UNKNOWN_BUGS,
            "confirm": wording.CONFIRM,
        },
        "columns": [{"label": column.label, "kind": column.kind} for column in matrix.columns],
        "rows": [_row(matrix, row) for row in matrix.rows],
        "rules": RULES,
        "shortFlags": SHORT_FLAGS,
        "boards": tables,
        "texts": packer.texts,
    }


def _row(matrix: Matrix, row: Row) -> Json:
    bug = matrix.pool.bugs.get(row.id) if row.kind == "bug" else None
    url = (bug and bug.get("url")) or ""
    url = url if url.startswith(("https://", "http://")) else ""
    ranges, needs = claimed_ranges(bug), matrix.needs.get(row.id)
    return {
        "id": one_line(row.id),
        "kind": row.kind,
        "title": one_line((bug and bug.get("title")) or ""),
        "url": url,
        "report": wording.report_text(url) if bug else "",
        "explanation": printable(shorten((bug and bug.get("explanation")) or "", _LONGEST_TEXT)),
        "affects": one_line(" or ".join(ranges)),
        "claimed": [column.order for column in matrix.columns if claims(ranges, matrix.builds[column])],
        "features": sorted(needs.features) if needs else [],
        "needs": one_line(str(needs or "")),
        "impact": matrix.impacts[row],
        "rank": matrix.impacts[row].rank,
        "onAnyCard": row in matrix.on_any_card,
        "symptoms": [symptom.to_json() for symptom in symptoms_of(bug)],
        "tests": [
            {
                "name": one_line(test.name),
                "role": test.role,
                "command": _run_command(matrix.pool.sources.get(test.name, test.name)),
                "advice": one_line(matrix.pool.advice.get(test.name, "")),
            }
            for test in matrix.rows[row]
        ],
    }


def _run_command(test: str) -> str:
    """Return the command that runs a test. The page adds the options that name a build and a card."""
    return shlex.join(["vllm-repro", "run", "./" * test.startswith("-") + one_line(test)])


def _build_option(build: MatrixBuild) -> str:
    """Return the spec that still means this build, since `nightly` has moved on."""
    spec = (build.kind == "nightly" and build.commit) or build.spec
    return "" if spec == parse_spec(None).label else shlex.quote(f"--vllm={one_line(spec)}")


def _trial_options(result: PooledResult) -> str:
    options = [f"--vllm-simulate={one_line(result.sample.card)}"] if result.sample.card else []
    if 0 < result.hits < result.trials:
        options.append(f"--vllm-trials={math.ceil(_TRIES_PER_HIT * result.trials / result.hits)}")
    return shlex.join(options)


def _fault_weight(verdict: str) -> int:
    return 0 if verdict == "clean" else precedence("skipped") - precedence(verdict)


def _logs(matrix: Matrix, folder: Path | None, private_paths: bool) -> dict[int, list[str]]:
    """Map each outcome's `id` to an excerpt and a link. Faults on the newest builds come first."""
    wishes = [
        (_fault_weight(outcome.result.verdict), column.order, outcome)
        for table in matrix.tables
        for outcomes in table.outcomes.values()
        for column, outcome in outcomes.items()
        if (outcome.result.sample.evidence or outcome.result.sample.excerpt)
        and outcome.state is not State.SKIPPED
    ]
    logs, budget = {}, _LOG_BUDGET
    for fault, _, outcome in heapq.nlargest(_MOST_LOGS, wishes, key=lambda wish: wish[:2]):
        if budget <= 0:
            break
        sample = outcome.result.sample
        if sample.excerpt:
            text = printable(shorten(redact(sample.excerpt), _FAULT_EXCERPT))
            budget -= len(text)
            logs[id(outcome)] = [text, ""]
        elif log := find_log(sample.folder, sample.evidence, sample.log):
            needle = cause_line(sample.why)
            text = read_excerpt(log, needle, _FAULT_EXCERPT if fault else _CLEAN_EXCERPT) or ""
            budget -= len(text)
            link = quote(os.fsencode(os.path.relpath(log, folder))) if folder and not private_paths else ""
            logs[id(outcome)] = [hide_paths(text) if private_paths else text, link]
    return logs


class _Packer:
    """Cells and outcomes are lists, and repeated texts are indexes, or a large page would be huge."""

    def __init__(self, matrix: Matrix, logs: dict[int, list[str]]) -> None:
        self.matrix = matrix
        self.logs = logs
        self.texts = [""]
        self.indexes: dict[object, int] = {None: 0, "": 0, (): 0}

    def table(self, section: Section) -> Json:
        table = section.table
        weights = weigh_builds(self.matrix, table)
        best = {start: best_build(weights, start) for start in (None, *self.matrix.columns)}
        return {
            "label": one_line(table.hardware),
            "devices": wording.hardware_text(table.devices),
            "simulated": table.simulated,
            "safe": wording.choice_text(section.choice) if section.choice.safe else "",
            "best": {start.order if start else "": found.order for start, found in best.items() if found},
            "builds": {
                column.order: [
                    *(one_line(text or "") for text in (b.spec, b.version, b.id, b.commit)),
                    _build_option(b),
                ]
                for column, b in table.builds.items()
            },
            "rows": [self._row(section, row) if row in table.cells else None for row in self.matrix.rows],
        }

    def _row(self, section: Section, row: Row) -> Json:
        table, history = section.table, section.histories.get(row)
        workarounds = history.workarounds if history else []
        held = sum(bool(found.held) and not found.broke for found in workarounds)
        return {
            "held": f"{count(held, 'workaround')} held" if held else "",
            "history": wording.spans_text(history) if history else "",
            "workarounds": list(map(wording.workaround_text, workarounds)),
            "cells": {
                column.order: (
                    _STATES[cell.state],
                    wording.tally(cell.state, cell.hits, cell.trials, cell.runs),
                    +cell.stale,
                    +cell.doubtful,
                    self.matrix.rows[row].index(cell.lead.result.test),
                )
                for column, cell in table.cells[row].items()
            },
            "outcomes": [self._outcomes(table.outcomes.get(test, {})) for test in self.matrix.rows[row]],
        }

    def _outcomes(self, outcomes: dict[Column, PooledOutcome]) -> Json:
        return {str(column.order): self._outcome(outcome) for column, outcome in outcomes.items()}

    def _outcome(self, outcome: PooledOutcome) -> tuple[object, ...]:
        result, sample, text = outcome.result, outcome.result.sample, self._text
        return (
            _STATES[outcome.state],
            wording.tally(outcome.state, result.hits, result.trials, result.runs),
            +outcome.stale,
            round(100 * outcome.miss_chance) if outcome.doubtful else 0,
            text(sample.why),
            text(sample.frames),
            text(sample.masked_by),
            text(sample.notes),
            text(sample.command),
            text(sample.devices),
            text(sample.folder.name),
            text(sample.evidence),
            text(sample.unrun_kernels),
            text(_trial_options(result)),
            int(sample.time),
            round(sample.seconds),
            self.logs.get(id(outcome), 0),
        )

    def _text(self, value: str | tuple[str, ...] | Devices | None) -> int:
        index = self.indexes.get(value)
        if index is None:
            index = self.indexes[value] = len(self.texts)
            if isinstance(value, Devices):
                text = wording.devices_text(value)
            else:
                text = value if isinstance(value, str) else "\n".join(value or ())
            self.texts.append(printable(shorten(text, _LONGEST_TEXT)))
        return index
