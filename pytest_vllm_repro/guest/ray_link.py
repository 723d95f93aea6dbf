"""pytest's way into a running Ray cluster: one JSON request a line in, one JSON reply a line out.

This process is a Ray job that owns the placement group and one small actor on each node. It ends
when its input does, so whatever ends pytest makes Ray drop them all.
"""

from __future__ import annotations

import contextlib
import json
import os
import runpy
import socket
import sys
import threading
from pathlib import Path
from typing import Any

import ray

_CONTACT_SECONDS = 5
# Otherwise Ray hides every device from an actor that has reserved none.
_SEE_DEVICES = {f"RAY_EXPERIMENTAL_NOSET_{kind}_VISIBLE_DEVICES": "1" for kind in ("CUDA", "HIP", "ROCR")}


class Link:
    def __init__(self, address: str) -> None:
        self._address = address
        self._agents: dict[str, Any] = {}
        self._group: Any = None

    def wake(self) -> None:
        """Return once Ray is imported, so that a slow host is not taken for a silent cluster."""

    def hello(self) -> dict[str, Any]:
        """Describe the cluster without joining it, which works across versions of Ray and Python."""
        control = ray._raylet.GcsClient(address=self._address)
        stored = control.internal_kv_get(b"CLUSTER_METADATA", namespace=b"cluster", timeout=_CONTACT_SECONDS)
        versions = json.loads(stored)
        alive = [
            node for node in control.get_all_node_info(timeout=_CONTACT_SECONDS).values() if node.state == 0
        ]
        return {
            "ray": versions["ray_version"],
            "python": versions["python_version"],
            "nodes": [node.node_manager_address for node in alive],
            "here": [node.node_manager_address for node in alive if _is_here(node)],
        }

    def join(self, here: str) -> None:
        ray.init(self._address, _node_ip_address=here, log_to_driver=False, logging_level="error")

    def nodes(self) -> list[dict[str, Any]]:
        free = ray._private.state.available_resources_per_node()
        return [
            {
                "id": node["NodeID"],
                "ip": node["NodeManagerAddress"],
                "gpus": int(node["Resources"].get("GPU", 0)),
                "free": int(free.get(node["NodeID"], {}).get("GPU", 0)),
            }
            for node in ray.nodes()
            if node["Alive"]
        ]

    def reserve(self, ips: list[str]) -> str:
        """Ask for one GPU at each of these addresses, in place of any earlier request."""
        self.release()
        self._group = ray.util.placement_group([{"GPU": 1, f"node:{ip}": 0.001} for ip in ips])
        return str(self._group.id.hex())

    def reserved(self, seconds: float) -> bool:
        return bool(self._group.wait(seconds))

    def group_state(self) -> str:
        return str(ray.util.placement_group_table(self._group)["state"])

    def release(self) -> None:
        if self._group is not None:
            ray.util.remove_placement_group(self._group)
            self._group = None

    def visit(self, nodes: list[str]) -> None:
        # Loaded as a script, the class is pickled by value: the nodes have none of our files.
        agent = runpy.run_path(str(Path(__file__).with_name("ray_agent.py")))["Agent"]
        for node in set(nodes) - self._agents.keys():
            self._agents[node] = (
                ray.remote(agent)
                .options(
                    num_cpus=0,
                    max_concurrency=4,
                    runtime_env={"env_vars": _SEE_DEVICES},
                    scheduling_strategy=ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                        node, soft=False
                    ),
                )
                .remote()
            )

    def ask(self, node: str, method: str, *args: Any) -> Any:
        return ray.get(getattr(self._agents[node], method).remote(*args))

    def send(self, node: str, files: dict[str, str]) -> None:
        """Send files to a node. `files` maps paths on the node to paths here."""
        self.ask(node, "write", {there: Path(here).read_bytes() for there, here in files.items()})


def _is_here(node: Any) -> bool:
    """Return whether a driver here can use the node: it needs its socket and an address of this host."""
    with contextlib.suppress(OSError), socket.socket() as trial:
        trial.bind((node.node_manager_address, 0))
        return os.access(node.raylet_socket_name, os.W_OK)
    return False


def main() -> None:
    link, replying = Link(sys.argv[1]), threading.Lock()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints as it likes.

    def answer(request: dict[str, Any]) -> None:
        try:
            reply = {"result": getattr(link, request["method"])(*request["args"])}
        except Exception as error:
            cause = getattr(error, "cause", None) or error
            reply = {"error": f"{type(cause).__name__}: {cause}"}
        with replying:
            replies.write(json.dumps({"id": request["id"], **reply}) + "\n")
            replies.flush()

    for line in sys.stdin:
        threading.Thread(target=answer, args=(json.loads(line),), daemon=True).start()
    os._exit(0)  # An orderly shutdown would wait for a cluster that may be gone.


if __name__ == "__main__":
    main()
