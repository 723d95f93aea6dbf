"""The CPU time and RAM that a full-size model takes on simulated cards, from its start to its first answer.

    python -m benchmarks.full_size RELEASE CARDS MODEL [FLAG...]

MODEL names a table of real_cards/models.toml. Run it twice: the first run compiles the kernels.
RAM is the peak of the summed proportional set sizes of the engine's processes.
"""

import contextlib
import sys
import threading
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from pytest_vllm_repro import models
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.scenario.launch import describe_launch
from pytest_vllm_repro.simulator.cards import parse_simulated
from pytest_vllm_repro.trial.plan import Plan, Role, Target
from pytest_vllm_repro.trial.resources import SessionResources
from pytest_vllm_repro.trial.runner import run_once
from pytest_vllm_repro.trial.settings import Settings

PROMPT = "Explain in a few sentences why the sky is blue by day and red at sunset."


@dataclass
class Run:
    verdict: str = ""
    reason: str = ""
    log: str = ""
    peak_gb: float = 0
    cpu_seconds: dict = field(default_factory=dict)

    def measure(self):
        ram = 0
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                ram += process.memory_full_info().pss
                self.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
        self.peak_gb = max(self.peak_gb, ram / 1e9)


def start(release, cards, model, flags, results, env=None, warm=False):
    """Start the model and send it one request."""
    run, done, host = Run(), threading.Event(), parse_simulated(cards)
    plan = Plan(
        "benchmark", Target(parse_spec(release, simulated=True), host), Role(), Requirement(host.count)
    )

    def body(trial):
        try:
            engine = trial.engines.serve(VllmServe(describe_launch(model, *flags, env=env or {})))
            engine.complete(PROMPT, max_tokens=16, ignore_eos=True).raise_for_status()
            run.measure()
        finally:
            done.set()
            run.log = "".join(server.running.log.read_text() for server in trial.engines.servers)

    def keep_measuring():
        while not done.wait(10):
            run.measure()

    threading.Thread(target=keep_measuring, daemon=True).start()
    with contextlib.closing(SessionResources(Settings(results, start_timeout=3600), print)) as resources:
        judgement = run_once(resources.new_trial(plan, warm=warm), body, evidence_number=1).judgement
    done.set()
    run.verdict, run.reason = str(judgement.verdict), (judgement.reason or "").partition("\n")[0]
    print(
        f"{run.verdict} {run.reason}: {sum(run.cpu_seconds.values()):.0f} s of CPU time, {run.peak_gb:.1f} GB"
    )
    return run


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    release, cards, name, *flags = sys.argv[1:]
    config = tomllib.loads((Path(__file__).with_name("real_cards") / "models.toml").read_text())[name]
    start(release, cards, models.full_size(config), flags, Path("vllm-results", "full-size"))
