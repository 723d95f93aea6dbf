"""Drafts a case around a script."""

import os
from pathlib import Path

from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.records.record import Record, explanation
from pytest_vllm_repro.scenario.case_file import script_case_source
from pytest_vllm_repro.scenario.script_file import read_script
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.triage.draft import DESCRIBE_THE_BUG, case_id, write_case
from pytest_vllm_repro.verdict.bug import Bug
from pytest_vllm_repro.verdict.describing import symptom_for
from pytest_vllm_repro.verdict.same_failure import fault_in


def write_script_case(script: Path, path: Path, record: Record | None = None) -> list[str]:
    """Draft a case from a failing run's `record`. Return what is left open, as the file also says."""
    file, symptom = read_script(script), record and symptom_for(fault_in(record))
    bug, todo = None, ["Describe the bug; `vllm-repro run SCRIPT --new-case` does so from a failing run."]
    if record and symptom:
        bug = Bug(id=case_id(path), title=one_line(explanation(record), 90), symptom=symptom)
        todo = [DESCRIBE_THE_BUG]
    todo.append("Add a control: the same script without the trigger.")
    needs = Requirement(file.devices, cpu=not record or record["build"].get("platform") == "cpu")
    seen = [f"Seen on vLLM {record['build']['version']}."] if record else []
    remarks = [*seen, *(f"TODO: {item}" for item in todo)]
    source = script_case_source(bug, os.path.relpath(script, path.parent), needs, remarks, file.checks_values)
    write_case(path, source)
    return todo
