"""AMD GPUs, through the `amdsmi` package that comes with ROCm.

The package raises whatever it likes (KeyError at import, without ROCm), hence the broad handlers.
"""

import contextlib
import io
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_vllm_repro.hardware.device import GIB, Device, Inventory, Usage, or_none
from pytest_vllm_repro.hardware.visibility import select

_handles: dict[str, Any] = {}


@dataclass(frozen=True)
class _Card:
    hip_id: int
    rocr_uuid: str
    device: Device | None = None
    lost: str | None = None


def survey() -> Inventory:
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # It prints when its library is missing.
            import amdsmi
        amdsmi.amdsmi_init()
        handles = amdsmi.amdsmi_get_processor_handles()
    except Exception as error:
        if not Path("/dev/kfd").exists():
            return Inventory()
        fix = "install the amdsmi package of this host's ROCm beside pytest"
        return Inventory(problem=f"this host has an AMD GPU driver, but amdsmi fails ({error!r}); {fix}")
    cards = sorted((_card(amdsmi, at, handle) for at, handle in enumerate(handles)), key=lambda c: c.hip_id)
    # HIP numbers the devices that ROCr leaves.
    left = [cards[at] for at in select(os.environ.get("ROCR_VISIBLE_DEVICES"), [c.rocr_uuid for c in cards])]
    wanted = os.environ.get("HIP_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    shown = {at: left[at] for at in select(wanted, [card.rocr_uuid for card in left])}
    hidden = f"ROCR_, HIP_ or CUDA_VISIBLE_DEVICES hides all {len(cards)} AMD GPU(s)"
    driver = or_none(lambda: amdsmi.amdsmi_get_gpu_driver_info(handles[0])["driver_version"])
    return Inventory(
        devices=tuple(replace(card.device, index=at) for at, card in shown.items() if card.device),
        lost=tuple(card.lost for card in shown.values() if card.lost),
        problem=hidden if cards and not shown else None,
        driver=driver,
    )


def usage(uuid: str) -> Usage | None:
    """Return what runs on a device, or None for one that no survey of this process has met."""
    if (handle := _handles.get(uuid)) is None:
        return None
    import amdsmi

    try:
        used = amdsmi.amdsmi_get_gpu_memory_usage(handle, amdsmi.AmdSmiMemoryType.VRAM)
    except Exception as error:
        return Usage(lost=str(error))
    listed = or_none(lambda: amdsmi.amdsmi_get_gpu_process_list(handle)) or []
    # A process that merely opened the driver is listed on every GPU, with no memory.
    holding = or_none(lambda: {p["pid"]: p["memory_usage"]["vram_mem"] for p in listed}) or {}
    own = holding.pop(os.getpid(), 0)
    return Usage(used=max(used - own, 0), pids=tuple(pid for pid, size in holding.items() if size))


def render_node(uuid: str) -> str | None:
    """Return the file through which a container reaches this device."""
    import amdsmi

    minor = or_none(lambda: amdsmi.amdsmi_get_gpu_enumeration_info(_handles[uuid])["drm_render"])
    return f"/dev/dri/renderD{minor}" if isinstance(minor, int) else None


def _card(amdsmi: Any, position: int, handle: Any) -> _Card:
    numbering = or_none(lambda: amdsmi.amdsmi_get_gpu_enumeration_info(handle)) or {}
    hip_id = numbering["hip_id"] if isinstance(numbering.get("hip_id"), int) else position
    rocr_uuid = str(numbering.get("hip_uuid", ""))
    try:
        asic = amdsmi.amdsmi_get_gpu_asic_info(handle)
        uuid = amdsmi.amdsmi_get_gpu_device_uuid(handle)
        total = amdsmi.amdsmi_get_gpu_memory_total(handle, amdsmi.AmdSmiMemoryType.VRAM)
        name, target = asic["market_name"], asic["target_graphics_version"]
    except Exception as error:
        return _Card(hip_id, rocr_uuid, lost=f"GPU {hip_id} is set aside: amdsmi says {str(error)!r}")
    _handles[uuid] = handle
    version = re.fullmatch(r"gfx(\d+)(\d)[0-9a-f]", target)
    capability = f"{version[1]}.{version[2]}" if version else None
    return _Card(hip_id, rocr_uuid, Device(hip_id, uuid, name, "amd", capability, total / GIB, target))
