"""Time and memory of `vllm-repro matrix` on made-up results: 100 cases x 50 builds x 8 kinds of hardware.

Exits 1 if 100,000 records take more than 5 s or 500 MB in any format, or if growth is worse than linear.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FORMATS = ("table", "markdown", "html", "json", "csv")
HARDWARE = ("A100 (sm_80)", "A30 (sm_80)", "B200 (sm_100)", "GB10 (sm_121)")
HARDWARE += ("H100 (sm_90)", "L4 (sm_89)", "MI300X (gfx942)", "cpu")
CASES, BUILDS, RELEASES = 100, 50, 36
TARGET_RECORDS, TARGET_SECONDS, TARGET_MB = 100_000, 5, 500
# Twice the records may cost this much more before growth counts as worse than linear.
MOST_GROWTH = 2.4


def build(number: int, hardware: str) -> dict[str, object]:
    commit = random.Random(number).randbytes(20).hex()
    described = {"id": random.Random(f"{number}{hardware}").randbytes(8).hex(), "commit": commit}
    if number < RELEASES:
        version = f"0.{number + 1}.0"
        return described | {"spec": version, "version": version, "release": True}
    version = f"0.{RELEASES}.1rc1.dev{number}+g{commit[:9]}"
    committed = f"2026-11-{number - RELEASES + 1:02}T00:00:00Z"
    return described | {"spec": "nightly", "version": version, "release": False, "committed": committed}


def record(case: int, role: str, number: int, hardware: str, run: str, luck: random.Random) -> dict:
    first_bad = case * 7 % BUILDS
    verdict = "reproduced" if role == "trigger" and first_bad <= number < first_bad + 9 else "clean"
    verdict = luck.choices([verdict, "failed", "blocked"], [197, 2, 1])[0]
    verdict = "skipped" if (case + len(hardware)) % 11 == 0 else verdict
    name = f"test_case_{case:03}.py::test_{role}"
    port = luck.randrange(20000, 30000)
    frames = [
        f"/srv/venv/lib/python3.12/site-packages/vllm/v1/part_{n}.py:{number} in step" for n in range(8)
    ]
    cause = {"exception": "KeyError", "message": f"'model.layers.{case}.attn'", "frames": frames}
    return {
        "format": 1,
        "test": name,
        "case": f"made-up-case-{case:03}",
        "role": role,
        "digest": f"{case:016x}",
        "verdict": verdict,
        "hits": int(verdict == "reproduced"),
        "trials": int(verdict not in ("skipped", "blocked")),
        "reason": "needs 2 GPUs; found 1" if verdict in ("skipped", "blocked") else None,
        "masked_by": None,
        "cause": cause if verdict in ("reproduced", "failed") else None,
        "build": build(number, hardware),
        "hardware": {"label": hardware, "count": 1, "name": hardware, "driver": "580.65", "cuda": "13.0"},
        "started": f"2026-12-{1 + number // 2:02}T{case % 24:02}:00:00Z",
        "seconds": round(luck.uniform(20, 90), 1),
        "evidence": f"test_{role}-{case}-{number}",
        "run": run,
        "bug": {"title": f"Made-up bug {case}", "url": "https://example.org/", "flaky": False},
        "advice": "Turn it off" if role == "workaround" else None,
        "command": f"vllm serve /tmp/{port}/model --port {port} --load-format dummy --enforce-eager",
        "log": "engine-1/engine.log",
    }


def write_results(folder: Path, size: int) -> None:
    """The first 40,000 records are one trigger for each cell; later ones add tests. Nothing pools."""
    luck = random.Random(0)
    roles = ("trigger", "control", "workaround")
    runs = itertools.product(range(99), roles, range(BUILDS), HARDWARE)
    for index, (lap, role, number, hardware) in enumerate(itertools.islice(runs, size // CASES)):
        run = folder / f"run-{index:05}"
        run.mkdir(parents=True)
        records = [record(case, role, number, hardware, run.name, luck) for case in range(CASES)]
        lines = (json.dumps(found | {"test": found["test"] + "_again" * lap}) + "\n" for found in records)
        (run / "results.jsonl").write_text("".join(lines))


def measure(results: Path, form: str, output: Path) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU and peak megabytes of the whole command."""
    command = [
        Path(sys.executable).with_name("vllm-repro"),
        "matrix",
        results,
        "--format",
        form,
        "-o",
        output,
    ]
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    if status:
        sys.exit(f"vllm-repro matrix --format {form} failed")
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the fastest one counts")
    repeats = parser.parse_args().repeats
    found = {}
    print("| Records | Format | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|---|")
    for size in (TARGET_RECORDS // 2, TARGET_RECORDS, TARGET_RECORDS * 2):
        with tempfile.TemporaryDirectory() as scratch:
            results, output = Path(scratch, "results"), Path(scratch, "matrix")
            write_results(results, size)
            for form in FORMATS:
                wall, cpu, memory = found[size, form] = min(
                    measure(results, form, output) for _ in range(repeats)
                )
                print(f"| {size:,} | {form} | {wall:.1f} | {cpu:.1f} | {memory:.0f} |", flush=True)
    missed = []
    for form in FORMATS:
        wall, cpu, memory = found[TARGET_RECORDS, form]
        _, double_cpu, double_memory = found[TARGET_RECORDS * 2, form]
        if (
            wall > TARGET_SECONDS
            or memory > TARGET_MB
            or max(double_cpu / cpu, double_memory / memory) > MOST_GROWTH
        ):
            missed.append(form)
    print(f"Missed the target: {', '.join(missed)}" if missed else "Every format met the target.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
