"""What pytest-xdist changes: the number of workers, and records for tests whose worker died."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

from pytest_vllm_repro.hardware.leases.lease import worker_count
from pytest_vllm_repro.plugin.settings import read_targets
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.trial.settings import Settings


def auto_worker_count(config: pytest.Config, usual: int) -> int:
    if os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return usual
    only_cpu = all(target.simulated or target.spec.platform == "cpu" for target in read_targets(config))
    return worker_count("cpu" if only_cpu else None)


def leave_crash_record(settings: Settings, nodeid: str, record: Record) -> None:
    """Keep the record that stands for this test should its worker die."""
    with suppress(OSError):  # The controller says so when the results folder cannot be written.
        settings.run_folder.mkdir(parents=True, exist_ok=True)
        _crash_record_path(settings, nodeid).write_text(json.dumps(record), encoding="ascii")


def take_crash_record(settings: Settings, nodeid: str) -> Record | None:
    path = _crash_record_path(settings, nodeid)
    try:
        record: Record = json.loads(path.read_text(encoding="ascii"))
        path.unlink()
    except (OSError, ValueError):
        return None
    return record


def _crash_record_path(settings: Settings, nodeid: str) -> Path:
    return settings.run_folder / f".running-{hashlib.sha256(nodeid.encode()).hexdigest()[:16]}"
