"""Builds that hold the stand-in engine, and a way to run pytest against them."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from pathlib import Path

import pytest

COMMAND = (sys.executable, "-m", "pytest_vllm_repro.cli.main")
PREAMBLE = """
import pytest
from pytest_vllm_repro import Bug, Crash, Hang, HttpError, models

MODEL = models.llama()
BUG = Bug(
    id="layer-keyerror", title="A stage gets the wrong layers", url="https://example.org/1",
    symptom=Crash("KeyError", match="model.layers"), affects=">=0.11,<0.21",
)
"""


def make_build(folder, version):
    """A virtual environment whose vLLM is the stand-in. `+cpu` in the version makes it a CPU build."""
    venv.create(folder, symlinks=True)
    packages = folder / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    add_package(packages, "vllm", version)
    return folder


def with_httpx(standin, version):
    """A build of its own that also sees our packages, as real vLLM comes with httpx."""
    build = standin(f"{version}.httpx")
    (next(build.glob("lib/*/site-packages")) / "ours.pth").write_text(sysconfig.get_path("purelib"))
    return build


def replay(evidence, build, **variables):
    env = {**os.environ, "PYTHON": str(build / "bin" / "python"), **variables}
    return subprocess.run([evidence / "repro.sh"], env=env, capture_output=True, text=True, timeout=120)


def add_package(packages, name, version):
    shutil.copytree(Path(__file__).with_name(name), packages / name)
    info = packages / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


@dataclass
class Ran:
    result: pytest.RunResult
    records: list
    results: Path

    def __getitem__(self, name):
        [record] = [found for found in self.records if found["test"].partition("::")[2] == name]
        return record

    def evidence(self, name):
        return self.results / self[name]["run"] / self[name]["evidence"]

    @property
    def verdicts(self):
        return {record["test"].partition("::")[2]: record["verdict"] for record in self.records}

    @property
    def outcomes(self):
        """By test name, from the verbose lines."""
        words = ("PASSED", "FAILED", "XFAIL", "XPASS", "ERROR", "SKIPPED")
        lines = (line.split() for line in self.result.outlines if line.startswith("test_") and "::" in line)
        found = ((line[0], next((word for word in line[1:] if word in words), None)) for line in lines)
        return {test.partition("::")[2].partition("[")[0]: word for test, word in found if word}

    @property
    def output(self):
        return f"{self.result.stdout}\n{self.result.stderr}"


def read_results(results):
    return [json.loads(line) for file in sorted(results.glob("*/results.jsonl")) for line in file.open()]
