"""How long from saving a file in a checkout to a verdict, beside a warm verdict on the unchanged wheel?

    python benchmarks/edit_to_verdict.py 0.24.0 [--file vllm/v1/worker/gpu_worker.py] [--rounds 3]

The checkout is the release's source distribution. The case serves a generated Llama on a simulated card.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from pytest_vllm_repro.builds.upstream.index import download_sources
from pytest_vllm_repro.process.warm.checkpoints import lasting_pool

CASE = """
import pytest
from pytest_vllm_repro import models

@pytest.mark.gpu
@pytest.mark.parametrize("number", range({count}))
def test_serves(vllm_serve, number):
    assert vllm_serve(models.llama()).complete("Hello", max_tokens=2).status_code == 200
"""


def run(folder, spec, card, count=1):
    """Return the seconds of the whole run, and those of each of its tests."""
    (folder / "test_llama.py").write_text(CASE.format(count=count))
    results, began = tempfile.mkdtemp(dir=folder), time.monotonic()
    options = [f"--vllm={spec}", f"--vllm-simulate={card}", "--vllm-warm", f"--vllm-results={results}"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "test_llama.py", *options], cwd=folder, check=True)
    whole = time.monotonic() - began
    lines = [line for path in Path(results).rglob("results.jsonl") for line in path.read_text().splitlines()]
    return whole, [json.loads(line)["seconds"] for line in lines]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("release")
    parser.add_argument("--card", default="h100")
    parser.add_argument("--file", default="vllm/v1/worker/gpu_worker.py")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, edits = Path(scratch), []
        with tarfile.open(download_sources(options.release, folder)) as archive:
            archive.extractall(folder, filter="data")
        checkout = folder / f"vllm-{options.release}"
        warm = statistics.median(run(folder, options.release, options.card, options.rounds + 1)[1][1:])
        try:
            for _ in range(options.rounds + 1):
                with (checkout / options.file).open("a") as edited:
                    edited.write(f"EDITED_AT = {time.time()}\n")
                edits.append(run(folder, checkout, options.card)[0])
        finally:
            lasting_pool().close()
    later = statistics.median(edits[1:])
    print(f"A warm verdict: {warm:.1f} s. After the first edit: {edits[0]:.1f} s.")
    print(f"After each later one: {later:.1f} s, which is {later / warm:.1f} warm verdicts.")


if __name__ == "__main__":
    main()
