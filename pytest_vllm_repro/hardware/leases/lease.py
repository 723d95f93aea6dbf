"""Exclusive use of devices, across xdist workers, pytest runs and Unix users."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from packaging.version import Version

from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.hardware.device import Device, Inventory
from pytest_vllm_repro.hardware.inventory import inventory, usage
from pytest_vllm_repro.hardware.leases import recovery
from pytest_vllm_repro.hardware.leases.locks import unusable
from pytest_vllm_repro.hardware.leases.recovery import start_lease_guard
from pytest_vllm_repro.hardware.leases.tickets import Ticket, open_ticket
from pytest_vllm_repro.hardware.leases.waiting import LeaseRequest, Waiter
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.support.errors import Blocked, Unavailable

_FIRST_RELEASE_WITH_UUIDS = Version("0.24")
_RELEASE_SECONDS = 2  # after this, the wait for memory is left to whoever wants the device next


class Lease:
    """Its guard and its supervisors inherit `descriptors`, so the locks outlive a pytest that is killed."""

    def __init__(
        self, ticket: Ticket, descriptors: list[int], devices: Sequence[Device], cpu_env: dict[str, str]
    ) -> None:
        self.devices = tuple(devices)
        self.descriptors = descriptors
        self.notes: list[str] = []
        self.on_release = ExitStack()
        self._ticket = ticket
        self.cpu_env = cpu_env
        self.driver_cuda: str | None = None
        """The newest CUDA that the driver runs, if the devices are this host's own NVIDIA cards."""
        self._guard = start_lease_guard(ticket.folder, descriptors)

    @property
    def folder(self) -> Path:
        """The folder in which its process trees keep their journals."""
        return self._ticket.folder

    def env(self, devices: Sequence[Device] | None = None) -> dict[str, str]:
        """Return the variables that confine a process to the leased devices, or to some of them."""
        if self.devices[0].vendor == "cpu" or not self._ticket.claim.count:
            return dict(self.cpu_env)
        # Indices are preferred, because vLLM before 0.24 calls int() on them.
        chosen = self.devices if devices is None else devices
        if self.devices[0].named_by == "default" and "CUDA_VISIBLE_DEVICES" not in os.environ:
            return {}
        by_uuid = any(device.named_by == "uuid" for device in chosen)
        visible = ",".join(device.uuid if by_uuid else str(device.index) for device in chosen)
        if self.devices[0].vendor == "nvidia":
            return {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        inherited = {name: os.environ[name] for name in ["ROCR_VISIBLE_DEVICES"] if name in os.environ}
        return {**inherited, "HIP_VISIBLE_DEVICES": visible, "CUDA_VISIBLE_DEVICES": visible}

    def trouble(self) -> str | None:
        """Return why what happened on these devices says nothing about vLLM, if so."""
        for device in self.devices:
            if (now := usage(device.uuid)) and now.lost:
                return f"{device.title} ({device.name}) was lost: the driver says {now.lost!r}"
        return None

    def is_unused(self) -> bool:
        """Return whether the devices are as the lease found them."""
        return not recovery.unrecovered(self._ticket)

    def release(self) -> None:
        """Stop whatever still runs under the lease, and free the devices. A second call does nothing."""
        if not self.descriptors:
            return
        try:
            self.on_release.close()
            with suppress(OSError):  # The next taker settles a ticket that cannot be written.
                self._settle()
            self._guard.kill()
            self._guard.wait()
        finally:
            # After a second Ctrl-C the lease guard is still there, and this tells it to finish the job.
            assert self._guard.stdin
            self._guard.stdin.close()
            while self.descriptors:
                os.close(self.descriptors.pop())

    def _settle(self) -> None:
        deadline = time.monotonic() + _RELEASE_SECONDS
        while not recovery.settle(self._ticket, patience=0.5):
            if time.monotonic() > deadline:
                late = [device.title for device in self.devices if device.uuid in self._ticket.claim.held]
                self.notes.append(f"{', '.join(late) or 'The lease'} stays taken until it has recovered")
                return
            time.sleep(0.02)

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def acquire(
    requirement: Requirement,
    platform: str,
    *,
    holder: str,
    timeout: float,
    on_wait: Callable[[str], None],
    release: Version | None = None,
    simulated: Inventory | None = None,
) -> Lease:
    """Wait for devices for a build of this platform and release. None stands for a recent release.

    Every lease has `simulated` cards of its own, and waits only for the host's RAM, as on a CPU build.
    """
    found = simulated or inventory()
    on_cpu = platform == "cpu" or simulated is not None
    if reason := requirement.unmet(found, platform):
        raise Unavailable(reason)
    if on_cpu:
        candidates, request = [], _cpu_request(requirement, simulated=simulated is not None)
    else:
        candidates = _addressable(requirement.candidates(found, platform), release)
        if len(candidates) < requirement.count:
            shifted = any(device.named_by == "uuid" and not device.mig for device in found.devices)
            hint = ". Before 0.24, vLLM cannot be given a GPU that comes after a lost one" if shifted else ""
            raise Blocked(f"needs {requirement.describe()}; found {found.describe()}{hint}")
        titles = {device.uuid: device.title for device in candidates}
        kinds = {device.uuid: f"{device.name} {device.memory_gib:.0f}" for device in candidates}
        request = LeaseRequest(requirement.describe(), requirement.count, titles, kinds)

    try:
        with ExitStack() as undo:
            ticket, alive = open_ticket(holder, request.count)
            undo.callback(os.close, alive)
            undo.callback(ticket.remove)
            waiter = Waiter(ticket, request, on_wait)
            locks = waiter.wait(timeout)
            for descriptor in locks:
                undo.callback(os.close, descriptor)
            if on_cpu:
                devices = (
                    found.devices[: requirement.count]
                    if simulated
                    else cpu.logical_devices(requirement.count)
                )
                cpu_env = cpu.thread_env(
                    list(ticket.claim.held),
                    len(devices),
                    waiter.neighbours,
                    release,
                    simulated=simulated is not None,
                )
            else:
                devices, cpu_env = tuple(d for d in candidates if d.uuid in ticket.claim.held), {}
            lease = Lease(ticket, [alive, *locks], devices, cpu_env)
            undo.pop_all()
    except OSError as error:
        raise unusable(error) from error

    lease.driver_cuda = found.cuda if candidates else None
    lease.notes += [*(found.lost if candidates else ()), *waiter.notes]
    if len({device.name for device in lease.devices}) > 1:
        lease.notes.append(
            f"ran on mixed GPUs: this host has no {requirement.count} identical ones that suit"
        )
    return lease


def acquire_no_device(holder: str, devices: Sequence[Device]) -> Lease:
    """Lease only ports, folders and processes, for a trial whose `devices` someone else grants."""
    try:
        ticket, alive = open_ticket(holder, 0)
        ticket.save()
        return Lease(ticket, [alive], devices, {})
    except OSError as error:
        raise unusable(error) from error


def worker_count(platform: str | None = None) -> int:
    """Return the workers for `-n auto`: one to a GPU, or as many CPU engines as the host carries."""
    gpus = 0 if platform == "cpu" else len(inventory().devices)
    return gpus or min(len(cpu.slots()), len(cpu.cores()))


def _cpu_request(requirement: Requirement, *, simulated: bool) -> LeaseRequest:
    slots, ram_gib = cpu.slots(), cpu.least_ram_gib(requirement.count, simulated=simulated)
    wanted = math.ceil(ram_gib / cpu.SLOT_GIB) if simulated else requirement.count
    count = min(max(wanted, 1), len(slots))
    titles = {key: f"slot {at}" for at, key in enumerate(slots)}
    what = f"{count} of {len(slots)} CPU slots"
    return LeaseRequest(what, count, titles, dict.fromkeys(slots, "cpu"), ram_gib)


def _addressable(devices: list[Device], release: Version | None) -> list[Device]:
    takes_uuids = release is None or release >= _FIRST_RELEASE_WITH_UUIDS
    usable = [device for device in devices if device.named_by and (takes_uuids or device.named_by != "uuid")]
    if devices and not usable and all(device.mig for device in devices):
        which = "that lie beyond the number of GPUs" if takes_uuids else "by name"
        raise Unavailable(
            f"needs a whole GPU, as vLLM {release or 'today'} cannot address MIG slices {which}; "
            "found only those. A container that sees a single slice can use it"
        )
    return usable
