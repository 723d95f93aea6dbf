"""Everything that runs for one trial: its lease, its engines and its Ray clusters."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Literal

from pytest_vllm_repro.clusters.cluster import CPU_NOTE, Cluster, NoCluster
from pytest_vllm_repro.clusters.private import PrivateCluster
from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.engine.program import Place, Program, equal_share
from pytest_vllm_repro.engine.server import Server
from pytest_vllm_repro.engine.traffic.recording import Exchange
from pytest_vllm_repro.engine.vllm_serve import VllmServe
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.hardware.leases.ports import reserve_ports
from pytest_vllm_repro.process.environment import merge
from pytest_vllm_repro.process.launcher import Command, Launcher
from pytest_vllm_repro.process.warm.fork_servers import cold_children
from pytest_vllm_repro.scenario.launch import Deadlines
from pytest_vllm_repro.simulator.covers import Covers, covered_on
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.verdict.faults import Fault, FaultKind, FirstFault

Devices = Sequence[Device] | None


def _may_hide_a_failure(variable: str, value: str) -> bool:
    """A search path may supply what the build lacks, and a quiet log leaves out vLLM's warning."""
    return not variable.startswith("VLLM_") or ("LOGGING" in variable and value != "DEBUG")


class TrialEngines:
    joins_users_ray = False

    def __init__(self, launcher: Launcher, deadlines: Deadlines, spare: PrivateCluster | None = None) -> None:
        self.launcher = launcher
        self.deadlines = deadlines
        self.first_fault = FirstFault()
        self.servers: list[Server] = []
        self.clusters: list[Cluster] = []
        self.references: list[TrialEngines] = []
        """Engines of other builds, with whose replies these are compared."""
        self.notes = launcher.notes
        self.given_paths: dict[str, str] = {}
        self.test_began = 0.0
        """When the current test began. A shared engine has served earlier ones too."""
        self.blamed: Exchange | None = None
        """The latest reply on which a test failed."""
        self._spare = spare
        self._reuses_cluster = False

    def serve(self, program: Program, cluster: Cluster | None = None, name: str | None = None) -> Engine:
        """Start a program, and return it once it serves, or has ended well if it is meant to end."""
        if cluster is not None and cluster not in self.clusters:
            raise BadInput(f"cluster={cluster!r}: give what vllm_cluster(nodes=N) returned in this test")
        if cluster is None and program.needs_ray:
            # vLLM would otherwise join the user's own Ray, or start a head that calls outside addresses.
            cluster = self.cluster(1)
        server = self._start(program, name or f"{program.folder_name}-{len(self.servers) + 1}", cluster, None)
        server.wait_until_ready()
        if cluster is not None and not server.stopped and not cluster.runs_workers():
            raise Blocked(
                "the engine serves, but not through Ray: no worker runs on the cluster, so the test missed "
                "its path. Look in the log for the executor that this build chose."
            )
        return Engine(server)

    def start_peers(self, programs: Mapping[str, Program]) -> list[Server]:
        """Launch engines that serve only once all are up. Each gets an equal share of the devices."""
        return [
            self._start(program, name, None, equal_share(self.launcher.lease.devices, rank, len(programs)))
            for rank, (name, program) in enumerate(programs.items())
        ]

    def _start(self, program: Program, name: str, cluster: Cluster | None, devices: Devices) -> Server:
        program.prepare(self.launcher)
        command, port = self.command(program, name, cluster, devices)
        self.given_paths |= program.given_paths()
        if self.launcher.fork_servers and program.why_not_warm:
            self.notes.append(f"started cold: {program.why_not_warm}")
        running = self.launcher.start(command, may_fork=not program.why_not_warm)
        server = Server(
            program, running, port, cluster or NoCluster(), self.first_fault, self.launcher, self.deadlines
        )
        server.start = replace(
            server.start,
            follows=[earlier.name for earlier in self.servers if earlier.has_served],
            replaces=[earlier.name for earlier in self.servers if earlier.stopped],
        )
        self.servers.append(server)
        if self.launcher.simulation:
            self.launcher.simulation.watch_for_gaps(self.first_fault, lambda: server.stopped)
        return server

    def command(
        self, program: Program, name: str, cluster: Cluster | None, devices: Devices
    ) -> tuple[Command, int]:
        """Return the engine's command and its HTTP port."""
        launcher, lease = self.launcher, self.launcher.lease
        devices, [port] = devices or program.share_of(lease.devices), reserve_ports(lease)
        folder, platform = launcher.folder / name, launcher.build.platform
        module, args, env = program.invocation(
            Place(folder, port, self._peer_port, devices, lease.env(devices), platform, cluster)
        )
        env = merge(env, cluster.engine_env() if cluster else {}, dict(program.launch.env))
        return launcher.command(name, module, args, env), port

    def cluster(self, nodes: int) -> Cluster:
        name = f"ray-{len(self.clusters) + 1}"
        cluster = self._take_spare(nodes) or PrivateCluster(self.launcher, name, nodes)
        self.clusters.append(cluster)
        if self.launcher.build.platform == "cpu":
            self.notes.append(CPU_NOTE)
        if not cluster.running:
            cluster.start(self.deadlines.start)
        return cluster

    def _take_spare(self, nodes: int) -> PrivateCluster | None:
        spare, self._spare = self._spare, None
        if spare is None:
            return None
        if type(nodes) is not int or spare.nodes != nodes or spare.lost_node():
            spare.stop()
            return None
        self._reuses_cluster = True
        self.notes.append("its Ray cluster had served an earlier test")
        return spare

    def pass_on_cluster(self) -> "TrialEngines | None":
        """Stop the engines. Return the next test's, on the same lease, if it can have this Ray cluster."""
        if self.launcher.fork_servers is None or self.launcher.build.image or len(self.clusters) != 1:
            return None
        if self.first_fault.fault and self.first_fault.fault.kind is FaultKind.HANG:
            return None  # Getting the stacks may have ended Ray's own processes.
        self._stop_engines()
        [cluster] = self.clusters
        if not (isinstance(cluster, PrivateCluster) and cluster.empty()):
            return None
        if self.launcher.simulation:
            self.launcher.simulation.report.forget()
        return TrialEngines(replace(self.launcher), self.deadlines, cluster)

    @property
    def covers(self) -> Covers:
        simulation = self.launcher.simulation
        return covered_on(simulation.host, simulation.report.read()) if simulation else Covers()

    @property
    def has_served(self) -> bool:
        return any(server.has_served for server in self.servers)

    @property
    def started(self) -> Literal["cold", "warm"] | None:
        if self._reuses_cluster or any(server.running.is_warm for server in self.servers):
            return "warm"
        return "cold" if self.servers else None

    def log_of_import(self) -> Path | None:
        """Return the log of a warm `vllm serve` that nothing of the test's own has helped to import."""
        logs = (
            server.running.log
            for server in self.servers
            if server.running.is_warm and isinstance(server.program, VllmServe)
            if not any(starmap(_may_hide_a_failure, server.program.launch.env.items()))
        )
        return None if self.launcher.extras else next(logs, None)

    @property
    def has_pending_requests(self) -> bool:
        return any(server.client.is_busy() for server in self.servers)

    def fault(self) -> Fault | None:
        """Return the first fault up to this moment."""
        for server in self.servers:
            server.watch.look()
        return self.first_fault.fault

    def prove_alive(self) -> None:
        """Raise EngineFault unless every engine generates, and answers what any client has asked of it."""
        for server in self.servers:
            patience = max(self.deadlines.start, 2 * self.deadlines.hang)
            server.await_pending(patience)
            server.prove_alive()
            if server.await_pending(patience):
                server.prove_alive()

    def note_cold_children(self) -> None:
        for server in self.servers:
            if server.running.is_warm:
                self.notes += cold_children(server.running.log)
        for cluster in self.clusters:
            self.notes += cluster.cold_workers()

    def exchanges(self) -> list[Exchange]:
        every = (exchange for server in self.servers for exchange in server.client.recording.exchanges())
        return sorted(every, key=lambda exchange: exchange.sent)

    def stop(self) -> None:
        """End the processes, and keep their logs until `close`."""
        with ExitStack() as stopping:
            for cluster in self.clusters:
                stopping.callback(cluster.stop)
            self._stop_engines()

    def _stop_engines(self) -> None:
        for server in self.servers:
            server.watch.end()
        with ExitStack() as stopping:
            for server in self.servers:
                stopping.callback(server.shut_down)

    def close(self) -> None:
        try:
            self.stop()
        finally:
            self.launcher.lease.release()

    @cached_property
    def _peer_port(self) -> int:
        return reserve_ports(self.launcher.lease)[0]
