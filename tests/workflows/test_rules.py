"""What keeps self-hosted machines safe, beyond what actionlint and zizmor check."""

import pytest
import yaml

from tests.workflows.runner import ACTION, ROOT

WORKFLOWS = {path.name: yaml.safe_load(path.read_text()) for path in ROOT.glob(".github/workflows/*.yml")}


def self_hosted_jobs(workflow):
    return [job for job in workflow["jobs"].values() if "self-hosted" in job.get("runs-on", "")]


def test_no_fork_can_start_a_self_hosted_job():
    # YAML reads the key `on` as true.
    triggers = {name: set(found[True]) for name, found in WORKFLOWS.items() if self_hosted_jobs(found)}
    assert triggers == {
        "gpu-matrix.yml": {"schedule", "workflow_dispatch"},
        "bisect.yml": {"workflow_dispatch"},
    }


@pytest.mark.parametrize("name", WORKFLOWS)
def test_self_hosted_jobs_can_only_read(name):
    assert WORKFLOWS[name]["permissions"] == {}
    assert all(job["permissions"] == {"contents": "read"} for job in self_hosted_jobs(WORKFLOWS[name]))


def test_no_expression_is_pasted_into_a_shell_and_a_cancel_reaches_every_command():
    jobs = [job for workflow in WORKFLOWS.values() for job in workflow["jobs"].values()]
    scripts = [
        step["run"] for job in [*jobs, ACTION["runs"]] for step in job.get("steps", ()) if "run" in step
    ]
    assert scripts
    assert [script for script in scripts if "${{" in script or not script.startswith("exec ")] == []
