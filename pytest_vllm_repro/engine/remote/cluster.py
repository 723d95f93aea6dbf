"""A test's part of the user's Ray cluster. Nothing here starts, stops or configures Ray itself."""

import json
import shlex
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_vllm_repro.engine.cluster import CPU_SETTINGS, VLLM_WORKER, Cluster, write_plugin
from pytest_vllm_repro.engine.environment import ALWAYS, merge
from pytest_vllm_repro.engine.remote.address import client_env
from pytest_vllm_repro.engine.remote.contact import Contact
from pytest_vllm_repro.engine.remote.install import Installer
from pytest_vllm_repro.engine.remote.link import Link, LinkError
from pytest_vllm_repro.engine.remote.monitor import Monitor
from pytest_vllm_repro.engine.remote.nodes import Node, Survey, on_node
from pytest_vllm_repro.engine.site import Site
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.logs.reader import read_log
from pytest_vllm_repro.support.errors import Blocked

_RECONSIDER_SECONDS = 3.0
_RELEASE_SECONDS = 5.0


@dataclass(frozen=True)
class Booking:
    """What a test asks of the cluster, but for the number of nodes, which only its body knows."""

    contact: Contact
    survey: Survey
    needs: Requirement
    patience: float
    progress: Callable[[str], None]


class RemoteCluster(Cluster):
    def __init__(self, site: Site, name: str, nodes: int, booking: Booking) -> None:
        super().__init__(site, name, nodes)
        self.address = booking.contact.address
        self.members: Sequence[Node] = ()
        self._booking = booking
        self._link: Link | None = None
        self._monitor: Monitor | None = None
        self._group = ""

    def start(self, timeout: float) -> None:
        site, booking = self._site, self._booking
        booking.survey.require(booking.needs, site.build.platform, self.nodes)
        link = self._link = booking.contact.join(site.build, site.extras)
        self._reserve(link)
        link.call("visit", [node.id for node in self.members])
        monitor = Monitor(link, self.members, self.folder)
        for node in self.members:
            with on_node(node.ip, "make a scratch folder"):
                for folder in (self.folder, site.folder):
                    link.call("ask", node.id, "claim", str(folder))
                link.call("ask", node.id, "guard", str(monitor.pid_file(node)))
        self._monitor = monitor
        installer = Installer(link, site, self.members[0], self.folder, booking.progress)
        branches = [self._launcher_branch(node, installer.python_on(node), monitor) for node in self.members]
        (self.folder / "worker.sh").write_text("".join(['case "$* " in\n', *branches, "esac\nexit 1\n"]))
        self.send(self.folder / "worker.sh", self.folder / "alias", *filter(None, [self.plugin]))
        monitor.start()

    def stop(self) -> None:
        if self._monitor:
            self._monitor.stop()
        if self._link:
            with suppress(LinkError):
                self._link.call("release", timeout=_RELEASE_SECONDS)
            self._link.close()

    def send(self, *paths: Path) -> None:
        """Puts these files and folders at the same place on the other nodes."""
        assert self._link
        files = {
            str(file): str(file) for path in paths for file in (path, *path.rglob("*")) if file.is_file()
        }
        for node in self.members[1:]:
            with on_node(node.ip, "write the test's files"):
                self._link.call("send", node.id, files)

    def require_path(self, path: str) -> None:
        assert self._link
        for node in self.members[1:]:
            with on_node(node.ip, "look for the model"):
                if not self._link.call("ask", node.id, "exists", path):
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
        """Asks every node now, where `lost_node` knows only the past."""
        if not (self._link and self._monitor):
            return None
        if lost := self._monitor.roll_call():
            return lost
        for name, found in self._monitor.workers():
            if found and found["state"] == "T":
                return f"a signal from outside stopped {name}"
        try:
            state = self._link.call("group_state", timeout=20)
        except LinkError as error:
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
        write_plugin(self.folder / "placement", "ray_placement", "general", "register")
        if alias := self._site.build.env.get("PYTHONPATH"):
            shutil.copytree(alias, self.folder / "alias")
        if self.plugin is None:
            return {}
        write_plugin(self.plugin, "ray_on_cpu", "platform", "platform_class")
        apart = {"RAY_ON_CPU_SEVERAL_HOSTS": "1"} if self.nodes > 1 else {}
        return {**CPU_SETTINGS, **apart, "PYTHONPATH": str(self.plugin)}

    def _reserve(self, link: Link) -> None:
        booking, platform = self._booking, self._site.build.platform
        share = len(self._site.lease.devices) // self.nodes
        deadline, announced = time.monotonic() + booking.patience, False
        while True:
            free = {node["id"]: node["free"] for node in link.call("nodes")}
            chosen = booking.survey.choose(booking.needs, platform, self.nodes, free)
            # Asking anew loses our place in Ray's queue, so it is done only for other nodes.
            if chosen != self.members:
                self.members = chosen
                self._group = link.call("reserve", [node.ip for node in chosen for _ in range(share)])
            if link.call("reserved", _RECONSIDER_SECONDS):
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

    def _launcher_branch(self, node: Node, python: str, monitor: Monitor) -> str:
        """Ray takes one command for all of a job's workers, and tells each its node's address."""
        site, prefix = self._site, Path(python).parent.parent
        extras = {"PYTHONPATH": str(site.extras)} if site.extras and node is self.members[0] else {}
        own = {"PYTHONPATH": str(self.folder / "alias"), "TMPDIR": str(self.folder)}
        if "LD_PRELOAD" in site.build.env:
            own["LD_PRELOAD"] = str(prefix / "lib" / "libiomp5.so")
        env = merge(ALWAYS, extras, self._env, _network(node), own, {"PATH": str(prefix / "bin")})
        lines = [f"*{shlex.quote(f'--node-ip-address={node.ip} ')}*)"]
        if site.build.managed:
            lines.append("unset PYTHONPATH PYTHONDONTWRITEBYTECODE")
        for name, value in env.items():
            rest = f"${{{name}:+:${name}}}" if name in ("PATH", "PYTHONPATH", "LD_PRELOAD") else ""
            lines.append(f'export {name}={shlex.quote(value)}"{rest}"')
        lines.append(f"cut -d ' ' -f 1,22 /proc/$$/stat >>{monitor.pid_file(node)}")
        lines.append(f'exec {shlex.quote(python)} "$@";;\n')
        return "\n".join(lines)


def _network(node: Node) -> dict[str, str]:
    return {"VLLM_HOST_IP": node.host_ip, "GLOO_SOCKET_IFNAME": node.interface}
