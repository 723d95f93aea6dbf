"""The action's steps that merge and render results. The inputs are environment variables."""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from measure import fail, output

from pytest_vllm_repro.matrix.anonymous import without_paths
from pytest_vllm_repro.matrix.answers import make_report
from pytest_vllm_repro.matrix.columns import timestamp
from pytest_vllm_repro.matrix.matrix import build_matrix
from pytest_vllm_repro.matrix.render.data import render_json
from pytest_vllm_repro.matrix.render.html import render_html
from pytest_vllm_repro.matrix.render.markdown import render_markdown
from pytest_vllm_repro.matrix.render.spreadsheet import render_csv
from pytest_vllm_repro.records.store import RESULTS_FILE, read_records
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.text import inert, one_line

HOME = Path(os.environ["RUNNER_TEMP"], "vllm-repro")
HISTORY, SITE = HOME / "history", HOME / "site"
# GitHub drops a summary of more than 1 MiB.
LONGEST_SUMMARY = 1_000_000


def histories() -> Iterator[dict[str, Any]]:
    repository = f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}"
    url: str | None = f"{repository}/actions/artifacts?name=vllm-history&per_page=100"
    while url:
        reply = httpx.get(url, headers={"Authorization": f"Bearer {os.environ['TOKEN']}"}, timeout=60)
        yield from reply.raise_for_status().json()["artifacts"]
        url = reply.links.get("next", {}).get("url")


def is_ours(artifact: dict[str, Any]) -> bool:
    """A pull request from a fork can upload an artifact of any name, from a branch of any name."""
    run = artifact["workflow_run"]
    same_branch = run["head_branch"] == os.environ["GITHUB_REF_NAME"]
    return same_branch and run["head_repository_id"] == run["repository_id"] and not artifact["expired"]


def find() -> None:
    try:
        newest = max(filter(is_ours, histories()), key=lambda artifact: artifact["created_at"], default=None)
    except httpx.HTTPError as error:
        # Going on would replace the history with this one run.
        fail(f"Cannot look for the earlier results: {error}\nThe job needs the permission `actions: read`.")
    print("Found earlier results." if newest else "This branch has no earlier results.")
    output(run=int(newest["workflow_run"]["id"]) if newest else "")


def drop_old_evidence() -> None:
    days = os.environ["EVIDENCE_DAYS"]
    if not days.isdecimal():
        fail(f"The input `evidence-days` must be a whole number, not {days!r}.")
    for results in HISTORY.glob(f"*/{RESULTS_FILE}"):
        started = timestamp(results.parent.name.partition("-")[0])
        if started and started < time.time() - int(days) * 86400:
            for evidence in filter(Path.is_dir, results.parent.iterdir()):
                shutil.rmtree(evidence)


def render() -> None:
    stored = read_records([HISTORY], lambda problem: print(inert(f"warning: {one_line(problem)}")))
    try:
        report = make_report(build_matrix(map(without_paths, stored)))
    except BadInput as error:
        fail(str(error) if HISTORY.exists() else "No job uploaded results, and there are no earlier ones.")
    SITE.mkdir(exist_ok=True)
    (SITE / "index.html").write_bytes(
        render_html(report, title=os.environ["TITLE"], private_paths=True).encode()
    )
    (SITE / "matrix.json").write_bytes(render_json(report).encode())
    (SITE / "matrix.csv").write_bytes(render_csv(report).encode())
    drop_old_evidence()
    write_summary(render_markdown(report))


def summarise() -> None:
    # A job without results has failed already, and has said why.
    with contextlib.suppress(BadInput):
        stored = read_records([Path(os.environ["RESULTS"])], lambda problem: None)
        write_summary(render_markdown(make_report(build_matrix(map(without_paths, stored)))))


def write_summary(markdown: str) -> None:
    text = markdown.encode()
    if len(text) > LONGEST_SUMMARY:
        text = text[:LONGEST_SUMMARY].rpartition(b"\n")[0] + b"\n\nThe rest is too long to show.\n"
    with open(os.environ["GITHUB_STEP_SUMMARY"], "ab") as summary:
        summary.write(text)


if __name__ == "__main__":
    {"find": find, "render": render, "summarise": summarise}[sys.argv[1]]()
