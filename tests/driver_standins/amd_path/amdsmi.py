"""A stand-in for ROCm's `amdsmi`, answering from the folder in STANDIN_GPU_HOST."""

import enum
import os
from pathlib import Path

MIB = 2**20
IDLE_MIB = 285


class AmdSmiLibraryException(Exception):
    pass


class AmdSmiMemoryType(enum.IntEnum):
    VRAM = 0


def _host():
    return Path(os.environ["STANDIN_GPU_HOST"])


def _lines():
    return (_host() / "amd").read_text().splitlines()


def _device(handle):
    uuid, target, mib, _, state, name = _lines()[handle].split(" ", 5)
    if state == "lost":
        raise AmdSmiLibraryException("AMDSMI_STATUS_IO - I/O Error")
    return {"uuid": uuid, "target": target, "mib": int(mib), "name": name}


def _use(handle):
    files = (_host() / _device(handle)["uuid"]).glob("[0-9]*")
    sizes = {int(file.name): int(file.read_text().split()[0]) * MIB for file in files}
    return {pid: size for pid, size in sizes.items() if not pid or Path(f"/proc/{pid}/cwd").exists()}


def amdsmi_init():
    _lines()


def amdsmi_get_processor_handles():
    return list(range(len(_lines())))


def amdsmi_get_gpu_asic_info(handle):
    return {"market_name": _device(handle)["name"], "target_graphics_version": _device(handle)["target"]}


def amdsmi_get_gpu_device_uuid(handle):
    return _device(handle)["uuid"]


def amdsmi_get_gpu_driver_info(handle):
    return {"driver_version": "6.14.14"}


def amdsmi_get_gpu_enumeration_info(handle):
    # HIP's order need not be amdsmi's; here it is the reverse.
    return {
        "hip_id": len(_lines()) - 1 - handle,
        "hip_uuid": f"GPU-{handle:016x}",
        "drm_render": 128 + handle,
    }


def amdsmi_get_gpu_memory_total(handle, kind):
    return _device(handle)["mib"] * MIB


def amdsmi_get_gpu_memory_usage(handle, kind):
    return IDLE_MIB * MIB + sum(_use(handle).values())


def amdsmi_get_gpu_process_list(handle):
    return [{"pid": pid, "memory_usage": {"vram_mem": size}} for pid, size in _use(handle).items() if pid]
