"""What qualify makes of each build's start, on stand-ins that log what they are told to."""

import json
import subprocess
import sys

import pytest

from pytest_vllm_repro import models
from tests.standin import make_build

WITHOUT_SIMULATOR = """
from pytest_vllm_repro.cli.main import main
from pytest_vllm_repro.simulator.accuracy import MeasuredError
from pytest_vllm_repro.qualify import upgrade
from pytest_vllm_repro.trial import comparison
from pytest_vllm_repro.trial.pools import host

host.simulator_env = comparison.simulator_env = lambda build, progress: {}
upgrade.measured_error = lambda: MeasuredError(9, 0.001, 0.004, 0.02, 0.5)
main()
"""
FITS = (
    "with config: max_seq_len=32768\nModel loading took 15.27 GiB memory\n"
    "Available KV cache memory: 6.00 GiB\n"
    "GPU KV cache size: 49,152 tokens\nMaximum concurrency for 32,768 tokens per request: 1.50x"
)
TOO_SMALL = (
    "crash:ValueError:(4.0 GiB KV cache is needed, which is larger than the available KV cache memory "
    "({} GiB). Based on the available memory, the estimated maximum model length is 16384."
)


@pytest.fixture
def qualify(tmp_path, own_host):
    def build(name, logged, action=None):
        [main] = make_build(tmp_path / name, "0.24.0").rglob("cli/main.py")
        start = f"log('EngineCore', 'INFO', 'core.py:1', {logged!r}); {f'act({action!r})' if action else ''}"
        anchor = "    server = ThreadingHTTPServer"
        main.write_text(main.read_text().replace(anchor, f"    {start}\n{anchor}"))
        return tmp_path / name

    def run(*new, options=()):
        (tmp_path / "config.json").write_text(json.dumps(models.llama().config))
        line = f"vllm serve {tmp_path} --max-model-len 32768 --gpu-memory-utilization 0.95"
        builds = ["--from", build("old", FITS), "--to", build("new", *new), "--vllm-simulate=l4"]
        words = ["qualify", line, *builds, "--no-known-bugs", "--json", "-o", "report.txt", *options]
        done = subprocess.run(
            [sys.executable, "-c", WITHOUT_SIMULATOR, *words], cwd=tmp_path, stdout=subprocess.PIPE, text=True
        )
        answer = json.loads(done.stdout)
        return answer, answer["hardware"][0], " ".join((tmp_path / "report.txt").read_text().split())

    return run


def test_a_model_that_no_longer_fits_gets_vllms_error_and_the_context_that_does(qualify, tmp_path):
    answer, hardware, report = qualify("", TOO_SMALL.format(2.0))
    assert (answer["safe"], hardware["starts"]) == (False, {"from": True, "to": False})
    assert hardware["capacity"]["to"]["largest_context"] == 16384
    assert "starts yes no weights on a card 15.27 GiB - 0.1% at worst" in report
    assert "concurrency 1.50x at 32,768 tokens" in report
    assert "says: ValueError: (4.0 GiB KV cache is needed" in report
    flags = next(tmp_path.glob("vllm-results/*/*-old/*starts*/**/*.log")).read_text()
    assert "--max-model-len 32768 --gpu-memory-utilization 0.95" in flags
    assert "--enforce-eager" not in flags


@pytest.mark.parametrize("new", [("", TOO_SMALL.format(3.7)), (FITS.replace("1.50x", "1.05x"),)])
def test_a_result_within_the_measured_error_is_marginal_on_either_side_of_the_limit(qualify, new):
    answer, hardware, report = qualify(*new)
    assert (answer["safe"], hardware["capacity"]["to"]["marginal"]) == (None, True)
    assert "starts yes marginal" in report


def test_a_gap_is_no_failed_start(qualify):
    answer, hardware, report = qualify("", "report:gap:cudaSomething")
    assert (answer["safe"], hardware["starts"]["to"]) == (None, None)
    assert "starts yes not known" in report


def test_a_context_that_only_one_build_states_is_not_compared(qualify):
    answer, hardware, report = qualify(FITS.replace("max_seq_len", "context_length"))
    assert answer["safe"] is None
    assert "context, which a build did not state" in hardware["not_compared"]
    assert "Not compared: what the replies say" in report


def test_a_pass_on_simulated_cards_says_first_what_it_does_not_cover(qualify):
    answer, _, report = qualify(FITS)
    assert (answer["safe"], "SAFE" in report, report.startswith(answer["headline"])) == (True, False, True)
    assert answer["headline"].endswith("What the replies say, and speed, were not compared.")
