"""A contained engine's variables: the image's own, and little of the caller's, which describe the host."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from pytest_vllm_repro.builds.build import Image
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.process.container.devices import renumbered
from pytest_vllm_repro.process.environment import merge

_PASSED = re.compile(
    r"(HF|HUGGINGFACE|HUGGING_FACE|NCCL)_\w+|VLLM_ENABLE_CUDA_COMPATIBILITY|(?i:(https?|all|no)_proxy)"
)
_KERNEL_CACHES = ("VLLM_CACHE_ROOT", "XDG_CACHE_HOME", "TRITON_HOME", "FLASHINFER_WORKSPACE_BASE")


def container_environment(
    image: Image, cache: Path, devices: Sequence[Device], wanted: Mapping[str, str]
) -> dict[str, str]:
    """Return a container's variables. `cache` keeps what this image compiles between containers."""
    passed = {name: value for name, value in os.environ.items() if _PASSED.fullmatch(name)}
    hub = passed.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    passed["HF_HOME"] = os.path.abspath(os.path.expanduser(hub))
    # Only what exists is mounted, and a download would otherwise go with its container.
    for folder in filter(None, (str(cache / "home"), passed["HF_HOME"], passed.get("HF_HUB_CACHE"))):
        with contextlib.suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    caches = {**dict.fromkeys(_KERNEL_CACHES, str(cache)), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    # The container engine has acted on this already.
    own = {name: value for name, value in image.env.items() if name != "NVIDIA_VISIBLE_DEVICES"}
    return renumbered(merge(caches, own, image.identity(cache / "home"), passed, dict(wanted)), devices)
