"""NVIDIA GPUs, through NVML. NVML creates no CUDA context, so looking costs no GPU memory."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import psutil
import pynvml

from pytest_vllm_repro.hardware.device import GIB, MIB, Device, Inventory, Usage, or_none
from pytest_vllm_repro.hardware.visibility import select

_LOST = {pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED, pynvml.NVML_ERROR_UNKNOWN}
# Below any CUDA context. An idle MPS server is about this small.
_NO_CONTEXT = 64 * MIB

# A program's own fault, such as an illegal memory access. NVIDIA's device plugin ignores the same ones.
_APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})

_handles: dict[str, Any] = {}


class _XidWatch:
    """The errors that the driver has reported for one card since this process first saw it."""

    def __init__(self, handle: Any) -> None:
        self._fault: str | None = None
        self._reading = threading.Lock()
        self._events = or_none(pynvml.nvmlEventSetCreate)
        if self._events:
            kind = pynvml.nvmlEventTypeXidCriticalError
            or_none(lambda: pynvml.nvmlDeviceRegisterEvents(handle, kind, self._events))

    def hardware_fault(self) -> str | None:
        with self._reading:
            while self._events and not self._fault:
                event = or_none(lambda: pynvml.nvmlEventSetWait(self._events, 0))
                if event is None:
                    break
                if event.eventData not in _APPLICATION_XIDS:
                    self._fault = f"Xid {event.eventData}, a fault of the card or its driver; see dmesg"
            return self._fault


_xids: dict[str, _XidWatch] = {}  # a MIG slice has its card's


@dataclass(frozen=True)
class _Card:
    uuid: str
    devices: tuple[Device, ...] = ()  # itself, or its MIG slices
    lost: str | None = None
    old_slice_names: tuple[str, ...] = ()  # MIG-<GPU's UUID>/<GPU instance>/<compute instance>
    slots: tuple[int, ...] = ()  # NVML's index of each slice, which counts within the card


def survey() -> Inventory:
    try:
        pynvml.nvmlInit()
        cards = _with_slices_named(_past_lost_ones_by_uuid(_cards()))
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return Inventory()
        return Inventory(problem=f"the NVIDIA driver does not answer: {error}")
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES")
    shown = _visible(cards, wanted)
    problems = []
    if cards and not shown:
        problems.append(f"CUDA_VISIBLE_DEVICES={wanted!r} hides all {len(cards)} NVIDIA GPU(s)")
    problems += ["a GPU is in MIG mode with no slices" for card in shown if not (card.devices or card.lost)]
    cuda = or_none(pynvml.nvmlSystemGetCudaDriverVersion)
    return Inventory(
        devices=tuple(device for card in shown for device in card.devices),
        lost=tuple(card.lost for card in shown if card.lost),
        problem="; ".join(problems) or None,
        driver=or_none(pynvml.nvmlSystemGetDriverVersion),
        cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
    )


def usage(uuid: str) -> Usage | None:
    """Return what runs on a device, or None for one that no survey of this process has met."""
    if (handle := _handles.get(uuid)) is None:
        return None
    if fault := _xids[uuid].hardware_fault():
        return Usage(lost=fault)
    try:
        memory = _memory(handle)
        compute = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
        graphics = _optional(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    except pynvml.NVMLError as error:
        return Usage(lost=str(error))
    # The desktop, and this very process if other tests in it use CUDA, are not rivals.
    excused = {
        p.pid: p.usedGpuMemory or 0 for p in [*graphics, *(p for p in compute if p.pid == os.getpid())]
    }
    pids = [
        p.pid for p in compute if p.pid not in excused and (p.usedGpuMemory or _NO_CONTEXT) >= _NO_CONTEXT
    ]
    # Memory that is shared with the CPU counts the page cache as used.
    used = memory.used - sum(excused.values()) if memory and not _is_unified(memory) else 0
    return Usage(used=max(used, 0), pids=tuple(pids))


def _cards() -> list[_Card]:
    cards: list[_Card] = []
    for position in range(pynvml.nvmlDeviceGetCount()):
        index, uuid = len(cards), ""
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(position)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            cards.append(_card(index, uuid, handle))
        except pynvml.NVMLError as error:
            # CUDA gives no number to a GPU that this process may not open.
            if error.value != pynvml.NVML_ERROR_NO_PERMISSION:
                cards.append(_Card(uuid, lost=f"GPU {index} is set aside: NVML says {str(error)!r}"))
    return cards


def _card(index: int, uuid: str, handle: Any) -> _Card:
    if uuid not in _xids:
        _xids[uuid] = _XidWatch(handle)
    if fault := _xids[uuid].hardware_fault():
        return _Card(uuid, lost=f"GPU {index} is set aside: NVML says {fault!r}")
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    name = pynvml.nvmlDeviceGetName(handle)
    whole = Device(index, uuid, name, "nvidia", f"{major}.{minor}", _total_gib(handle), f"sm_{major}{minor}")
    mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        _handles[uuid] = handle
        return _Card(uuid, (whole,))
    slices, old_names, slots = [], [], []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if (part := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)) is None:
            continue
        part_uuid = pynvml.nvmlDeviceGetUUID(part)
        part_name = _optional(pynvml.nvmlDeviceGetName, part) or f"{name} MIG slice"
        slices.append(replace(whole, uuid=part_uuid, name=part_name, memory_gib=_total_gib(part), mig=True))
        instance = _optional(pynvml.nvmlDeviceGetGpuInstanceId, part)
        old_names.append(f"MIG-{uuid}/{instance}/{_optional(pynvml.nvmlDeviceGetComputeInstanceId, part)}")
        slots.append(slot)
        _handles[part_uuid], _xids[part_uuid] = part, _xids[uuid]
    return _Card(uuid, tuple(slices), old_slice_names=tuple(old_names), slots=tuple(slots))


def _past_lost_ones_by_uuid(cards: list[_Card]) -> list[_Card]:
    """Name the GPUs after a lost one by UUID, since CUDA may leave that one out of its count."""
    first = next((at for at, card in enumerate(cards) if card.lost), len(cards))
    return cards[:first] + [
        replace(card, devices=tuple(replace(device, named_by="uuid") for device in card.devices))
        for card in cards[first:]
    ]


def _with_slices_named(cards: list[_Card]) -> list[_Card]:
    """Name the usable MIG slices. vLLM takes a slice's index for a GPU's, so one alike must exist."""
    capabilities = [card.devices[0].capability if card.devices else None for card in cards]

    def named(part: Device, slot: int) -> Device:
        if len(cards) == len(cards[0].devices) == 1:
            return replace(part, named_by="default")
        return replace(part, named_by="uuid" if capabilities[slot : slot + 1] == [part.capability] else None)

    return [
        replace(card, devices=tuple(map(named, card.devices, card.slots))) if card.slots else card
        for card in cards
    ]


def _visible(cards: list[_Card], wanted: str | None) -> list[_Card]:
    if wanted is None:
        return cards
    modern = {
        old: part.uuid
        for card in cards
        for old, part in zip(card.old_slice_names, card.devices, strict=False)
    }
    entries = [modern.get(entry.strip(), entry) for entry in wanted.split(",")]
    choices = cards
    if "MIG-" in wanted:
        choices = cards + [_Card(part.uuid, (part,)) for card in cards for part in card.devices if part.mig]
    return [choices[at] for at in select(",".join(entries), [card.uuid for card in choices])]


def _memory(handle: Any) -> Any:
    # The first version of the call counts the driver's own reserve as used.
    return _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2) or _optional(
        pynvml.nvmlDeviceGetMemoryInfo, handle
    )


def _is_unified(memory: Any) -> bool:
    return memory.total == 0 or bool(abs(memory.total - psutil.virtual_memory().total) < 2 * MIB)


def _total_gib(handle: Any) -> float:
    memory = _memory(handle)
    return float((memory and memory.total) or psutil.virtual_memory().total) / GIB


def _optional(call: Callable[..., Any], *args: Any) -> Any:
    """Return a call's result, or None if this GPU or driver lacks it. A lost GPU still raises."""
    try:
        return call(*args)
    except pynvml.NVMLLibraryMismatchError:
        return None
    except pynvml.NVMLError as error:
        if error.value in _LOST:
            raise
        return None
