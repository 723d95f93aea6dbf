import json
from datetime import UTC, datetime

from tests.matrix.made_up import record, write_log, write_run
from tests.workflows.runner import Job


def upload(github, run, name, *records, folder=None, **origin):
    results = github.folder.parent / f"upload-{len(github.artifacts)}"
    folder = results / (folder or f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{results.name}")
    write_run(folder, *records)
    write_log(folder, "e", "the engine's last words")
    github.upload(run, name, results, **origin)


def test_a_report_merges_every_runner_with_this_branchs_own_history(github):
    upload(github, 1, "vllm-history", record(case="superseded"))
    upload(github, 2, "vllm-history", record("reproduced", evidence="e"), folder="20200101T000000Z-old")
    upload(github, 3, "vllm-history", record(case="from-a-fork"), head_repository_id=2)
    upload(github, 4, "vllm-history", record(case="from-a-branch"), head_branch="other")
    upload(github, 5, "vllm-results-a", record("clean", "0.21.0", evidence="e"))
    upload(github, 5, "vllm-results-b", record("clean", "0.21.0", hardware="L4 (sm_89)"))

    job = Job(github, 5, {"mode": "report", "title": "$(touch x) <b>"}).run()

    assert job.failed_steps == [], job.log
    assert "| bug | **reproduced 1/1** | fixed 0/1 |" in job.summary.read_text()
    site, history = github.artifact(5, "vllm-page-1"), github.artifact(5, "vllm-history")
    assert "<h1>$(touch x) &lt;b&gt;</h1>" in (site / "index.html").read_text()
    data = json.loads((site / "matrix.json").read_text())
    assert (data["records"], [row["case"] for row in data["rows"]]) == (3, ["bug"])
    assert len(list(history.glob("*/results.jsonl"))) == 3
    assert len(list(history.glob("*/e"))) == 2
    assert not (history / "20200101T000000Z-old" / "e").exists()


def test_the_history_is_not_replaced_when_it_cannot_be_fetched(github):
    upload(github, 1, "vllm-results-a", record())
    github.status = 403
    job = Job(github, 1, {"mode": "report"}).run()
    assert job.failed_steps == ["Find the earlier results"]
    assert "actions: read" in job.log
    assert [artifact["name"] for artifact in github.artifacts] == ["vllm-results-a"]


def test_a_summary_too_long_for_github_is_cut_and_keeps_the_answers(github):
    upload(github, 1, "vllm-results-a", *(record(case=f"{'long' * 250}-{number}") for number in range(600)))
    summary = Job(github, 1, {"mode": "report"}).run().summary.read_bytes()
    assert len(summary) < 1024 * 1024
    assert b"Newest clean build: 0.19.0" in summary
    assert summary.endswith(b"The rest is too long to show.\n")
