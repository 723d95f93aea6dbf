"""Two builds that serve the same model on the same devices."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.checks.load import Load
from pytest_vllm_repro.checks.speed import THROUGHPUT, compare_speed
from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.process.tree import TICK, scratch_dir
from pytest_vllm_repro.scenario.launch import Launch
from pytest_vllm_repro.simulator.library import simulator_env
from pytest_vllm_repro.simulator.simulation import Simulation
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind, FirstFault

_MEMORY_RETURN_SECONDS = 120


def on_same_devices(engines: TrialEngines, build: Build) -> TrialEngines:
    """Return engines of `build` under the lease of `engines`. They are stopped when that is released."""
    own, lease = engines.launcher, copy.copy(engines.launcher.lease)
    if build.platform != own.build.platform:
        raise BadInput(
            f"{build.spec} is for {build.platform} and {own.build.spec} for {own.build.platform}, "
            "so they cannot be compared on one device. Name two builds for the same platform."
        )
    if lease.cpu_env:
        # Releases spell their thread binding differently. The number of threads must stay.
        for_release = cpu.thread_env(list(lease._ticket.claim.held), len(lease.devices), 0, build.runs_like)
        lease.cpu_env = for_release | {"OMP_NUM_THREADS": lease.cpu_env["OMP_NUM_THREADS"]}
    launcher = replace(own, build=build, lease=lease, packages=(), extras=None)
    if own.simulation:
        loader_env = simulator_env(build, own.progress)
        launcher.simulation = Simulation(own.simulation.host, lease, scratch_dir(lease), loader_env)
    other = TrialEngines(launcher, engines.deadlines)
    lease.on_release.callback(other.stop)
    return other


@dataclass(eq=False)
class Contender:
    """One build's engine, started when it is needed. On a GPU it takes the place of its rival's."""

    engines: TrialEngines
    launch: Launch
    rival: "Contender | None" = None
    _engine: Engine | None = field(default=None, init=False)

    def engine(self) -> Engine:
        if self._engine is None or self._engine._server.stopped:
            if self.rival and self.engines.launcher.build.platform != "cpu":
                self.rival.stop()
                deadline = time.monotonic() + _MEMORY_RETURN_SECONDS
                while not self.engines.launcher.lease.is_unused() and time.monotonic() < deadline:
                    time.sleep(TICK)
            self._engine = self.engines.serve(VllmServe(self.launch))
        return self._engine

    def replace_if_faulty(self) -> None:
        """Begin with new engines after a fault, since that is final for those that had it."""
        if self.engines.first_fault.fault:
            self.engines.stop()
            self.engines = on_same_devices(self.engines, self.engines.launcher.build)

    def stop(self) -> None:
        if self._engine and not self._engine._server.stopped:
            self._engine._server.shut_down()
            for cluster in self.engines.clusters:
                cluster.stop()


def short_load(platform: str, context: int | None = None) -> Load:
    """Return a load that takes seconds."""
    count, prompt, answer = (4, 16, 16) if platform == "cpu" else (64, 512, 128)
    half = context // 2 if context else max(prompt, answer)
    return Load(rate=math.inf, count=count, input_tokens=min(prompt, half), output_tokens=min(answer, half))


class _ReferenceFault(FirstFault):
    """What befalls the reference says nothing about the build under test."""

    def record(self, diagnose: Callable[[], Fault]) -> None:
        super().record(lambda: Fault(FaultKind.INTERFERENCE, f"on the reference build, {diagnose().summary}"))


class Comparison:
    """The test's build and a reference build. On a GPU, asking for one's engine stops the other's."""

    def __init__(self, engines: TrialEngines, reference: Build, launch: Launch) -> None:
        self._candidate = Contender(engines, launch)
        self._reference = Contender(on_same_devices(engines, reference), launch, self._candidate)
        self._reference.engines.first_fault = _ReferenceFault()
        self._candidate.rival = self._reference
        engines.references.append(self._reference.engines)

    @property
    def engine(self) -> Engine:
        return self._candidate.engine()

    @property
    def reference(self) -> Engine:
        return self._reference.engine()

    def assert_not_slower(self, load: Load, *, by: float = 0.2, seconds: float = 300) -> None:
        """Raise the `Slowdown` symptom for a loss of more than `by` of the reference's throughput."""
        __tracebackhide__ = True
        if not 0 < by < 1:
            raise BadInput(f"by={by!r}: give a share of the throughput between 0 and 1, such as 0.2")
        self._candidate.engines.covers.require_timing()
        sides = (self._reference.engine, self._candidate.engine)
        speed = compare_speed(*sides, load, limit=by, seconds=seconds, measures=[THROUGHPUT])
        [change] = speed.changes
        if change.exceeds(by):
            raise EngineFault(change.as_difference(speed.rounds).as_fault())
        if not change.stays_near(by):
            raise Blocked(
                f"after {speed.rounds} runs of each, the loss of throughput lies between "
                f"{change.least_loss:.0%} and {change.most_loss:.0%}. Allow more time with seconds=."
            )
