"""The options of a run."""

from dataclasses import dataclass, field
from pathlib import Path

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.hardware.inventory import inventory
from pytest_vllm_repro.process.stacks import can_peek
from pytest_vllm_repro.records.store import new_run_id
from pytest_vllm_repro.scenario.launch import HANG_SECONDS_ON_CPU, HANG_SECONDS_ON_GPU, Deadlines
from pytest_vllm_repro.trial.plan import Target
from pytest_vllm_repro.verdict.expectation import Expectation


@dataclass(frozen=True)
class Settings:
    results: Path
    run_id: str = field(default_factory=new_run_id)
    targets: tuple[Target, ...] = ()
    """The builds and cards. It is empty when the vLLM beside pytest is meant, on the host's own devices."""
    expect: Expectation = None
    trials: int = 1
    start_timeout: float = 900
    hang_timeout: float | None = None
    lease_timeout: float = 3600
    require_hardware: bool = False
    ray: str | None = None
    warm: bool = False
    warm_pool: str | None = None
    """The `vllm-repro` command's fork servers, which outlast one pytest run."""

    @property
    def specs(self) -> tuple[Spec, ...]:
        return tuple(dict.fromkeys(target.spec for target in self.targets))

    def describe_devices(self) -> str:
        hosts = dict.fromkeys(target.simulated for target in self.targets if target.simulated)
        found = [host.inventory().describe() for host in hosts]
        platforms = {target.spec.platform for target in self.targets}
        if not found and platforms != {"cpu"}:
            found.append(inventory().describe())
        return "; ".join([*found, *([cpu.describe()] if "cpu" in platforms else [])])

    def deadlines(self, build: Build) -> Deadlines:
        if self.hang_timeout:
            return Deadlines(self.start_timeout, self.hang_timeout)
        on_cpu = build.platform == "cpu" or (build.spec.simulated and can_peek())
        return Deadlines(self.start_timeout, HANG_SECONDS_ON_CPU if on_cpu else HANG_SECONDS_ON_GPU)

    @property
    def run_folder(self) -> Path:
        return self.results / self.run_id
