"""One build's half of a qualification. Each check is a trial, and gives an ordinary record."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from pytest_vllm_repro.builds.build import Build, digest
from pytest_vllm_repro.records.store import RunWriter
from pytest_vllm_repro.simulator.covers import Covers
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.trial.comparison import Contender
from pytest_vllm_repro.trial.plan import Plan
from pytest_vllm_repro.trial.pools.pool import DevicePool
from pytest_vllm_repro.trial.runner import run
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.trial.trial import Trial
from pytest_vllm_repro.verdict.judge import Judgement, Verdict


@dataclass
class Side:
    contender: Contender
    plan: Plan
    devices: DevicePool
    settings: Settings
    hardware: str = ""
    covers: Covers = field(default_factory=Covers)
    """What the latest check's result covers."""
    _was_clean: bool = False

    @property
    def build(self) -> Build:
        return self.contender.engines.launcher.build

    def check(self, name: str, body: Callable[[], object]) -> Judgement:
        """Run one check. The engine stays up for the next check, unless it has died or hung."""
        test = f"{self.plan.test}::{name}"
        plan = replace(self.plan, test=test, node_id=test, digest=digest(self.plan.digest, name))

        def new_trial(warm: bool) -> Trial:
            # A death since a clean check is in no record yet, so this check must meet it.
            if not self._was_clean:
                self.contender.replace_if_faulty()
            return Trial.on(self.contender.engines, plan, self.devices, self.settings)

        result = run(self.settings, new_trial, lambda trial: body())
        RunWriter(self.settings.results, self.settings.run_id).append(result.record)
        self._was_clean = result.judgement.verdict is Verdict.CLEAN
        self.hardware, self.covers = result.record["hardware"]["label"], result.covers
        say(f"{plan.target.label}: {name}: {result.judgement.verdict} ({result.record['seconds']:.0f} s)")
        return result.judgement
