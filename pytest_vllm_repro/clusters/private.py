"""A private Ray cluster: several nodes on this host, on loopback addresses of their own."""

import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from pytest_vllm_repro.builds.installer.dependencies import ray_requirement
from pytest_vllm_repro.clusters import worker_signs
from pytest_vllm_repro.clusters.cluster import (
    CPU_PLUGIN,
    CPU_SETTINGS,
    Cluster,
    check_nodes,
    copy_plugin,
)
from pytest_vllm_repro.guest import warm_ray
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.hardware.leases.ports import reserve_ports
from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.process.environment import merge
from pytest_vllm_repro.process.launcher import Command, Launcher, Running
from pytest_vllm_repro.process.tree import TICK, Exit, ProcessTree, scratch_dir
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.redact import learn_secret

STARTED = "Ray runtime started"
BOOTSTRAP_CONFIG = "provider: {type: local}"

_OBJECT_STORE_BYTES = 300_000_000
_EMPTYING_SECONDS = 3


class PrivateCluster(Cluster):
    folder: Path
    running: list[Running]

    def __init__(self, launcher: Launcher, name: str, nodes: int) -> None:
        check_nodes(launcher, nodes)
        if "ray" not in launcher.build.packages and launcher.build.image:
            # vLLM's images have had no Ray since 0.18.
            launcher.add_package(ray_requirement(launcher.build.platform, launcher.build.runs_like))
            launcher.lease.notes.append(
                "the image has no Ray, so one of the image's date was mounted into it"
            )
        elif "ray" not in launcher.build.packages:
            raise Blocked(f"{launcher.build.spec.label} has no Ray; install ray[cgraph] in that environment")
        self.nodes = nodes
        self._launcher = launcher
        self.name = name
        self._ports = reserve_ports(launcher.lease, 2)
        self.address = f"{_node_ip(0)}:{self._ports[0]}"
        self.folder = scratch_dir(launcher.lease)
        self.running = []
        self._nursery: Running | None = None
        self._env = self._prepare()
        self._services: set[psutil.Process] = set()
        self._emptied_at = 0.0
        self._earlier_logs: set[Path] = set()

    def start(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        devices = self._launcher.lease.devices
        share = len(devices) // self.nodes
        sockets = self.folder / "session_latest" / "sockets"
        for index in range(self.nodes):
            command = self._node_command(index, devices[index * share : (index + 1) * share])
            self.running.append(self._launcher.start(command, may_fork=False))
            if index == 0:
                self._open_nursery()  # Its fork server loads while the head starts.
            # Nodes take the first socket names that are free, so the next must wait for this one's.
            taken = [sockets / f"{name}.{index}" for name in ("raylet", "plasma_store")]
            self._await_node(index, deadline, or_files=taken if index else ())
        for index in range(self.nodes):
            self._await_node(index, deadline)
        self._services = self._processes()

    def _open_nursery(self) -> None:
        """Start the process from which a warm engine's workers are forked, with an engine's environment."""
        launcher = self._launcher
        if launcher.fork_servers is None or launcher.build.image:
            return
        env = merge(launcher.lease.env(), {"PYTHONSAFEPATH": "1"}, self.engine_env())
        nursery = launcher.start(launcher.command(f"{self.name}-nursery", warm_ray.WORKER_MODULE, [], env))
        if nursery.is_warm:
            self._nursery = nursery
        else:
            nursery.tree.stop()

    def trees(self) -> list[ProcessTree]:
        return [tree.tree for tree in (*self.running, self._nursery) if tree]

    def cold_workers(self) -> list[str]:
        reasons = self.folder / warm_ray.COLD_REASONS
        return reasons.read_text().splitlines() if reasons.exists() else []

    def _await_node(self, index: int, deadline: float, or_files: Sequence[Path] = ()) -> None:
        while STARTED not in (log := self.running[index].log.read_text(errors="replace")):
            if or_files and all(file.exists() for file in or_files):
                return
            if (lost := self.lost_node()) or time.monotonic() > deadline:
                last_lines = "\n".join(log.strip().splitlines()[-5:])
                why = lost or "--vllm-start-timeout passed"
                raise Blocked(f"Ray node {index} did not start: {why}. Its log ends:\n{last_lines}")
            time.sleep(TICK)

    def empty(self) -> bool:
        """Wait until the cluster is as it started, once its engines are stopped, and forget their past."""
        deadline = time.monotonic() + _EMPTYING_SECONDS
        while not (self._processes() <= self._services and self._launcher.lease.is_unused()):
            if time.monotonic() > deadline:
                return False
            time.sleep(TICK)
        self._emptied_at = time.monotonic()
        self._earlier_logs.update(self.worker_logs())
        (self.folder / warm_ray.COLD_REASONS).unlink(missing_ok=True)
        return self.lost_node() is None

    def stop(self) -> None:
        for tree in reversed(self.trees()):
            tree.stop()

    def engine_env(self) -> dict[str, str]:
        return {**self._env, "RAY_ADDRESS": self.address, "VLLM_HOST_IP": _node_ip(0)}

    def runs_workers(self) -> bool:
        for process in self._processes():
            with suppress(psutil.Error):
                if worker_signs.VLLM_WORKER.search(" ".join(process.cmdline()[:1])):
                    return True
        return False

    def lost_node(self) -> str | None:
        if self._nursery and self._nursery.tree.supervisor_lost:
            return "the supervisor of Ray's warm workers died, which says nothing about vLLM"
        for node in self.running:
            name, tree = node.command.name, node.tree
            if lost := worker_signs.lost_node(name, tree.exits(), supervisor_lost=tree.supervisor_lost):
                return lost
        return None

    def worker_cause(self) -> Cause | None:
        return worker_signs.worker_cause(self.worker_logs())

    def lost_worker_since(self, moment: float) -> bool:
        return bool(worker_signs.killed_worker(end for end in self._exits() if end.at > moment))

    def killed_worker(self) -> str | None:
        return worker_signs.killed_worker(self._exits())

    def worker_logs(self) -> list[Path]:
        return sorted(worker_signs.worker_logs(self.folder) - self._earlier_logs)

    def _processes(self) -> set[psutil.Process]:
        return {process for tree in self.trees() for process in tree.processes()}

    def _exits(self) -> Iterator[Exit]:
        for tree in self.trees():
            yield from (end for end in tree.exits() if end.at > self._emptied_at)

    def _prepare(self) -> dict[str, str]:
        token = secrets.token_hex(32)
        learn_secret(token)
        loopback = ",".join(["localhost", "127.0.0.1", *map(_node_ip, range(self.nodes))])
        env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_DEDUP_LOGS": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            # A driver would wait for idle workers to start, and they would outlive it.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_TMPDIR": str(self.folder),
            # Ray would otherwise kill our workers for the memory that other programs use.
            "RAY_memory_monitor_refresh_ms": "0",
            # At Ray's default of 15, a worker on a busy host is starved into what looks like a hang.
            "RAY_worker_niceness": "0",
            "no_grpc_proxy": loopback,
        }
        # A head that finds no such file in its home asks the clouds' metadata addresses where it is.
        (self.folder / "home").mkdir()
        (self.folder / "home" / "ray_bootstrap_config.yaml").write_text(BOOTSTRAP_CONFIG + "\n")
        if self._launcher.build.platform == "cpu":
            # With one path for every cluster, one fork server serves them all.
            self.plugin = CPU_PLUGIN
            if self._launcher.build.image:  # A container cannot mount every folder.
                self.plugin = self.folder / "plugin"
                copy_plugin(CPU_PLUGIN, self.plugin)
            env |= {**CPU_SETTINGS, "PYTHONPATH": str(self.plugin)}
        return env

    def _node_command(self, index: int, devices: Sequence[Device]) -> Command:
        args = [
            "start",
            "--block",
            f"--node-ip-address={_node_ip(index)}",
            f"--num-gpus={len(devices)}",
            f"--num-cpus={len(devices)}",
            f"--object-store-memory={_OBJECT_STORE_BYTES}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--dashboard-agent-listen-port=0",
            "--disable-usage-stats",
        ]
        if index == 0:
            args += ["--head", f"--port={self._ports[0]}", f"--ray-client-server-port={self._ports[1]}"]
            args += [f"--temp-dir={self.folder}", "--include-dashboard=false"]
        else:
            args.append(f"--address={self.address}")
        visible = self._launcher.lease.env(devices)
        if self._launcher.build.platform == "cpu":
            # Ray refuses to advertise more devices than it is allowed to see.
            visible["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(devices))))
        own = {"VLLM_HOST_IP": _node_ip(index), "HOME": str(self.folder / "home")}
        env = merge(visible, {} if self._launcher.build.image else _callers_caches(), self._env, own)
        return self._launcher.command(f"{self.name}-node-{index}", "ray.scripts.scripts", args, env)


def _node_ip(index: int) -> str:
    """Return a node's loopback address. Ray would rewrite 127.0.0.1 to the host's outward one."""
    return f"127.0.0.{index + 2}"


def _callers_caches() -> dict[str, str]:
    """Return the variables that lead workers from their private home to the caller's caches."""
    home = Path.home()
    usual = {"XDG_CACHE_HOME": home / ".cache", "TRITON_HOME": home}
    return {name: os.environ.get(name, str(path)) for name, path in usual.items()}
