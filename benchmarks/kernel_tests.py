"""How many of vLLM's own kernel tests pass on a simulated card?

    python benchmarks/kernel_tests.py 0.36.0 --seed 7
    python benchmarks/kernel_tests.py 0.24.0 --source vllm-0.24.0.tar.gz --count 10 moe/test_moe.py

They were written against real cards, so they test the references and Triton's translation. They come from the
release's source distribution, and run through `vllm-repro exec`.

The sample goes round the files of tests/kernels in a seeded order, and takes one test at random from each,
until it is full. A test that skips itself is replaced by another of its file. A file drops out when it has no
test left, when 30 of its tests have skipped, or when an import is missing, as it would be on any card.
Every other outcome counts. A test does not pass if it meets an unrun kernel or a gap, runs out of time, or
needs the hub, which is off.
"""

import argparse
import json
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

from pytest_vllm_repro.builds.upstream.index import download_sources

PACKAGES = ("pytest==8.4.2", "pytest-asyncio", "tblib")
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
NOT_COUNTED = ("skipped", "does not import")


def unpack_tests(archive, folder):
    """vLLM's own package stays behind, so that the tests import the wheel."""
    with tarfile.open(archive) as source:
        for member in source:
            if (name := member.name.partition("/")[2]).startswith("tests/"):
                source.extract(member.replace(name=name), folder, filter="data")


def run_sample(options, folder, outcomes):
    command = [Path(sys.executable).with_name("vllm-repro"), "exec", f"--vllm={options.release}"]
    command += [f"--vllm-simulate={options.card}", *(f"--with={package}" for package in PACKAGES), "--"]
    command += ["env", *(f"{name}={value}" for name, value in OFFLINE.items()), "OMP_NUM_THREADS=1"]
    command += ["python", Path(__file__).with_name("kernel_sample.py").resolve(), outcomes.resolve()]
    command += [str(options.seed), str(options.count), str(options.limit)]
    command += [f"tests/kernels/{path}" for path in options.paths or [""]]
    outcomes.write_text("")
    # Its status says only that there were gaps, which the outcomes name.
    subprocess.run(command, cwd=folder, stdout=sys.stderr, check=False)
    return [json.loads(line) for line in outcomes.read_text().splitlines()]


def print_summary(options, outcomes):
    counted = [outcome for outcome in outcomes if outcome["kind"] not in NOT_COUNTED]
    if not counted:
        sys.exit("No test ran. The output above says why.")
    kinds = Counter(outcome["kind"] for outcome in counted)
    files = {outcome["test"].partition("::")[0] for outcome in counted}
    print(f"vLLM {options.release}, simulated {options.card}, seed {options.seed}, {options.limit} s a test")
    passed = kinds["passed"]
    print(f"{passed} of {len(counted)} passed ({passed / len(counted):.1%}), from {len(files)} files")
    for kind in sorted({outcome["kind"] for outcome in outcomes} - {"passed", "skipped"}):
        alike = [outcome for outcome in outcomes if outcome["kind"] == kind]
        print(f"\n{kind}: {len(alike)}{' (not counted)' if kind in NOT_COUNTED else ''}")
        for outcome in sorted(alike, key=lambda outcome: outcome["why"]):
            print(f"  {outcome['test'].removeprefix('tests/kernels/')}  {outcome['why'][:160]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("release")
    parser.add_argument("paths", nargs="*", help="files or folders under tests/kernels (default: all)")
    parser.add_argument("--source", type=Path, help="the source distribution (default: from the index)")
    parser.add_argument("--card", default="h100")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--limit", type=int, default=60, help="seconds of CPU time for one test")
    parser.add_argument("--outcomes", type=Path, help="keep each test's outcome here, as JSON lines")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        unpack_tests(options.source or download_sources(options.release, folder), folder)
        print_summary(options, run_sample(options, folder, options.outcomes or folder / "outcomes.jsonl"))


if __name__ == "__main__":
    main()
