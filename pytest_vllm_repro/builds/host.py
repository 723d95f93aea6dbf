"""Which of vLLM's wheels suit this host."""

import functools
import os
import platform
import re
from typing import Literal

from pytest_vllm_repro.support.errors import BadInput

Platform = Literal["cpu", "cuda", "rocm"]

VARIANT_SETTING = "PYTEST_VLLM_REPRO_VARIANT"
DEFAULT_CUDA = "cuda"
# vLLM's default wheel, unless that needs CUDA 13.
CUDA_12 = "cuda12"
_BUILD_SETTING = re.compile(
    r"VLLM_(?:TARGET_DEVICE|\w*PRECOMPILED\w*|CPU_(?:AVX|AMX|ARM|X86|DISABLE)\w*|\w*VERSION\w*|\w+_SRC_DIR)"
    r"|TORCH_CUDA_ARCH_LIST|PYTORCH_ROCM_ARCH|CMAKE_(?:ARGS|BUILD_TYPE)"
)


def host_variant() -> str:
    chosen = os.environ.get(VARIANT_SETTING)
    if not chosen:
        found = _detected_variant()
        return DEFAULT_CUDA if found == CUDA_12 and uses_cuda_compatibility() else found
    if not re.fullmatch(r"cpu|cuda(12)?|cu\d+|rocm\d*", chosen):
        raise BadInput(
            f"{chosen!r} is not a variant of vLLM's wheels. Set {VARIANT_SETTING} to cpu, cuda, cuda12, "
            "rocm, or a name from vLLM's wheel index such as cu129."
        )
    return chosen


def uses_cuda_compatibility() -> bool:
    """Return whether vLLM is told to load cuda-compat, with which a driver runs a newer CUDA than its own."""
    return os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true")


def source_build_settings() -> list[str]:
    """Return the variables, with their values, that change what a build from source holds."""
    return sorted(f"{name}={value}" for name, value in os.environ.items() if _BUILD_SETTING.fullmatch(name))


def is_arm() -> bool:
    return platform.machine() == "aarch64"


def platform_of_variant(variant: str) -> Platform:
    return "cpu" if variant == "cpu" else "rocm" if variant.startswith("rocm") else "cuda"


@functools.cache
def _detected_variant() -> str:
    from pytest_vllm_repro.hardware.inventory import inventory

    found = inventory()
    if not found.devices:
        return "cpu"
    if found.devices[0].vendor.lower() == "amd":
        return "rocm"
    return CUDA_12 if str(found.cuda).startswith("12") else DEFAULT_CUDA
