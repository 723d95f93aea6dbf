import os
from pathlib import Path
from textwrap import dedent

import pytest

from pytest_vllm_repro.qualify.deployment.deployment import read_deployment


@pytest.fixture
def read_files(tmp_path, monkeypatch):
    """Writes files by name, and reads the first as a deployment, with few variables set."""
    monkeypatch.chdir(tmp_path)
    for name in set(os.environ) - {"PATH", "HOME", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)

    def read(files, **options):
        files = {"start.sh": files} if isinstance(files, str) else files
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(dedent(text).removeprefix("\n"))
        return read_deployment(next(iter(files)), tmp_path / "files", **options)

    return read
