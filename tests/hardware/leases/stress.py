"""Three `pytest -n 4` runs share 8 stand-in GPUs while a seeded plan kills their processes."""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from tests.driver_standins import GpuHost
from tests.hardware.footprint import Footprint

RUNS, WORKERS, GPUS = 3, 4, 8
KILLS = ["api server", "engine child", "supervisor", "xdist worker", "xdist worker and its supervisors"]
SWEEP = "from pytest_vllm_repro.hardware.leases.recovery import sweep_abandoned; sweep_abandoned()"


@dataclass
class Report:
    faults: list[str]
    makespan: float  # from the launch of the runs to the exit of the last
    gpu_seconds: float  # from the first line of each test body to its last
    planned_gpu_seconds: float
    longest_wait: dict[int, float]  # by GPUs needed


def make_plan(seed, tests, mean_seconds, kills):
    luck = random.Random(seed)
    doomed = dict(zip(luck.sample(range(tests), kills), itertools.cycle(KILLS), strict=False))
    return [
        {
            "name": f"job{at}",
            "gpus": luck.choices([1, 2, 4], [70, 20, 10])[0],
            "seconds": luck.uniform(0.5, 1.5) * mean_seconds,
            "kill": doomed.get(at),
            "shows_in_nvml": luck.random() < 0.5,
        }
        for at in range(tests)
    ]


def run_stress(folder, build, plan, *, patience):
    host, footprint = GpuHost("8xH100", folder / "host"), Footprint()
    env = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
    env |= host.env | footprint.env
    began = time.monotonic()
    runs = [_start(folder / f"run{at}", build, plan[at::RUNS], env) for at in range(RUNS)]
    try:
        for run in runs:
            run.wait(timeout=began + patience - time.monotonic())
    finally:
        for run in runs:
            run.kill()
    makespan = time.monotonic() - began

    events = defaultdict(dict)
    for fact in map(json.loads, (host.folder / "witness.jsonl").read_text().splitlines()):
        events[fact["job"]] |= {**fact, "begin" if "gpus" in fact else "end": fact["at"]}
    footprint.files = {Path(event["scratch"]) for event in events.values() if "scratch" in event}
    if any(job["kill"] == KILLS[-1] for job in plan):
        # Where a whole lease was killed near the end, no test came after it to be the next taker.
        subprocess.run([sys.executable, "-c", SWEEP], env=env, check=True)
    while (
        left := [*footprint.left(), *host.locks.glob("lease-*")]
    ) and time.monotonic() < began + makespan + 30:
        time.sleep(0.1)

    records = [
        json.loads(line) for file in folder.glob("run*/vllm-results/*/results.jsonl") for line in _lines(file)
    ]
    finished = [event for event in events.values() if "end" in event]
    return Report(
        faults=[
            *_double_holds(finished),
            *_wrong_records(plan, records, events),
            *(f"left: {x}" for x in left),
        ],
        makespan=makespan,
        gpu_seconds=sum((event["end"] - event["begin"]) * len(event["gpus"]) for event in finished),
        planned_gpu_seconds=sum(job["seconds"] * job["gpus"] for job in plan),
        longest_wait=_longest_waits(finished),
    )


def _start(folder, build, plan, env):
    folder.mkdir()
    (folder / "pytest.ini").write_text("[pytest]\n")
    (folder / "plan.json").write_text(json.dumps(plan))
    shutil.copy(Path(__file__).with_name("stress_case.py"), folder / "test_jobs.py")
    command = [sys.executable, "-m", "pytest", f"-n{WORKERS}", f"--vllm={build}", "-p", "no:hypothesispytest"]
    command += [f"--max-worker-restart={len(plan)}", "--dist=worksteal"]
    with (folder / "output").open("w") as output:
        return subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output)


def _lines(file):
    return file.read_text().splitlines()


def _double_holds(events):
    for event in events:
        if event["squatters"]:
            yield f"{event['job']} got GPUs on which {event['squatters']} still ran"
        if event["visible"] != ",".join(map(str, event["gpus"])):
            yield f"{event['job']} leased {event['gpus']}, but its engine saw {event['visible']}"
    for gpu in range(GPUS):
        users = sorted((event for event in events if gpu in event["gpus"]), key=lambda event: event["begin"])
        for earlier, later in itertools.pairwise(users):
            if later["begin"] < earlier["end"]:
                yield f"{earlier['job']} and {later['job']} held GPU {gpu} at once"


def _wrong_records(plan, records, events):
    verdicts = defaultdict(list)
    for record in records:
        verdicts[record["test"].partition("[")[2].rstrip("]")].append(record["verdict"])
    for job in plan:
        name, expected = job["name"], "blocked" if job["kill"] else "clean"
        if verdicts[name] != [expected]:
            yield f"{name} (kill: {job['kill']}) should be {expected} once, and is {verdicts[name]}"
        if "end" not in events[name] or len(events[name]["gpus"]) != job["gpus"]:
            yield f"{name} did not run to its end on {job['gpus']} GPU(s)"


def _longest_waits(events):
    """A worker's wait is the time between two of its test bodies."""
    longest = defaultdict(float)
    in_order = sorted(events, key=lambda event: (event["worker"], event["begin"]))
    for earlier, later in itertools.pairwise(in_order):
        if earlier["worker"] == later["worker"]:
            longest[len(later["gpus"])] = max(longest[len(later["gpus"])], later["begin"] - earlier["end"])
    return dict(sorted(longest.items()))
