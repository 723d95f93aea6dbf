"""What a trial needs of a Ray cluster, and what private clusters share with the user's own."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.process.launcher import Launcher, Running
from pytest_vllm_repro.process.tree import ProcessTree
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.paths import GUEST_DIR

# With one of these on PYTHONPATH, vLLM finds the plugin in it.
CPU_PLUGIN, PLACEMENT_PLUGIN = GUEST_DIR / "cpu_plugin", GUEST_DIR / "placement_plugin"
CPU_NOTE = "Ray ran on a CPU build through a platform plugin, with logical devices in place of GPUs"
CPU_SETTINGS = {
    "OMP_NUM_THREADS": "1",
    # Workers would compile their sampler during the first request, which can outlast the hang deadline.
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_RAY_COMPILED_DAG_CHANNEL_TYPE": "shm",
}


class Cluster(Protocol):
    """Pass it to `vllm_serve` as `cluster=`. The defaults are those of a cluster with nothing to tell."""

    name: str = ""
    nodes: int = 0
    address: str = ""
    folder: Path | None = None
    plugin: Path | None = None
    """The folder that lets a CPU build use Ray."""
    running: Sequence[Running] = ()
    """The nodes that run on this host."""

    def __repr__(self) -> str:
        return f"<Ray cluster of {self.nodes} at {self.address}>"

    def engine_env(self) -> dict[str, str]:
        return {}

    def trees(self) -> list[ProcessTree]:
        """Return the cluster's process trees on this host."""
        return []

    def cold_workers(self) -> list[str]:
        """Return why workers of a warm engine were not forked."""
        return []

    def runs_workers(self) -> bool:
        return False

    def lost_node(self) -> str | None:
        """Describe a lost node from what is known already, since this is asked all the time."""
        return None

    def trouble(self) -> str | None:
        """Return why a fault may say nothing about vLLM. This is asked once, at the fault."""
        return None

    def lost_worker_since(self, moment: float) -> bool:
        return False

    def killed_worker(self) -> str | None:
        return None

    def worker_cause(self) -> Cause | None:
        return None

    def worker_logs(self) -> list[Path]:
        return []

    def stop(self) -> None:
        return


class NoCluster(Cluster):
    """For an engine that does not use Ray."""


def check_nodes(launcher: Launcher, nodes: int) -> None:
    devices = launcher.lease.devices
    if isinstance(nodes, bool) or not isinstance(nodes, int) or nodes < 1:
        raise BadInput(f"vllm_cluster(nodes={nodes!r}): give a whole number, 1 or more")
    if len(devices) % nodes:
        raise BadInput(
            f"{len(devices)} device(s) cannot be split evenly over {nodes} Ray nodes; "
            f"the gpu marker's count is the total, so use @pytest.mark.gpu(count={nodes})"
        )


def copy_plugin(plugin: Path, folder: Path) -> None:
    shutil.copytree(plugin, folder, ignore=shutil.ignore_patterns("__pycache__"))
