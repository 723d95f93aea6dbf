"""A test's part of the user's Ray cluster. Nothing here starts, stops or configures Ray itself."""

import json
import shlex
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_repro.clusters.cluster import (
    CPU_PLUGIN,
    CPU_SETTINGS,
    PLACEMENT_PLUGIN,
    Cluster,
    check_nodes,
    copy_plugin,
)
from pytest_vllm_repro.clusters.remote.address import client_env
from pytest_vllm_repro.clusters.remote.connection import RayCallError, RayConnection
from pytest_vllm_repro.clusters.remote.info import ClusterInfo
from pytest_vllm_repro.clusters.remote.install import Installer
from pytest_vllm_repro.clusters.remote.monitor import NodeMonitor
from pytest_vllm_repro.clusters.remote.nodes import ClusterInventory, Node, on_node
from pytest_vllm_repro.clusters.worker_signs import VLLM_WORKER
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.logs.reader import read_log
from pytest_vllm_repro.process.environment import ALWAYS, merge
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.process.tree import scratch_dir
from pytest_vllm_repro.support.errors import Blocked

_RECONSIDER_SECONDS = 3.0
_RELEASE_SECONDS = 5.0


@dataclass(frozen=True)
class Booking:
    """What a test asks of the cluster, but for the number of nodes, which only its body knows."""

    info: ClusterInfo
    survey: ClusterInventory
    needs: Requirement
    patience: float
    progress: Callable[[str], None]


class RemoteCluster(Cluster):
    folder: Path

    def __init__(self, launcher: Launcher, name: str, nodes: int, booking: Booking) -> None:
        check_nodes(launcher, nodes)
        self.name, self.nodes, self._launcher = name, nodes, launcher
        self.folder = scratch_dir(launcher.lease)
        self.plugin = self.folder / "plugin" if launcher.build.platform == "cpu" else None
        self._env = self._prepare()
        self.address = booking.info.address
        self.members: Sequence[Node] = ()
        self._booking = booking
        self._connection: RayConnection | None = None
        self._monitor: NodeMonitor | None = None
        self._group = ""

    def start(self) -> None:
        launcher, booking = self._launcher, self._booking
        booking.survey.require(booking.needs, launcher.build.platform, self.nodes)
        connection = self._connection = booking.info.join(launcher.build, launcher.extras)
        self._reserve(connection)
        connection.call("visit", [node.id for node in self.members])
        monitor = NodeMonitor(connection, self.members, self.folder)
        for node in self.members:
            with on_node(node.ip, "make a scratch folder"):
                for folder in (self.folder, launcher.folder):
                    connection.call("ask", node.id, "claim", str(folder))
                connection.call("ask", node.id, "guard", str(monitor.pid_file(node)))
        self._monitor = monitor
        installer = Installer(connection, launcher, self.members[0], self.folder, booking.progress)
        branches = [self._launcher_branch(node, installer.python_on(node), monitor) for node in self.members]
        (self.folder / "worker.sh").write_text("".join(['case "$* " in\n', *branches, "esac\nexit 1\n"]))
        self.send(self.folder / "worker.sh", self.folder / "alias", *filter(None, [self.plugin]))
        monitor.start()

    def stop(self) -> None:
        if self._monitor:
            self._monitor.stop()
        if self._connection:
            with suppress(RayCallError):
                self._connection.call("release", timeout=_RELEASE_SECONDS)
            self._connection.close()

    def send(self, *paths: Path) -> None:
        """Put these files and folders at the same place on the other nodes."""
        assert self._connection
        files = {
            str(file): str(file) for path in paths for file in (path, *path.rglob("*")) if file.is_file()
        }
        for node in self.members[1:]:
            with on_node(node.ip, "write the test's files"):
                self._connection.call("send", node.id, files)

    def require_path(self, path: str) -> None:
        assert self._connection
        for node in self.members[1:]:
            with on_node(node.ip, "look for the model"):
                if not self._connection.call("ask", node.id, "exists", path):
                    raise Blocked(
                        f"Ray node {node.ip} has no {path}; copy the model there, or use a hub name"
                    )

    def engine_env(self) -> dict[str, str]:
        here = self.members[0]
        placement = {
            "address": self.address,
            "ip": here.ip,
            "group": self._group,
            "launcher": f"sh {self.folder / 'worker.sh'}",
        }
        own = {"PYTEST_VLLM_REPRO_RAY": json.dumps(placement), "PYTHONPATH": str(self.folder / "placement")}
        return merge(self._env, client_env(self.address), _network(here), own)

    def runs_workers(self) -> bool:
        assert self._monitor
        if lost := self._monitor.roll_call():
            raise Blocked(lost)
        return any(found and VLLM_WORKER.search(found["title"]) for _, found in self._monitor.workers())

    def lost_node(self) -> str | None:
        return self._monitor.lost if self._monitor else None

    def trouble(self) -> str | None:
        """Ask every node now whether it is there. `lost_node` knows only the past."""
        if not (self._connection and self._monitor):
            return None
        if lost := self._monitor.roll_call():
            return lost
        for name, found in self._monitor.workers():
            if found and found["state"] == "T":
                return f"a signal from outside stopped {name}"
        try:
            state = self._connection.call("group_state", timeout=20)
        except RayCallError as error:
            return f"the Ray head at {self.address} is gone, which says nothing about vLLM ({error})"
        return None if state == "CREATED" else f"Ray took the test's devices away: their group is {state}"

    def worker_cause(self) -> Cause | None:
        assert self._monitor
        self._monitor.roll_call()
        # A Python exception reaches the driver with the call that failed; a native crash may not.
        causes = (read_log(log).cause for log in self._monitor.logs())
        return next((cause for cause in causes if cause and cause.exception.startswith("SIG")), None)

    def killed_worker(self) -> str | None:
        assert self._monitor
        ended = (name for name, found in self._monitor.workers() if found is None)
        return next((f"{name} ended, and no log gives a reason" for name in ended), None)

    def worker_logs(self) -> list[Path]:
        if self._monitor is None:
            return []
        self._monitor.roll_call()
        return self._monitor.logs()

    def _prepare(self) -> dict[str, str]:
        copy_plugin(PLACEMENT_PLUGIN, self.folder / "placement")
        if (alias := self._launcher.build.env.get("PYTHONPATH")) and not self._launcher.build.edit:
            shutil.copytree(alias, self.folder / "alias")
        if self.plugin is None:
            return {}
        copy_plugin(CPU_PLUGIN, self.plugin)
        apart = {"RAY_ON_CPU_SEVERAL_HOSTS": "1"} if self.nodes > 1 else {}
        return {**CPU_SETTINGS, **apart, "PYTHONPATH": str(self.plugin)}

    def _reserve(self, connection: RayConnection) -> None:
        booking, platform = self._booking, self._launcher.build.platform
        share = len(self._launcher.lease.devices) // self.nodes
        deadline, announced = time.monotonic() + booking.patience, False
        while True:
            free = {node["id"]: node["free"] for node in connection.call("nodes")}
            chosen = booking.survey.choose(booking.needs, platform, self.nodes, free)
            # Asking anew loses our place in Ray's queue, so it is done only for other nodes.
            if chosen != self.members:
                self.members = chosen
                self._group = connection.call("reserve", [node.ip for node in chosen for _ in range(share)])
            if connection.call("reserved", _RECONSIDER_SECONDS):
                return
            wanted = f"{share} GPU{'s' * (share > 1)} on each of {', '.join(node.ip for node in chosen)}"
            if time.monotonic() > deadline:
                raise Blocked(
                    f"Ray did not grant {wanted} in {booking.patience:g} s (--vllm-lease-timeout); "
                    "`ray status` shows what holds them"
                )
            if not announced:
                booking.progress(f"waiting for Ray to grant {wanted}")
                announced = True

    def _launcher_branch(self, node: Node, python: str, monitor: NodeMonitor) -> str:
        """Return one node's branch of the single command that Ray runs for all of a job's workers."""
        launcher, prefix = self._launcher, Path(python).parent.parent
        extras = {"PYTHONPATH": str(launcher.extras)} if launcher.extras and node is self.members[0] else {}
        own = {"PYTHONPATH": str(self.folder / "alias"), "TMPDIR": str(self.folder)}
        if launcher.build.edit and python == str(launcher.build.python):  # Other nodes install the edit.
            own["PYTHONPATH"] = launcher.build.env["PYTHONPATH"]
        if "LD_PRELOAD" in launcher.build.env:
            own["LD_PRELOAD"] = str(prefix / "lib" / "libiomp5.so")
        env = merge(ALWAYS, extras, self._env, _network(node), own, {"PATH": str(prefix / "bin")})
        lines = [f"*{shlex.quote(f'--node-ip-address={node.ip} ')}*)"]
        if launcher.build.managed:
            lines.append("unset PYTHONPATH PYTHONDONTWRITEBYTECODE")
        for name, value in env.items():
            rest = f"${{{name}:+:${name}}}" if name in ("PATH", "PYTHONPATH", "LD_PRELOAD") else ""
            lines.append(f'export {name}={shlex.quote(value)}"{rest}"')
        lines.append(f"cut -d ' ' -f 1,22 /proc/$$/stat >>{monitor.pid_file(node)}")
        lines.append(f'exec {shlex.quote(python)} "$@";;\n')
        return "\n".join(lines)


def _network(node: Node) -> dict[str, str]:
    return {"VLLM_HOST_IP": node.host_ip, "GLOO_SOCKET_IFNAME": node.interface}
