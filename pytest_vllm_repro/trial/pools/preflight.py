"""A preflight starts no engine: it asks the build whether it would accept each command line."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.clusters.cluster import Cluster, NoCluster
from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.engine.program import Program
from pytest_vllm_repro.hardware.device import Inventory
from pytest_vllm_repro.hardware.leases.lease import acquire
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.process.warm.fork_servers import ForkServers
from pytest_vllm_repro.scenario.launch import Deadlines
from pytest_vllm_repro.support.errors import Blocked, Unavailable
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.plan import Plan
from pytest_vllm_repro.trial.pools.pool import DevicePool
from pytest_vllm_repro.trial.questions import ask
from pytest_vllm_repro.trial.settings import Settings


@dataclass(frozen=True)
class PreflightAnswer:
    stage: str
    """How far it got: import, arguments or config."""
    problem: str | None


class PreflightOver(Exception):
    """Ends the test where it would need a running engine."""

    def __init__(self, problem: str | None) -> None:
        super().__init__(problem)
        self.problem = problem


class PreflightPool(DevicePool):
    """A pool that needs no devices, so any host will do, and a build of any platform."""

    def __init__(self, progress: Callable[[str], None], fork_servers: ForkServers) -> None:
        self.inventory = Inventory()
        self._progress = progress
        self._fork_servers = fork_servers
        self._answers: dict[str, PreflightAnswer] = {}  # Many tests ask for the same engine.

    def open(self, plan: Plan, build: Build, settings: Settings, *, warm: bool) -> TrialEngines:
        """Take one share of the CPU, and let it stand for as many devices as the test asks for."""
        lease = acquire(
            Requirement(cpu=True),
            "cpu",
            holder=plan.test,
            timeout=settings.lease_timeout,
            on_wait=self._progress,
            release=build.runs_like,
        )
        lease.devices *= max(plan.needs.count, 1)
        launcher = Launcher(build, lease, fork_servers=self._fork_servers if warm else None)
        return PreflightEngines(launcher, settings.deadlines(build), plan.needs.count > 0, self._answers)


class _UnstartedEngine(Engine):
    """Lets a test go on from a headless engine to its peer, and no further."""

    def __init__(self) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        raise PreflightOver(None) if name == "_server" else AttributeError(name)


class PreflightEngines(TrialEngines):
    def __init__(
        self, launcher: Launcher, deadlines: Deadlines, for_gpu: bool, answers: dict[str, PreflightAnswer]
    ) -> None:
        super().__init__(launcher, deadlines)
        self._device = "gpu" if for_gpu else "cpu"
        self._answers = answers
        self.commands: list[list[str]] = []

    def cluster(self, nodes: int) -> Cluster:
        return NoCluster()

    def serve(self, program: Program, cluster: Cluster | None = None, name: str | None = None) -> Engine:
        if not program.takes_vllm_options:
            raise Unavailable(f"a {program.folder_name} has no command line to check")
        self._check(program, name or f"engine-{len(self.commands) + 1}", cluster)
        if program.signs.health_path:
            raise PreflightOver(None)
        return _UnstartedEngine()

    def start_peers(self, programs: Mapping[str, Program]) -> NoReturn:
        for name, program in programs.items():
            self._check(program, name, None)
        raise PreflightOver(None)

    def _check(self, program: Program, name: str, cluster: Cluster | None) -> None:
        command, _ = self.command(program, name, cluster, None)
        self.commands.append([word.replace(f"{self.launcher.folder}/", "") for word in command.args])
        question = json.dumps(
            [self.launcher.build.id, self._device, cluster is None, program.launch.to_json()]
        )
        if question not in self._answers:
            self._answers[question] = PreflightAnswer(**ask(self, command, self._device))
        answer = self._answers[question]
        if answer.stage == "import":
            raise Blocked(f"this build cannot import what its config loader needs: {answer.problem}")
        if answer.problem is not None:
            raise PreflightOver(answer.problem)
