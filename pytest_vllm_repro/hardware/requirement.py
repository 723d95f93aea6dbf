"""What a test needs: the arguments of the `gpu` marker."""

import math
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.hardware.device import Device, Inventory
from pytest_vllm_repro.hardware.inventory import VENDOR_OF_PLATFORM
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.text import is_specifier

_VENDOR_NAMES = {"nvidia": "NVIDIA", "amd": "AMD"}


@dataclass(frozen=True)
class Requirement:
    count: int = 1
    capability: str | None = None
    memory_gib: float | None = None  # of each device
    vendor: str | None = None
    cpu: bool = False

    def __post_init__(self) -> None:
        if type(self.count) is not int or self.count < 0:
            raise BadInput(f"count must be a number of GPUs, or 0 for CPU builds only, not {self.count!r}")
        if self.capability is not None and not is_specifier(self.capability):
            raise BadInput(
                f'capability must be a specifier like ">=8.0" or "==12.1", not {self.capability!r}'
            )
        memory = self.memory_gib
        if memory is not None and (type(memory) not in (int, float) or not 0 < memory < math.inf):
            raise BadInput(f"memory_gib must be a positive number, not {memory!r}")
        if isinstance(self.vendor, str):
            object.__setattr__(self, "vendor", self.vendor.lower())
        if self.vendor not in (None, *_VENDOR_NAMES):
            raise BadInput(f'vendor must be "nvidia" or "amd", not {self.vendor!r}')
        if type(self.cpu) is not bool:
            raise BadInput(f"cpu must be True or False, not {self.cpu!r}")
        if self.count == 0 and (self.capability or memory or self.vendor):
            raise BadInput("count=0 means CPU builds only; leave out capability, memory_gib and vendor")

    @property
    def runs_on_cpu(self) -> bool:
        return self.cpu or self.count == 0

    def describe(self) -> str:
        """Return a text such as "2 GPUs with capability ==12.1"."""
        if self.count == 0:
            return "a CPU build"
        vendor = f"{_VENDOR_NAMES[self.vendor]} " if self.vendor else ""
        wishes = []
        if self.capability:
            wishes.append(f"capability {self.capability}")
        if self.memory_gib:
            wishes.append(f"{self.memory_gib:g} GiB" + (" each" if self.count > 1 else ""))
        gpus = f"{self.count} {vendor}GPU{'s' if self.count > 1 else ''}"
        return f"{gpus} with {' and '.join(wishes)}" if wishes else gpus

    def candidates(self, found: Inventory, platform: str | None) -> list[Device]:
        """Return the GPUs that would do, busy or not."""
        return [device for device in found.devices if self._accepts(device, platform)]

    def unmet(self, found: Inventory, platform: str | None) -> str | None:
        """Return the reason to skip, if any. With no platform yet, there is one only if no build suits."""
        if self.runs_on_cpu and platform in ("cpu", None):
            return self._too_little_ram(simulated=False) if platform else None
        if self.count == 0:
            return f"needs a CPU build; this one is for {platform}"
        needs = f"needs {self.describe()}; found {found.describe(memory=bool(self.memory_gib))}"
        if platform == "cpu":
            return f"{needs}, but this is a CPU build" if found.devices else needs
        suitable = len(self.candidates(found, platform))
        # A lost GPU must block its tests: skipping them would keep a broken runner green.
        if suitable or not found.devices:
            suitable += len(found.lost)
        if suitable >= self.count:
            return self._too_little_ram(simulated=True) if found.simulated else None
        if len(self.candidates(found, None)) >= self.count:
            return f"{needs}, but this build is for {platform}"
        if self.count > 1 and any(device.mig for device in found.devices):
            return f"{needs}, and MIG slices cannot work together"
        return needs

    def _accepts(self, device: Device, platform: str | None) -> bool:
        vendors = {self.vendor, VENDOR_OF_PLATFORM.get(platform or "")} - {None}
        if self.capability:
            # An MI300's "9.4" says nothing about CUDA kernels, so it counts only where AMD is asked for.
            vendors.add(self.vendor or "nvidia")
            if not device.capability or device.capability not in SpecifierSet(self.capability):
                return False
        if device.mig and self.count > 1:
            return False
        return vendors <= {device.vendor} and device.memory_gib >= (self.memory_gib or 0)

    def _too_little_ram(self, *, simulated: bool) -> str | None:
        needed, total = cpu.least_ram_gib(self.count, simulated=simulated), cpu.total_ram_gib()
        if total >= needed:
            return None
        where = "simulated cards" if simulated else "a CPU build"
        return f"needs {needed:g} GiB of RAM on {where}; found {total:.1f} GiB"
