"""Sharing a host's RAM and cores between engines of CPU builds."""

import os
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil
from packaging.version import Version

from pytest_vllm_repro.hardware.device import GIB, Device

SLOT_GIB = 4  # an engine with a generated model takes 3 to 4 GB
_MOST_SLOTS = 16
_SIMULATED_ENGINE_GIB, _SIMULATED_CARD_GIB = 2, 1.125


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def describe() -> str:
    model = re.search(r"(?m)^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"))
    return f"the CPU ({model[1] if model else platform.machine()}; usable cores: {len(cores())})"


def total_ram_gib() -> float:
    return min([psutil.virtual_memory().total, *_cgroup_memory_limits()]) / GIB


def available_ram_gib() -> float:
    return psutil.virtual_memory().available / GIB


def least_ram_gib(count: int, *, simulated: bool = False) -> float:
    """Return the least RAM with which an engine of `count` workers can start."""
    return _SIMULATED_ENGINE_GIB + _SIMULATED_CARD_GIB * count if simulated else max(3, 2 * count)


def slots() -> list[str]:
    """Return a lock's name for each logical device that fits in RAM, at most two to a core.

    They are named after cores, so that jobs confined to different cores do not wait for each other.
    """
    names = [f"cpu-{core}-{half}" for half in "ab" for core in cores()]
    return names[: max(1, min(int(total_ram_gib() * 0.9 / SLOT_GIB), _MOST_SLOTS))]


def logical_devices(count: int) -> tuple[Device, ...]:
    return tuple(Device(at, f"cpu-{at}", "CPU", "cpu", None, SLOT_GIB) for at in range(max(count, 1)))


def thread_env(
    held: Sequence[str], count: int, neighbours: int, release: Version | None, *, simulated: bool = False
) -> dict[str, str]:
    """Return the thread settings for `count` workers in the slots `held`, beside `neighbours` others."""
    workers = max(count + neighbours, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT") or 1))
    physical = min(len(cores()), psutil.cpu_count(logical=False) or len(cores()))
    # The API server needs a core of its own only beside threads that spin, as those of a CPU build do.
    usable = physical if simulated else physical - 1
    return {
        "VLLM_CPU_OMP_THREADS_BIND": _binding(held, count, release),
        "OMP_NUM_THREADS": str(max(1, usable // workers)),
    }


def for_workers(env: dict[str, str], workers: int) -> dict[str, str]:
    """Share one device's cores among all workers, for a CPU-only test, which leases just that one."""
    listed = env.get("VLLM_CPU_OMP_THREADS_BIND", "")
    return env | {"VLLM_CPU_OMP_THREADS_BIND": "|".join([listed] * workers)} if listed[:1].isdigit() else env


def _binding(held: Sequence[str], count: int, release: Version | None) -> str:
    """Return vLLM's thread binding, off where it can be, or all engines would take the same cores."""
    if release is not None and release < Version("0.11.1"):
        return "|".join(["all"] * count)  # the older word, said once for each rank
    if release is None or release.release[:2] != (0, 20):
        return "nobind"
    # 0.20 dies on "nobind", and on a list that is not exactly as long as the engine has workers.
    if count > 1:
        return "auto"
    shares = min(len(slots()), len(cores()))
    return ",".join(map(str, cores()[slots().index(held[0]) % shares :: shares]))


def _cgroup_memory_limits() -> Iterator[int]:
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            try:
                yield int(Path("/sys/fs/cgroup", controllers, folder, name).read_text())
            except (OSError, ValueError):  # not mounted here, or "max"
                continue
