"""This host's own devices, or simulated cards in their place."""

from collections.abc import Callable

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.installer.extras import ensure_extras
from pytest_vllm_repro.hardware.inventory import inventory
from pytest_vllm_repro.hardware.leases.lease import acquire
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.process.tree import scratch_dir
from pytest_vllm_repro.process.warm.fork_servers import ForkServers
from pytest_vllm_repro.simulator.cards import SimulatedHost, host_for
from pytest_vllm_repro.simulator.covers import covered_on
from pytest_vllm_repro.simulator.library import simulator_env
from pytest_vllm_repro.simulator.simulation import Simulation
from pytest_vllm_repro.support.errors import Unavailable
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.plan import Plan
from pytest_vllm_repro.trial.pools.pool import DevicePool
from pytest_vllm_repro.trial.settings import Settings


class HostPool(DevicePool):
    def __init__(
        self,
        progress: Callable[[str], None],
        fork_servers: ForkServers | None,
        simulated: SimulatedHost | None,
    ) -> None:
        self.simulated = simulated
        self.inventory = simulated.inventory() if simulated else inventory()
        self._progress = progress
        self._fork_servers = fork_servers

    def require(self, plan: Plan, build: Build | None) -> None:
        if plan.needs_timing:
            covered_on(self.simulated).require_timing()
        if reason := plan.needs.unmet(self.inventory, (build or plan.spec).platform):
            raise Unavailable(reason + _how_to_simulate(plan, build))

    def open(self, plan: Plan, build: Build, settings: Settings, *, warm: bool) -> TrialEngines:
        extras = ensure_extras(build, plan.packages, self._progress) if plan.packages else None
        loader_env = simulator_env(build, self._progress) if self.simulated else {}
        lease = acquire(
            plan.needs,
            build.platform,
            holder=f"{plan.test} on {plan.target.label}",
            timeout=settings.lease_timeout,
            on_wait=self._progress,
            release=build.runs_like,
            simulated=self.inventory if self.simulated else None,
        )
        try:
            launcher = Launcher(build, lease, plan.packages, extras, progress=self._progress)
            launcher.fork_servers = self._fork_servers if warm else None
            if self.simulated:
                launcher.simulation = Simulation(self.simulated, lease, scratch_dir(lease), loader_env)
        except BaseException:
            lease.release()
            raise
        return TrialEngines(launcher, settings.deadlines(build))


def _how_to_simulate(plan: Plan, build: Build | None) -> str:
    """Return advice to simulate, if it is cards that are lacking and simulating them would run the test."""
    platform, host = (build or plan.spec).platform, host_for(plan.needs, plan.target.simulated)
    if host is None or plan.needs_timing or plan.needs.unmet(host.inventory(), "cuda"):
        return ""
    if (plan.needs.runs_on_cpu and platform == "cpu") or plan.lacks_release((build or plan.spec).release):
        return ""
    # A release's spec would mean its CUDA wheel; a user's own environment stays what it is.
    same_build = plan.target.could_be_simulated() and (plan.spec.variant or platform == "cuda")
    return f"; --vllm-simulate={host.label} would run it{'' if same_build else ' on a CUDA build'}"
