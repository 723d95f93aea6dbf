"""What the cluster's nodes have, and which of them suit a test."""

import json
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pynvml

from pytest_vllm_repro.clusters.remote.connection import RayCallError, RayConnection
from pytest_vllm_repro.hardware.cpu import logical_devices
from pytest_vllm_repro.hardware.device import Device, Inventory
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.support.errors import Blocked, Unavailable
from pytest_vllm_repro.support.paths import PACKAGE_DIR

# Our own inventory runs on each node, so that a GPU is judged there as it is here. Ray brings psutil.
_INVENTORY_FILES = ("amd.py", "device.py", "inventory.py", "nvidia.py", "visibility.py")
_TAKE_INVENTORY = (
    "import dataclasses, json, ray; from pytest_vllm_repro.hardware.inventory import inventory; "
    "print(json.dumps(dataclasses.asdict(inventory())))"
)


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    gpus: int
    """As many as Ray offers, which need not be real."""
    inventory: Inventory
    python: str = ""
    machine: str = ""
    host_ip: str = ""
    interface: str = ""
    settings: Sequence[str] = ()
    """The VLLM_ variables with which its Ray was started, and which its workers inherit."""

    def devices(self, needs: Requirement, platform: str) -> tuple[Device, ...]:
        """Return a node's GPUs if all of them suit, since Ray chooses among them."""
        if platform == "cpu":
            found = logical_devices(self.gpus)
        elif len(needs.candidates(self.inventory, platform)) == len(self.inventory.devices):
            found = self.inventory.devices
        else:
            found = ()
        return found[: self.gpus]


@dataclass(frozen=True)
class ClusterInventory:
    address: str
    here: Node
    others: tuple[Node, ...]

    @property
    def inventory(self) -> Inventory:
        devices = [device for node in (self.here, *self.others) for device in node.inventory.devices]
        return replace(self.here.inventory, devices=tuple(devices))

    def describe(self, *, memory: bool = False) -> str:
        kinds = Counter(_kind(node, memory) for node in (self.here, *self.others))
        nodes = "; ".join(f"{count} node{'s' * (count > 1)} with {kind}" for kind, count in kinds.items())
        return f"the Ray cluster at {self.address} has {nodes}"

    def require(self, needs: Requirement, platform: str, nodes: int | None = None) -> None:
        """Skip unless the devices are there: in all, or split evenly over `nodes` nodes."""
        found = self.describe(memory=bool(needs.memory_gib))
        if needs.count == 0 and platform != "cpu":
            raise Unavailable(f"needs a CPU build; this one is for {platform}")
        if platform == "cpu" and not needs.runs_on_cpu:
            raise Unavailable(f"needs {needs.describe()}; this is a CPU build, and {found}")
        count = max(needs.count, 1)
        offers = [len(node.devices(needs, platform)) for node in (self.here, *self.others)]
        share = count // nodes if nodes else 1
        if sum(offers) < count or sum(offer >= share for offer in offers) < (nodes or 1):
            if lost := [loss for node in (self.here, *self.others) for loss in node.inventory.lost]:
                raise Blocked(f"needs {needs.describe()}; {found}. Reset what was lost: {'; '.join(lost)}")
            wanted = needs.describe()
            if platform == "cpu":
                wanted = f"{count} logical GPU{'s' * (count > 1)} (`ray start --num-gpus=N` offers them)"
            raise Unavailable(f"needs {wanted}{f' on {nodes} nodes' if nodes else ''}; {found}")
        if offers[0] < share:
            raise Blocked(
                f"vLLM's first worker has to be on pytest's node, and {self.here.ip} has "
                f"{_kind(self.here, bool(needs.memory_gib))}; run pytest on a node that suits the test"
            )

    def choose(
        self, needs: Requirement, platform: str, nodes: int, free: Mapping[str, int]
    ) -> tuple[Node, ...]:
        """Return pytest's node, and then others that suit, those with free GPUs first."""
        share = max(needs.count, 1) // nodes
        suitable = [node for node in self.others if len(node.devices(needs, platform)) >= share]
        alive = [node for node in suitable if node.id in free]
        if self.here.id not in free or len(alive) < nodes - 1:
            gone = ", ".join(node.ip for node in (self.here, *suitable) if node.id not in free)
            raise Blocked(f"Ray node {gone} has left the cluster, which says nothing about vLLM")
        return (self.here, *sorted(alive, key=lambda node: free[node.id] < share)[: nodes - 1])


@contextmanager
def on_node(ip: str, doing: str) -> Iterator[None]:
    try:
        yield
    except RayCallError as error:
        raise Blocked(f"cannot {doing} on Ray node {ip}: {error}") from None


@contextmanager
def in_cluster(address: str) -> Iterator[None]:
    try:
        yield
    except RayCallError as error:
        raise Blocked(f"the Ray cluster at {address} failed ({error}); see `ray status`") from None


def take_survey(connection: RayConnection, address: str, here: str) -> ClusterInventory:
    """Describe the nodes that offer a GPU. The others can run no worker, so nothing starts on them."""
    listed = connection.call("nodes")
    if twice := [ip for ip, count in Counter(node["ip"] for node in listed).items() if count > 1]:
        raise Blocked(f"several Ray nodes have the address {twice[0]}, and vLLM needs one for each")
    connection.call("visit", [node["id"] for node in listed if node["gpus"]])
    nodes = {node["ip"]: _examine(connection, node) for node in listed}
    return ClusterInventory(address, nodes.pop(here), tuple(nodes[ip] for ip in sorted(nodes)))


def _examine(connection: RayConnection, listed: dict[str, Any]) -> Node:
    node = Node(listed["id"], listed["ip"], listed["gpus"], Inventory())
    if not node.gpus:
        return node
    folder = f"/tmp/vr-{secrets.token_hex(6)}"
    files = {f"{folder}/pynvml.py": str(Path(pynvml.__file__))}
    package = f"{folder}/{PACKAGE_DIR.name}"
    # Any empty module will do for the package's own, which imports too much.
    files[f"{package}/__init__.py"] = str(PACKAGE_DIR / "hardware" / "__init__.py")
    files |= {f"{package}/hardware/{name}": str(PACKAGE_DIR / "hardware" / name) for name in _INVENTORY_FILES}
    with on_node(node.ip, "look at the devices"):
        facts = connection.call("ask", node.id, "describe", node.ip)
        connection.call("ask", node.id, "claim", folder)
        connection.call("send", node.id, files)
        command = [facts["python"], "-c", f"import sys; sys.path.insert(0, {folder!r}); {_TAKE_INVENTORY}"]
        found = json.loads(connection.call("ask", node.id, "run", command, {}).splitlines()[-1])
    devices = tuple(Device(**device) for device in found["devices"])
    return replace(node, inventory=Inventory(**{**found, "devices": devices}), **facts)


def _kind(node: Node, memory: bool) -> str:
    if not node.gpus:
        return "no GPU on offer"
    if not node.inventory.devices:
        return f"{node.gpus} logical GPU{'s' * (node.gpus > 1)} and no real one"
    offered = f", of which Ray offers {node.gpus}" if node.gpus < len(node.inventory.devices) else ""
    return node.inventory.describe(memory=memory) + offered
