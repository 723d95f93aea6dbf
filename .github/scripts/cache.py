"""The action's steps around GitHub's cache, which keeps a hosted runner's builds and compiled kernels."""

import hashlib
import os
import shutil
import sys
import time
from pathlib import Path

from measure import output

from pytest_vllm_repro.builds.build import digest
from pytest_vllm_repro.builds.cache.entry import entries
from pytest_vllm_repro.builds.cache.prune import prune
from pytest_vllm_repro.support.paths import cache_dir

KERNELS = cache_dir() / "engine-cache"
CHECKSUM = KERNELS / "checksum"
STARTED = Path(os.environ["RUNNER_TEMP"], "vllm-repro", "started")


def checksum_of_kernels() -> str:
    total = hashlib.sha256()
    for path in sorted(KERNELS.rglob("*")):
        if path != CHECKSUM and not path.is_symlink() and path.is_file():
            total.update(os.fsencode(path) + hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()[:16]


def name() -> None:
    """A self-hosted runner keeps its own cache, and gets no name."""
    if os.environ.get("RUNNER_ENVIRONMENT") == "github-hosted":
        STARTED.touch()
        job = digest(os.environ["SPECS"].split(), os.uname().machine, os.environ.get("ImageOS"))  # noqa: SIM112
        output(prefix=f"vllm-repro-{job}", folder=cache_dir())


def check() -> None:
    """The plugin checks a restored build itself, but it would run whatever kernel it finds."""
    if KERNELS.exists() and not (
        CHECKSUM.is_file() and CHECKSUM.read_bytes() == checksum_of_kernels().encode()
    ):
        print("The restored kernels are damaged, and will be compiled again.")
        shutil.rmtree(KERNELS)


def pack() -> None:
    """GitHub never replaces an entry, so each key names its contents. An unchanged entry is not saved."""
    prune([], (time.time() - STARTED.stat().st_mtime + 2) / 86400, dry_run=False)
    if not (builds := entries()):
        return  # The job failed early, and what was saved before is better.
    installs = [(build.folder.name, int((build.venv / "pyvenv.cfg").stat().st_mtime)) for build in builds]
    keys = {"builds": digest(installs)}
    if KERNELS.exists():
        keys["kernels"] = checksum_of_kernels()
        CHECKSUM.write_text(keys["kernels"])
    for part, contents in keys.items():
        if (key := f"{os.environ['PREFIX']}-{part}-{contents}") not in os.environ["RESTORED"].split():
            output(**{part: key})


if __name__ == "__main__":
    {"name": name, "check": check, "pack": pack}[sys.argv[1]]()
