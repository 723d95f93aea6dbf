"""A trial whose devices are the Ray cluster's, not this host's."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.installer.extras import ensure_extras
from pytest_vllm_repro.builds.spec import Kind, Spec
from pytest_vllm_repro.clusters.cluster import CPU_NOTE, Cluster
from pytest_vllm_repro.clusters.remote.cluster import Booking, RemoteCluster
from pytest_vllm_repro.clusters.remote.info import ClusterInfo, ask_cluster
from pytest_vllm_repro.clusters.remote.nodes import ClusterInventory, Node, in_cluster, take_survey
from pytest_vllm_repro.engine.program import Program
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.hardware.inventory import inventory
from pytest_vllm_repro.hardware.leases.lease import acquire_no_device
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.process.launcher import Command, Launcher
from pytest_vllm_repro.scenario.launch import Deadlines, Launch
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.trial.engines import Devices, TrialEngines
from pytest_vllm_repro.trial.plan import Plan
from pytest_vllm_repro.trial.pools.pool import DevicePool
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.verdict.faults import Fault, FaultKind

_ELSEWHERE = "run this test without --vllm-ray"


class RayPool(DevicePool):
    def __init__(
        self, address: str, progress: Callable[[str], None], install: Callable[[Spec], Build]
    ) -> None:
        self.inventory = inventory()  # until the cluster has been asked
        self._address = address
        self._install = install
        self._progress = progress
        self._info: ClusterInfo | Blocked | None = None
        self._survey: ClusterInventory | None = None

    def adapt(self, build: Build) -> Build:
        """Return the same vLLM on the cluster's version of Python, if it is ours to install."""
        info = self._reach(build)
        if not build.managed or build.python_version == info.minor_python:
            return build
        try:
            return self._install(replace(build.spec, python=info.minor_python))
        except Blocked as error:
            raise info.mismatch(build, str(error)) from None

    def _reach(self, build: Build) -> ClusterInfo:
        if build.spec.kind is Kind.IMAGE:
            raise Blocked(
                f"{build.spec.label} cannot be put on a running Ray cluster. Start Ray in that image on each "
                "node, and run pytest in one of those containers without --vllm."
            )
        if "ray" not in build.packages:
            raise Blocked(f"{build.spec.label} has no Ray; install the cluster's version in that environment")
        if self._info is None:
            try:
                self._info = ask_cluster(self._address, build, self._progress)
            except Blocked as error:
                self._info = error  # so that a wrong token costs its seconds once
        if isinstance(self._info, Blocked):
            raise Blocked(str(self._info))
        return self._info

    def require(self, plan: Plan, build: Build | None) -> None:
        if build:  # It takes a build's Ray to ask what the cluster has.
            self._surveyed(build).require(plan.needs, build.platform)

    def _surveyed(self, build: Build) -> ClusterInventory:
        info, _, extras = self._agree(build, ())
        if self._survey is None:
            with closing(info.join(build, extras)) as connection, in_cluster(self._address):
                self._survey = take_survey(connection, self._address, info.here)
            self.inventory = self._survey.inventory
        return self._survey

    def open(self, plan: Plan, build: Build, settings: Settings, *, warm: bool) -> TrialEngines:
        needs, survey = plan.needs, self._surveyed(build)
        info, packages, extras = self._agree(build, plan.packages)
        devices = _devices((survey.here, *survey.others), needs, build.platform, max(needs.count, 1))
        booking = Booking(info, survey, needs, settings.lease_timeout, self._progress)
        with ExitStack() as undo:
            lease = undo.enter_context(
                acquire_no_device("a test on a Ray cluster", devices[: max(needs.count, 1)])
            )
            launcher = Launcher(build, lease, packages, extras)
            engines = RemoteEngines(launcher, settings.deadlines(build), booking)
            undo.pop_all()
        if warm:
            engines.notes.append("started cold: engines on your own Ray cluster are not forked")
        return engines

    def _agree(self, build: Build, packages: Sequence[str]) -> tuple[ClusterInfo, list[str], Path | None]:
        info = self._reach(build)
        pin = info.ray_pin(build)
        try:
            extras = ensure_extras(build, [*packages, *pin], self._progress) if packages or pin else None
        except Blocked as error:
            raise (info.mismatch(build, str(error)) if pin else error) from None
        return info, [*packages, *pin], extras


class RemoteEngines(TrialEngines):
    joins_users_ray = True

    def __init__(self, launcher: Launcher, deadlines: Deadlines, booking: Booking) -> None:
        super().__init__(launcher, deadlines)
        self._booking = booking

    def cluster(self, nodes: int) -> Cluster:
        if self.clusters:
            raise Blocked(f"with --vllm-ray a test gets one cluster; {_ELSEWHERE}")
        build, lease, booking = self.launcher.build, self.launcher.lease, self._booking
        cluster = RemoteCluster(self.launcher, "ray-1", nodes, booking)
        self.clusters.append(cluster)
        with in_cluster(cluster.address):
            cluster.start()
        share = len(lease.devices) // nodes
        lease.devices = _devices(cluster.members, booking.needs, build.platform, share)
        members = ", ".join(node.ip for node in cluster.members)
        self.notes.append(f"ran on the nodes {members} of a cluster with Ray {booking.info.ray}")
        if build.platform == "cpu":
            self.notes.append(CPU_NOTE)
        for node in cluster.members:
            if node.settings:
                self.notes.append(f"workers on {node.ip} inherit from its Ray: {', '.join(node.settings)}")
        return cluster

    def command(
        self, program: Program, name: str, cluster: Cluster | None, devices: Devices
    ) -> tuple[Command, int]:
        launch = program.launch
        if not isinstance(cluster, RemoteCluster):
            raise Blocked(f"an engine without cluster= would use GPUs that Ray has not granted; {_ELSEWHERE}")
        if any(not server.stopped for server in self.servers):
            raise Blocked(
                f"with --vllm-ray a cluster runs one engine at a time; stop the first, or {_ELSEWHERE}"
            )
        if reason := escapes_reservation(launch):
            raise Blocked(f"with {reason}, vLLM would not keep to the GPUs that Ray granted; {_ELSEWHERE}")
        command = super().command(program, name, cluster, devices)
        if isinstance(launch.model, GeneratedModel):
            cluster.send(self.launcher.folder / name / "model")
        elif os.path.exists(launch.model):
            cluster.require_path(launch.model)
        return command

    def fault(self) -> Fault | None:
        """Also ask the cluster, since a test's client can fail of a lost node while the engine lives."""
        if super().fault() is None and self.servers and (trouble := self.clusters[0].trouble()):
            self.first_fault.record(lambda: Fault(FaultKind.INTERFERENCE, trouble))
        return self.first_fault.fault


def escapes_reservation(launch: Launch) -> str | None:
    if launch.value("distributed_executor_backend") not in (None, "ray"):
        return "another executor than Ray's"
    if launch.value("data_parallel_size") not in (None, "1"):
        return "data parallelism"
    return "VLLM_PLUGINS set" if "VLLM_PLUGINS" in launch.env else None


def _devices(nodes: Sequence[Node], needs: Requirement, platform: str, per_node: int) -> tuple[Device, ...]:
    """Which of a node's GPUs Ray grants shows only in the workers, so these stand for their kind."""
    return tuple(
        replace(device, uuid=f"{node.ip}/{number}")
        for node in nodes
        for number, device in enumerate(node.devices(needs, platform)[:per_node])
    )
