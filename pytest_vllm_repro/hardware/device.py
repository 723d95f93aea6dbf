"""A device, what is happening on it, and the devices of a host."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

MIB = 2**20
GIB = 2**30

_BRANDS = {"NVIDIA", "GeForce", "Tesla", "Quadro", "AMD", "Instinct", "Radeon"}


@dataclass(frozen=True)
class Device:
    """A GPU, a MIG slice of one, or on a CPU build a logical device."""

    index: int  # what the visibility variables call it; for a slice, its GPU's
    uuid: str
    name: str
    vendor: Literal["nvidia", "amd", "cpu"]
    capability: str | None  # "9.0"
    memory_gib: float
    architecture: str | None = None  # "sm_90", "gfx942"
    mig: bool = False
    simulated: bool = False
    variant: str = ""  # tells simulated cards of one model apart
    # How vLLM can be pointed at it. A host's only slice needs no name, and many slices have none that works.
    named_by: Literal["index", "uuid", "default"] | None = "index"

    @property
    def label(self) -> str:
        """The matrix's name for it, such as "H100 (sm_90)" for every kind of H100."""
        if self.vendor == "cpu":
            return "cpu"
        card, _, profile = self.name.partition(" MIG ")
        words = " ".join(word for word in card.split() if word not in _BRANDS)
        model = re.match(r"\D*\d[^\s-]*( Ti| SUPER| XTX?)*", words)
        short = (model[0] if model else words or card) + (f" MIG {profile}" if profile else "")
        if self.simulated:
            return f"{short} ({', '.join(filter(None, [self.architecture, self.variant]))}, simulated)"
        return f"{short} ({self.architecture})" if self.architecture else short

    @property
    def title(self) -> str:
        """The name that messages give it."""
        return f"{self.uuid} on GPU {self.index}" if self.mig else f"GPU {self.index}"


@dataclass(frozen=True)
class Usage:
    """Use of a device by compute work. A desktop's share is left out."""

    used: int = 0  # bytes; 0 where the driver cannot tell
    pids: tuple[int, ...] = ()  # for messages only: in a container they may be the host's
    lost: str | None = None


@dataclass(frozen=True)
class Inventory:
    devices: tuple[Device, ...] = ()  # healthy and visible, in the caller's order
    driver: str | None = None
    cuda: str | None = None  # the newest CUDA that the driver runs, "13.0"
    problem: str | None = None  # why devices are missing, if something is wrong or hides them
    lost: tuple[str, ...] = ()
    simulated: str | None = None  # what `--vllm-simulate` was given, if these are not the host's devices

    def describe(self, *, memory: bool = False) -> str:
        """Return a text such as "1 x NVIDIA H100 80GB HBM3 (9.0)"."""
        kinds = Counter(_kind(device, memory) for device in self.devices)
        found = ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) or "no GPU"
        if self.problem:
            return f"{found} ({self.problem})"
        return found if self.devices or self.driver else f"{found} (no NVIDIA or AMD driver)"

    def simulation_fields(self) -> dict[str, Any]:
        return {"simulated": True, "card": self.simulated} if self.simulated else {}

    def to_json(self) -> dict[str, Any]:
        return {
            "devices": [
                {**asdict(device), "memory_gib": round(device.memory_gib, 1), "label": device.label}
                for device in self.devices
            ],
            "driver": self.driver,
            "cuda": self.cuda,
            "problem": self.problem,
            **self.simulation_fields(),
        }


def _kind(device: Device, memory: bool) -> str:
    facts = [device.architecture if device.vendor == "amd" else device.capability]
    if memory:
        facts.append(f"{device.memory_gib:.1f} GiB")
    return f"{'simulated ' if device.simulated else ''}{device.name} ({', '.join(filter(None, facts))})"


def or_none(call: Callable[[], Any]) -> Any:
    """Call a vendor's library for a fact that it need not know."""
    try:
        return call()
    except Exception:
        return None
