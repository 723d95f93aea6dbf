"""What the simulator costs on a machine that has nothing yet.

    python -m benchmarks.footprint demo COMMIT...          `make demo` in a clone of each, from an empty cache
    python -m benchmarks.footprint action FOLDER SPEC...   two jobs of the action; the second restores a cache

The demo's disk is its cache and its clone. The jobs keep their files in FOLDER. Give it a file system of a
hosted runner's 14 GB. RAM is the peak of the processes' proportional set sizes. GitHub's cache is a folder
of archives here, with no transfer. Keep other work off its cores, as with `taskset`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.full_size import Run
from tests.workflows.runner import ROOT, Job, serve_github

DEMO_JOB = {
    "simulate": "gb10",
    "args": "cases/test_mxfp4_lm_head.py::test_half_vocabulary --vllm-warm",
}


def cpu_seconds():
    """Count all work on the cores that this may use, since warm engines are nobody's children."""
    cores = psutil.cpu_times(percpu=True)
    return sum(cores[at].user + cores[at].nice + cores[at].system for at in os.sched_getaffinity(0))


def gigabytes(folder):
    return int(subprocess.check_output(["du", "-s", "--block-size=1", folder]).split()[0]) / 1e9


def demo(commit):
    with tempfile.TemporaryDirectory() as folder:
        clone, cache = Path(folder, "clone"), Path(folder, "cache")
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, clone], check=True)
        subprocess.run(["git", "-C", clone, "checkout", "--quiet", commit], check=True)
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        before = cpu_seconds()
        subprocess.run(["make", "demo"], cwd=clone, env=env | {"XDG_CACHE_HOME": str(cache)}, check=True)
        print(f"{commit}: {cpu_seconds() - before:.0f} s of CPU time, {gigabytes(folder):.2f} GB", flush=True)


def action(disk, specs):
    def measure_ram():
        while not time.sleep(2):
            ram.measure()

    ram = Run()
    threading.Thread(target=measure_ram, daemon=True).start()
    cache = disk / "cache"
    env = {"RUNNER_ENVIRONMENT": "github-hosted", "XDG_CACHE_HOME": str(cache)}
    with tempfile.TemporaryDirectory() as folder, serve_github(Path(folder)) as github:
        github.compression = ["--use-compress-program=zstdmt"]  # as in actions/cache
        for run in (1, 2):
            shutil.rmtree(cache, ignore_errors=True)
            job = Job(github, run, DEMO_JOB | {"vllm": " ".join(specs)}, install=True, env=env)
            job.while_running = lambda step, process: print(time.strftime("%T"), step["name"], flush=True)
            began, before = time.monotonic(), cpu_seconds()
            job.run()
            assert not job.failed_steps, job.log
            archives = sum(map(gigabytes, github.caches.values()))
            print(
                f"job {run}: {time.monotonic() - began:.0f} s, {cpu_seconds() - before:.0f} s of CPU time, "
                f"{gigabytes(cache):.1f} GB on disk, {archives:.1f} GB in {len(github.caches)} archives"
            )
        print(job.summary.read_text(), f"{ram.peak_gb:.1f} GB of RAM")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["demo", *commits] if commits:
            for commit in commits:
                demo(commit)
        case ["action", disk, *specs] if specs:
            action(Path(disk).absolute(), specs)
        case _:
            sys.exit(__doc__)
