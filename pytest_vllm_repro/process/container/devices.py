"""Gives a container the leased GPUs and no others."""

import os
from collections.abc import Mapping, Sequence

from pytest_vllm_repro.builds.container_engine import NO_GPUS, ContainerEngine
from pytest_vllm_repro.hardware import amd
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.support.errors import Blocked

KFD = "/dev/kfd"
# Docker's default filter denies the NUMA and memory-mapping calls that ROCm and vLLM's CPU backend make.
UNFILTERED = "--security-opt=seccomp=unconfined"

_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def device_options(engine: ContainerEngine, devices: Sequence[Device]) -> list[str]:
    """Return options that give a container all of the test's GPUs, so that peers reach each other."""
    if devices[0].vendor == "cpu":
        return [*NO_GPUS, UNFILTERED]
    if devices[0].vendor == "amd":
        nodes = [KFD, *map(_render_node, devices)]
        # Rootless Podman keeps the caller's groups instead.
        groups = (
            set() if engine.rootless else {os.stat(node).st_gid for node in nodes if os.path.exists(node)}
        )
        return [
            *(f"--device={node}" for node in nodes),
            *(f"--group-add={group}" for group in sorted(groups)),
            *NO_GPUS,
            UNFILTERED,
        ]
    if engine.name == "podman":
        return [*(f"--device=nvidia.com/gpu={device.uuid}" for device in devices), *NO_GPUS]
    # Docker reads this value as CSV, so the quotes are part of it.
    return [f'--gpus="device={",".join(device.uuid for device in devices)}"']


def renumbered(env: Mapping[str, str], devices: Sequence[Device]) -> dict[str, str]:
    """Renumber the visible devices, since in a container they count from 0."""
    inside = {str(index): str(at) for at, index in enumerate(sorted(device.index for device in devices))}
    changed = {
        name: ",".join(inside.get(entry, entry) for entry in env[name].split(","))
        for name in _VISIBILITY
        if name in env and devices[0].vendor != "cpu"
    }
    return {name: value for name, value in {**env, **changed}.items() if name != "ROCR_VISIBLE_DEVICES"}


def _render_node(device: Device) -> str:
    if (node := amd.render_node(device.uuid)) is None:
        raise Blocked(
            f"amdsmi does not say which file in /dev/dri is {device.title}, so a container cannot be given "
            "that GPU alone. Install a newer ROCm's amdsmi beside pytest."
        )
    return node
