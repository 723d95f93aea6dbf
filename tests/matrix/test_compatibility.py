"""`format_1/` holds two runs and their matrix, as the release at commit 6f06c43 wrote them."""

import json
from pathlib import Path

from pytest_vllm_repro.matrix.answers import make_report
from pytest_vllm_repro.matrix.matrix import build_matrix
from pytest_vllm_repro.matrix.render.data import render_json
from pytest_vllm_repro.records.store import read_records

STORED = Path(__file__).with_name("format_1")


def known_then(now, then):
    """`now` without the fields that later releases have added."""
    if isinstance(then, dict) and isinstance(now, dict):
        return {name: known_then(now[name], value) for name, value in then.items()}
    if isinstance(then, list) and isinstance(now, list):
        return [known_then(*pair) for pair in zip(now, then, strict=True)]
    return now


def test_stored_results_open_whole_and_give_the_same_matrix():
    warnings = []
    stored = list(read_records([STORED], warnings.append))
    lines = [line for run in sorted(STORED.glob("*/results.jsonl")) for line in run.read_text().splitlines()]
    assert ([entry.record for entry in stored], warnings) == (list(map(json.loads, lines)), [])
    then = json.loads((STORED / "matrix.json").read_text())
    now = json.loads(render_json(make_report(build_matrix(stored))))
    assert known_then(now, then) == then
