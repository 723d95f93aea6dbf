import os

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class RayCpuWorker(CPUWorker):  # type: ignore[misc]
    def init_device(self) -> None:
        # The Ray executor reads this attribute, which only GPU workers set.
        self.device = torch.device("cpu")
        if os.environ.get("RAY_ON_CPU_SEVERAL_HOSTS"):
            _talk_through_gloo()
        super().init_device()


def _talk_through_gloo() -> None:
    """Make CPU workers use gloo. Under Ray they take it for granted that they share /dev/shm."""
    from vllm.distributed.device_communicators import cpu_communicator

    if hasattr(cpu_communicator.CpuCommunicator, "_all_group_ranks_share_shm_group_name"):
        cpu_communicator.CpuCommunicator._all_group_ranks_share_shm_group_name = lambda self: False
    elif hasattr(cpu_communicator, "_CPUSHMDistributed"):
        cpu_communicator._CPUSHMDistributed = lambda communicator: torch.distributed
    else:
        raise ImportError(
            f"{cpu_communicator.__name__} has neither _all_group_ranks_share_shm_group_name nor "
            "_CPUSHMDistributed, so this build's CPU workers cannot be spread over several hosts"
        )
