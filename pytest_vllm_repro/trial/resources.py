"""What one process keeps from test to test: its builds, and a shared engine or Ray cluster."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.first_import import confirm_import
from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.process.warm.fork_servers import ForkServers
from pytest_vllm_repro.process.warm.pool import ForkServerPool
from pytest_vllm_repro.support.errors import Blocked, ReproError, Unavailable
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.observe import fault_when_probed
from pytest_vllm_repro.trial.plan import Plan, Target
from pytest_vllm_repro.trial.pools.host import HostPool
from pytest_vllm_repro.trial.pools.pool import DevicePool
from pytest_vllm_repro.trial.pools.ray import RayPool
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.trial.trial import UNJUDGED, Trial
from pytest_vllm_repro.verdict.judge import Verdict


class SessionResources:
    def __init__(self, settings: Settings, progress: Callable[[str], None]) -> None:
        self.settings = settings
        self.progress = progress
        self._kept: tuple[Plan, TrialEngines] | None = None
        self._ray = RayPool(settings.ray, progress, self.build) if settings.ray else None
        self._builds: dict[Spec, Build | ReproError] = {}
        pool = ForkServerPool.parse(settings.warm_pool) if settings.warm_pool else ForkServerPool.create()
        self.fork_servers = ForkServers(pool, settings.start_timeout, progress)

    def build(self, spec: Spec, *, confirms_import: bool = True) -> Build:
        """Resolved once, so that `nightly` is one build for the whole run and a broken one is tried once."""
        if spec not in self._builds:
            try:
                self._builds[spec] = ensure_build(spec, self.progress, confirms_import=False)
            except ReproError as error:
                self._builds[spec] = error
        build = self._builds[spec]
        if isinstance(build, ReproError):
            raise (Unavailable if isinstance(build, Unavailable) else Blocked)(str(build))
        if confirms_import:
            self._confirm_import(build, None)
        return build

    def _confirm_import(self, build: Build, log: Path | None) -> None:
        try:
            confirm_import(build, self.progress, log)
        except Blocked as error:
            self._builds[build.spec] = error
            raise

    def devices(self, target: Target, wants_cluster: bool) -> DevicePool:
        if self._ray and wants_cluster:
            return self._ray
        return HostPool(self.progress, self.fork_servers, target.simulated)

    def new_trial(self, plan: Plan, *, warm: bool = False, judged: bool = False) -> Trial:
        """A warm trial that will be `judged` itself lets its fork server's import serve as the check."""
        devices = self.devices(plan.target, plan.wants_cluster)
        install = partial(self.build, confirms_import=not (warm and judged))
        return Trial(
            plan,
            devices,
            self.settings,
            install,
            warm=warm,
            take_kept=self._take_kept,
            confirm_import=self._confirm_import,
        )

    def _take_kept(self, plan: Plan) -> TrialEngines | None:
        """Return what was kept, if it suits this test and is still well. Otherwise it is stopped."""
        if self._kept and _suits(*self._kept, plan) and self._kept[1].fault() is None:
            (_, engines), self._kept = self._kept, None
            return engines
        self.clear()
        return None

    def release(self, trial: Trial, following: Plan | None) -> None:
        """Stop everything, but for an engine or a Ray cluster that the next test can use as it is."""
        if trial.opened is None:
            if self._kept and not (following and _suits(*self._kept, following)):
                self.clear()
            return
        try:
            left = following and _left_for(following, trial, trial.opened)
            self._kept = (trial.plan, left) if left else None
        finally:
            if self._kept is None:
                trial.opened.close()

    def clear(self) -> None:
        if self._kept:
            (_, engines), self._kept = self._kept, None
            engines.close()

    def close(self) -> None:
        self.clear()
        if not self.settings.warm_pool:
            self.fork_servers.pool.close()


def _suits(kept_from: Plan, engines: TrialEngines, plan: Plan) -> bool:
    """Where no engine runs, what was kept is an idle Ray cluster."""
    return kept_from.shares_engine_with(plan) if engines.servers else kept_from.shares_cluster_with(plan)


def _left_for(following: Plan, trial: Trial, engines: TrialEngines) -> TrialEngines | None:
    only_shared = trial.shared is not None and len(engines.servers) == 1 and not trial.shared.stopped
    if trial.plan.shares_engine_with(following) and only_shared and _is_left_well(trial, engines):
        return engines
    # Any other verdict may be the cluster's doing.
    is_explained = trial.judgement.verdict in (Verdict.CLEAN, Verdict.REPRODUCED)
    return engines.pass_on_cluster() if is_explained and trial.plan.shares_cluster_with(following) else None


def _is_left_well(trial: Trial, engines: TrialEngines) -> bool:
    """Return whether the engine can serve the next test, which a crash set off by this one must not hit."""
    has_trouble = engines.first_fault.fault or engines.has_pending_requests or not trial.covers.every_call
    if trial.judgement is UNJUDGED or has_trouble:
        return False
    return trial.judgement.verdict is Verdict.CLEAN or fault_when_probed(engines) is None
