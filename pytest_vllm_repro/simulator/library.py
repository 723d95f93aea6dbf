"""Compiles the simulated card's library against a build's own CUDA headers, and says how to load it."""

import re
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from pytest_vllm_repro.builds.build import Build, digest
from pytest_vllm_repro.support.compiler import c_compiler, run_tool
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import cache_dir

_SIMULATOR = Path(__file__).with_name("guest")
_SOURCES = _SIMULATOR / "native"
_LIBRARY = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1", "libnvidia-ml.so")
_REPLACED = ("libcudart.so.*", "libcublas.so.*", "libcublasLt.so.*", "libnccl.so.*")
# They only turn a number into words.
_LEFT_REAL = {"cublasGetStatusName", "cublasGetStatusString"}
_FIND_PACKAGES = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"


def simulator_env(build: Build, progress: Callable[[str], None]) -> dict[str, str]:
    # What was compiled or tuned on a simulated card must never reach a real one.
    caches = cache_dir() / "engine-cache" / f"{build.wheel_id}-simulated"
    return library_env(build.python, caches, lambda: progress(f"{build.spec.label}: compiling the simulator"))


def library_env(python: Path, caches: Path, announce: Callable[[], None]) -> dict[str, str]:
    """The variables that put a simulated card under the torch of this interpreter."""
    folder = caches / digest(*(path.read_text() for path in (Path(__file__), *sorted(_SOURCES.iterdir()))))
    if re.search(r"[\s:]", str(folder)):
        raise Blocked(
            f"the loader cannot preload a library from {caches}, whose path has a space or a colon; "
            "set PYTEST_VLLM_REPRO_CACHE to a folder without them"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / _LIBRARY).exists():
            announce()
            _compile(Path(run_tool(python, "-I", "-c", _FIND_PACKAGES).strip()).parent, folder)
    return {
        "LD_PRELOAD": str(folder / _LIBRARY),
        "LD_LIBRARY_PATH": str(folder),
        # FlashInfer links the modules that it compiles against the driver.
        "LIBRARY_PATH": str(folder),
        "PYTHONPATH": str(_SIMULATOR),
        "CC": c_compiler(),
        "VLLM_NCCL_SO_PATH": str(folder / _LIBRARY),
        # The cards cannot reach each other's memory, which leaves NCCL, and copies through the host.
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
        "UCX_TLS": "^cuda_ipc",
        "TRITON_LIBCUDA_PATH": str(folder),
        # Triton's keys cover a kernel's source and Triton's own, so builds can share what has not changed.
        "TRITON_CACHE_DIR": str(caches.with_name("triton-simulated")),
        "DG_JIT_NVCC_COMPILER": str(_SIMULATOR / "empty_nvcc.sh"),
        "DG_JIT_CACHE_DIR": str(caches / "empty-deep-gemm-kernels"),
        # Code with line numbers carries its PTX, from which the simulator runs it.
        "CUTE_DSL_LINEINFO": "1",
        "FLASHINFER_JIT_LINEINFO": "1",
        "CUTE_DSL_CACHE_DIR": str(caches / "cute-dsl"),
        "HUMMING_CACHE_DIR": str(caches / "humming"),
        "HUMMING_TMP_DIR": str(caches / "humming"),
        "TILELANG_CACHE_DIR": str(caches / "tilelang"),
        # Importing Humming would start compilers, and threads that rule out a warm start.
        "HUMMING_DISABLE_PARALLEL_BUILD": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        # Inductor's own launcher would load kernels behind Triton's back.
        "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0",
        "TORCHINDUCTOR_USE_STATIC_TRITON_LAUNCHER": "0",
    }


def _compile(packages: Path, folder: Path) -> None:
    headers = next(packages.glob("nvidia/*/include/cuda_runtime_api.h"), None)
    nccl = next(packages.glob("nvidia/*/include/nccl.h"), None)
    if headers is None or nccl is None:
        raise Blocked(
            f"a simulated card needs the CUDA and NCCL headers that come with PyPI's CUDA torch, and "
            f"{packages / 'nvidia'} lacks them; give a release or a wheel as the build"
        )
    version = re.findall(r"#define NCCL_VERSION_CODE (\d+)", nccl.read_text())[0]
    unsimulated = folder / "unsimulated.c"
    wrappers = _wrappers_of_cute_dsl(packages)
    unsimulated.write_text(_gap_reporters(_calls(packages, headers.parent) | set(wrappers.values())))
    run_tool(
        c_compiler(),
        *("-O2", "-shared", "-fPIC", "-pthread", f"-DNCCL_VERSION={version}", f"-I{headers.parent}"),
        # CUDA 12's runtime package lacks the `crt` headers, which Triton has a copy of.
        *("-idirafter", packages / "triton/backends/nvidia/include"),
        *sorted(_SOURCES.glob("*.c")),
        unsimulated,
        *(f"-Wl,--defsym={wrapper}={call}" for wrapper, call in wrappers.items()),
        *(f"-Wl,-soname,{_LIBRARY}", "-Wl,-Bsymbolic", "-ldl", "-lm", "-o", folder / "draft"),
    )
    for name in _OTHER_NAMES:
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(_LIBRARY)
    (folder / "draft").rename(folder / _LIBRARY)


def _calls(packages: Path, headers: Path) -> set[str]:
    """Every call of the libraries that the simulator stands in for."""
    libraries = [path for name in _REPLACED for path in packages.glob(f"nvidia/*/lib/{name}")]
    exported = run_tool("nm", "--dynamic", "--defined-only", *libraries)
    driver = (headers / "cuda.h").read_text(errors="replace")
    # These look NVML's calls up by name.
    users = ("pynvml.py", "vllm/third_party/pynvml.py", "torch/lib/libc10_cuda.so")
    bindings = "".join(path.read_text("latin-1") for user in users for path in packages.glob(user))
    return {
        *re.findall(r" [TW] ((?:__cuda|cuda|cublas|nccl)[A-Z]\w+)", exported),
        *re.findall(r"\bcu[A-Z]\w+", driver),
        *re.findall(r'(?<=["\0])nvml[A-Z]\w+(?=["\0])', bindings),
    } - _LEFT_REAL


def _wrappers_of_cute_dsl(packages: Path) -> dict[str, str]:
    """The CuTe DSL brings its own CUDA runtime. Map each of its wrappers to the call behind it."""
    runtimes = list(packages.glob("nvidia_cutlass_dsl/**/lib/libcute_dsl_runtime.so"))
    exported = run_tool("nm", "--dynamic", "--defined-only", *runtimes) if runtimes else ""
    wrappers = {f"_{call}": call for call in re.findall(r" T _(cu\w+)", exported)}
    return wrappers | {"_cudaLaunchKernelEx": "cudaLaunchKernelExC"}


def _gap_reporters(calls: set[str]) -> str:
    """A weak definition of each call, so that one which is not simulated says so and never pretends."""
    return (
        '#pragma GCC optimize("O0")\n'  # Optimising thousands of them would double the time to compile.
        "int unsimulated_call(const char *name);\n"
        '#define GAP(name) __attribute__((weak, section("unsimulated"))) \\\n'
        "    int name(void) { return unsimulated_call(#name); }\n"
    ) + "".join(f"GAP({name})\n" for name in sorted(calls))
