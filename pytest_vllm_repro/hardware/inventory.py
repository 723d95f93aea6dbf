"""The devices that this process may use. Having none is an ordinary state."""

from collections.abc import Sequence
from typing import Any

from pytest_vllm_repro.hardware import amd, nvidia
from pytest_vllm_repro.hardware.device import Device, Inventory, Usage

VENDOR_OF_PLATFORM = {"cuda": "nvidia", "rocm": "amd"}


def inventory() -> Inventory:
    """Survey the host's devices afresh. This never raises."""
    green, red = nvidia.survey(), amd.survey()
    lost = green.lost + red.lost
    problem = "; ".join(filter(None, (green.problem, red.problem, *lost))) or None
    return Inventory(green.devices + red.devices, green.driver or red.driver, green.cuda, problem, lost)


def usage(uuid: str) -> Usage | None:
    """Return what runs on a GPU now, or None for anything that `inventory()` has not met."""
    return nvidia.usage(uuid) or amd.usage(uuid)


def hardware_record(found: Inventory, platform: str | None, devices: Sequence[Device] = ()) -> dict[str, Any]:
    """Return a result's `hardware`: the leased devices, or for a test that got none, the host's."""
    vendor = VENDOR_OF_PLATFORM.get(platform or "")
    shown = devices or [device for device in found.devices if device.vendor == vendor] or found.devices
    if platform == "cpu" or not shown or shown[0].vendor == "cpu":
        return {"label": "cpu", "count": len(devices), "name": None, "driver": None, "cuda": None}
    if not devices:
        # One column for a host of mixed cards, and one that real results share.
        shown = [device for device in shown if device.label == shown[0].label]
    return {
        "label": " + ".join(sorted({device.label for device in shown})),
        "count": len(shown),
        "name": " + ".join(sorted({device.name for device in shown})),
        "driver": found.driver,
        "cuda": found.cuda,
        **found.simulation_fields(),
    }
