import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class RayCpuWorker(CPUWorker):  # type: ignore[misc]
    def init_device(self) -> None:
        # The Ray executor reads this attribute, which only GPU workers set.
        self.device = torch.device("cpu")
        super().init_device()
