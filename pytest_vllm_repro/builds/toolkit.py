"""The CUDA toolkit with which a build compiles kernels as it runs, and the driver that it needs."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.host import uses_cuda_compatibility
from pytest_vllm_repro.builds.versions import variant_of
from pytest_vllm_repro.hardware import cpu
from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.support.errors import Blocked

NVCC_FIX = (
    "Install a CUDA toolkit as new as the build's and set CUDA_HOME to it, "
    "or use an official image (docker://vllm/vllm-openai:TAG)"
)
DRIVER_FIX = (
    "Update the NVIDIA driver. On a data-centre card, installing cuda-compat and setting "
    "VLLM_ENABLE_CUDA_COMPATIBILITY=1 and VLLM_CUDA_COMPATIBILITY_PATH also works"
)

_DEFAULT_HOME = "/usr/local/cuda"
# One of FlashInfer's CUTLASS files takes up to 8 GiB to compile, and half of the RAM is the engines'.
_RAM_GIB_PER_JOB = 16
# FlashInfer links with -lcuda, and a host without a toolkit may have only the driver's libcuda.so.1.
_DRIVER_LINKER_SCRIPT = (
    "SEARCH_DIR(/usr/local/nvidia/lib64) SEARCH_DIR(/usr/lib/wsl/lib) INPUT(-l:libcuda.so.1)\n"
)


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: Version  # of its nvcc
    is_builds_own: bool = False

    @property
    def has_libraries(self) -> bool:
        """An install of the compiler alone lacks cuRAND, which FlashInfer's sampler includes."""
        return any(self.home.glob("include/curand.h")) or any(self.home.glob("targets/*/include/curand.h"))


def toolkit_env(build: Build, cache: Path) -> dict[str, str]:
    """What lets an engine compile kernels, into the build's own `cache`. It overrides the caller's."""
    if build.platform != "cuda":
        return {}
    jobs = max(1, min(len(cpu.cores()), int(cpu.total_ram_gib() // _RAM_GIB_PER_JOB)))
    env = {"FLASHINFER_WORKSPACE_BASE": str(cache), "MAX_JOBS": os.environ.get("MAX_JOBS") or str(jobs)}
    toolkit = None if build.image else find_toolkit(build)
    if toolkit is None:
        return env
    if "flashinfer-python" in build.packages and "flashinfer-cubin" not in build.packages:
        # vLLM would ask NVIDIA's host for them, and choose other kernels in silence if it got no answer.
        env["VLLM_HAS_FLASHINFER_CUBIN"] = "1"
    home = toolkit.home
    if toolkit.is_builds_own:
        home = _arranged(build, toolkit, cache / "cuda")
        # The packages of one build differ in their minor versions, which CCCL refuses by default.
        flags = (os.environ.get("NVCC_APPEND_FLAGS"), "-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK")
        env["NVCC_APPEND_FLAGS"] = " ".join(filter(None, flags))
    elif not toolkit.has_libraries:
        # The compiler searches these after the toolkit's own folders.
        env["CPLUS_INCLUDE_PATH"] = os.pathsep.join(map(str, _packaged(build, "include")))
        env["LIBRARY_PATH"] = str(_arranged(build, toolkit, cache / "cuda-libraries") / "lib64")
    # vLLM leaves FlashInfer out where it finds no nvcc on PATH.
    path = [build.python.parent, os.environ.get("PATH", os.defpath), toolkit.home / "bin"]
    return env | {"CUDA_HOME": str(home), "PATH": os.pathsep.join(map(str, path))}


def find_toolkit(build: Build) -> Toolkit | None:
    """The caller's CUDA_HOME if it is new enough, then the build's own packages, then the host's."""
    own = [_toolkit_at(nvcc.parents[1], is_builds_own=True) for nvcc in _packaged(build, "bin/nvcc")]
    named, needed = _named_toolkit(), _runtime_version(build)
    if named and needed and named.version >= needed:
        return named
    return next(filter(None, own), None) or host_toolkit()


def host_toolkit() -> Toolkit | None:
    on_path = shutil.which("nvcc")
    homes = [Path(on_path).resolve().parents[1]] if on_path else []
    return _named_toolkit() or next(filter(None, map(_toolkit_at, [*homes, Path(_DEFAULT_HOME)])), None)


def toolkit_problems(build: Build, driver_cuda: str | None, devices: Sequence[Device] = ()) -> Iterator[str]:
    """Yield what would block this build's engines on real cards. `driver_cuda` is the driver's newest."""
    if build.platform != "cuda" or build.image:
        return
    driver = Version(driver_cuda) if driver_cuda else None
    if problem := _driver_problem(build, driver, devices):
        yield problem
    if "flashinfer-python" in build.packages and (unfit := _why_unfit(find_toolkit(build), build, driver)):
        yield f"{build.spec.label} cannot compile FlashInfer's kernels: {unfit}. {NVCC_FIX}"


def _driver_problem(build: Build, driver: Version | None, devices: Sequence[Device]) -> str | None:
    wheel = _wheel_cuda(build)
    if not (driver and wheel and driver < wheel) or uses_cuda_compatibility():
        return None
    what = "kernels such as Marlin's do not load"
    if driver.major < wheel.major:
        what = "no engine starts"
    elif any((device.capability or "").startswith("12.") for device in devices):
        # FlashAttention 2 is the default there, and the wheel has it only as PTX for the driver to compile.
        what = "default attention does not load, nor do kernels such as Marlin's"
    return (
        f"{build.spec.label} is built with CUDA {wheel} and the driver runs {driver}, so {what}. {DRIVER_FIX}"
    )


def _why_unfit(toolkit: Toolkit | None, build: Build, driver: Version | None) -> str | None:
    if toolkit is None:
        return "neither it nor this host has nvcc"
    nvcc, needed = f"the nvcc in {toolkit.home} is {toolkit.version}", _runtime_version(build)
    if needed and toolkit.version < needed:
        return f"{nvcc}, older than its CUDA {needed}"
    if driver and not toolkit.is_builds_own and driver.major < toolkit.version.major:
        return f"{nvcc}, too new for a driver that runs CUDA {driver}"
    if not toolkit.has_libraries and not _packaged(build, "include/curand.h"):
        return f"{toolkit.home} has no curand.h"
    return None


def _named_toolkit() -> Toolkit | None:
    named = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return _toolkit_at(Path(named).absolute()) if named else None


@functools.cache
def _toolkit_at(home: Path, *, is_builds_own: bool = False) -> Toolkit | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run([home / "bin/nvcc", "--version"], capture_output=True, text=True, timeout=60)
        # An nvcc in /usr/local/bin is often a script that runs the real one.
        if (found := re.search(r"release (\d+\.\d+),", said.stdout)) and any(home.glob("include/cuda.h")):
            return Toolkit(home, Version(found[1]), is_builds_own)
    return None


def _packaged(build: Build, pattern: str) -> list[Path]:
    """Among NVIDIA's packages in the build: one folder for CUDA 13, and one for each package before it."""
    return sorted(build.site_packages.glob(f"nvidia/*/{pattern}"))


def _arranged(build: Build, toolkit: Toolkit, folder: Path) -> Path:
    """Links in a toolkit's layout: the build's packages lack lib64 and names like libcudart.so."""
    links = {folder / part: toolkit.home / part for part in ("bin", "include", "nvvm")}
    for library in _packaged(build, "lib/lib*.so.*"):
        links[folder / "lib64" / f"{library.name.partition('.so.')[0]}.so"] = library
    stubs = folder / "lib64" / ("stubs" if toolkit.is_builds_own else "")
    try:
        stubs.mkdir(parents=True, exist_ok=True)
        for link, target in links.items():
            if not link.is_symlink() or link.readlink() != target:
                draft = link.with_name(f".{os.getpid()}")
                draft.symlink_to(target)
                draft.replace(link)
        if not (stubs / "libcuda.so").exists():
            (stubs / "libcuda.so").write_text(_DRIVER_LINKER_SCRIPT)
    except OSError as error:
        raise Blocked(f"Cannot set up the CUDA toolkit in {folder}: {error}. Make it writable.") from error
    return folder


def _runtime_version(build: Build) -> Version | None:
    """Of the CUDA that its torch brings."""
    found = (version for name, version in build.packages.items() if name.startswith("nvidia-cuda-runtime"))
    return max((Version(".".join(version.split(".")[:2])) for version in found), default=None)


def _wheel_cuda(build: Build) -> Version | None:
    """Of the toolkit that compiled vLLM's own kernels, which can be newer than torch's."""
    if named := re.fullmatch(r"cu(\d+)(\d)", variant_of(Version(build.version)) or ""):
        return Version(f"{named[1]}.{named[2]}")
    with contextlib.suppress(OSError):
        settings = (build.site_packages / "vllm" / "envs.py").read_text(encoding="utf-8")
        if default := re.search(r'VLLM_MAIN_CUDA_VERSION: str = "(\d+\.\d+)"', settings):
            return Version(default[1])
    return _runtime_version(build)
