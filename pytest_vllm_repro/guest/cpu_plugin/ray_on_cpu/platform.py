from typing import Any

from vllm.platforms.cpu import CpuPlatform

if not hasattr(CpuPlatform, "ray_device_key"):
    raise ImportError("this build's CpuPlatform has no ray_device_key, so it cannot be made to use Ray")


class RayCpuPlatform(CpuPlatform):  # type: ignore[misc]
    # The nodes advertise logical devices under this name, so workers are placed as they are on GPUs.
    ray_device_key = "GPU"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        backend = parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        if backend == "ray":
            parallel.distributed_executor_backend = backend
            parallel.worker_cls = "ray_on_cpu.worker.RayCpuWorker"
