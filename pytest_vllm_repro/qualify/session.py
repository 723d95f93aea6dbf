"""A qualification from end to end: on each kind of device, both builds and then the known bugs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_vllm_repro import models
from pytest_vllm_repro.builds.build import digest
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.catalogue.pytest_runs import catalogue
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.qualify.answer import UpgradeAnswer
from pytest_vllm_repro.qualify.deployment.deployment import Deployment
from pytest_vllm_repro.qualify.known_bugs import run_known_bugs, triggers_for
from pytest_vllm_repro.qualify.probes import Probe
from pytest_vllm_repro.qualify.saved_tests import TEST_FILE, write_tests
from pytest_vllm_repro.qualify.side import Side
from pytest_vllm_repro.qualify.upgrade import Upgrade, UpgradeOutcome
from pytest_vllm_repro.scenario.launch import describe_launch
from pytest_vllm_repro.simulator.cards import SimulatedHost
from pytest_vllm_repro.support.errors import Blocked, Unavailable
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.support.signals import uninterrupted
from pytest_vllm_repro.trial.comparison import Contender, on_same_devices
from pytest_vllm_repro.trial.plan import Plan, Role, Target
from pytest_vllm_repro.trial.resources import SessionResources
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.trial.warm import starts_warm


@dataclass
class Qualification:
    deployment: Deployment
    old: Spec
    new: Spec
    resources: SessionResources
    settings: Settings
    """Its `results` is this qualification's own folder."""
    tests: Path
    requests: list[Probe] = field(default_factory=list)
    limit: float = 0.1
    speed_seconds: float = 60
    known_bugs: bool = True
    warm: bool | None = None

    def run(self, hosts: Sequence[SimulatedHost]) -> UpgradeAnswer:
        answer = UpgradeAnswer(
            self.deployment, self.old.label, self.new.label, self.settings.results, self.limit
        )
        places: Sequence[SimulatedHost | None] = hosts or (None,)
        for host in places:
            card = host.label if host else None
            try:
                outcome = self._compare(host)
            except (Blocked, Unavailable) as error:
                answer.outcomes.append(UpgradeOutcome(card or "this host", card, obstacles=[str(error)]))
                continue
            answer.outcomes.append(outcome)
            if outcome.old.serves:
                folder = self.tests / Path(card).stem if card and hosts[1:] else self.tests
                write_tests(folder, self.deployment, outcome, self.old.label, self.limit)
                answer.test_files[card] = folder / TEST_FILE
            if self.known_bugs and outcome.old.serves:
                self._run_known_bugs(host, outcome, answer)
        return answer

    def _compare(self, host: SimulatedHost | None) -> UpgradeOutcome:
        deployment, needs = self.deployment, Requirement(self.deployment.devices, cpu=True)
        model = models.full_size(deployment.model) if host else deployment.model
        launch = describe_launch(model, *deployment.args, env=deployment.env)
        name, setup = (
            f"qualify-{deployment.name.replace('/', '-')}",
            digest(launch.without_secrets().to_json()),
        )
        plans = [Plan(name, Target(spec, host), Role(), needs, setup) for spec in (self.old, self.new)]
        devices = self.resources.devices(plans[0].target, wants_cluster=False)
        devices.require(plans[0], None)
        builds = [self.resources.build(plan.spec) for plan in plans]
        devices.require(plans[0], builds[0])
        # The deployment starts as it does in production, since a warm start could hide what breaks there.
        leased = devices.open(plans[0], builds[0], self.settings, warm=False)
        # An upgrade's first start has nothing compiled, which leaves it the least memory.
        leased.launcher.keeps_compiled = host is None
        try:
            old, new = (
                # A build may be compared with itself, so each side has a folder of its own.
                Side(
                    Contender(on_same_devices(leased, build), launch),
                    plan,
                    devices,
                    replace(self.settings, run_id=side),
                )
                for build, plan, side in zip(builds, plans, self._run_ids(), strict=True)
            )
            old.contender.rival, new.contender.rival = new.contender, old.contender
            say(f"Starting {plans[0].target.label}, and after its checks {plans[1].target.label}.")
            upgrade = Upgrade(deployment, old, new, host.label if host else None)
            return upgrade.run(self.requests, self.limit, self.speed_seconds)
        finally:
            with uninterrupted():
                leased.close()

    def _run_ids(self) -> list[str]:
        return [f"{self.settings.run_id}-{side}" for side in ("old", "new")]

    def _run_known_bugs(
        self, host: SimulatedHost | None, outcome: UpgradeOutcome, answer: UpgradeAnswer
    ) -> None:
        cases, builds = catalogue(), [self.resources.build(spec) for spec in (self.old, self.new)]
        flags = {"quantization": outcome.old.defaults.get("quantization")} | self.deployment.flags
        if not {"embeddings", "rerank"}.isdisjoint(probe.name for probe, _ in outcome.replies):
            flags["runner"] = "pooling"
        devices = Target(self.old, host).inventory()
        if not (triggers := triggers_for(cases, flags, builds[0].platform, devices)):
            return
        options = [f"--vllm-start-timeout={self.settings.start_timeout}"]
        options += [f"--vllm-simulate={host.label}"] if host else []
        warm = starts_warm(self.warm, builds[0].platform, simulated=host is not None)
        try:
            for bug in run_known_bugs(cases, triggers, builds, self.settings.results, options, warm=warm):
                answer.known_bugs.append(bug)
                if bug.is_open:
                    outcome.obstacles.append(
                        f"the known bug {bug.id} may come in: its case did not settle that"
                    )
        except Blocked as error:
            outcome.obstacles.append(f"the known bugs could not be run: {error}")
