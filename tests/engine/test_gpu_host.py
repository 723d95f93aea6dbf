"""What an engine meets on a GPU host: compilers, the driver, and an image's folders."""

import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from pytest_vllm_repro.builds.build import Image
from pytest_vllm_repro.engine.compiling import CompileWatch
from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.logs.reader import read_log
from pytest_vllm_repro.process.environment import ignored_variables, inherited_environment
from pytest_vllm_repro.verdict.faults import Fault, FaultKind
from pytest_vllm_repro.verdict.host_trouble import host_trouble

NINJA = "RuntimeError: Ninja build failed. Ninja output:\n[1/2] nvcc " + "-I/a/long/path " * 1000 + "\n"


def crash(folder, text, file="flashinfer/jit/cpp_ext.py"):
    log = folder / "engine.log"
    log.write_text(f'Traceback (most recent call last):\n  File "/v/{file}", line 3, in f\n    f()\n{text}\n')
    reading = read_log(log)
    return Fault(FaultKind.CRASH, "died", "start", reading.cause, log, reasons=reading.reasons)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (
            "RuntimeError: Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist",
            "CUDA_HOME",
        ),
        (NINJA + "/bin/sh: 1: /usr/local/cuda/bin/nvcc: not found", "CUDA_HOME"),
        (
            NINJA + "sampling.cuh:20:10: fatal error: curand.h: No such file or directory",
            "no complete CUDA toolkit",
        ),
        (NINJA + "/usr/bin/ld: cannot find -lcudart: No such file or directory", "no complete CUDA toolkit"),
        (
            "RuntimeError: NVRTC run failed\n\nnvrtc: failed to open libnvrtc-builtins.so",
            "no complete CUDA toolkit",
        ),
        (NINJA + "nvcc fatal   : Unsupported gpu architecture 'compute_121a'", "does not fit this card"),
        (NINJA + "c++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS"),
        ("PermissionError: [Errno 13] Permission denied: '/v/flashinfer_cubin/cubins/a'", "can write to"),
        (
            "RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain.",
            "Update the",
        ),
        ("RuntimeError: The NVIDIA driver on your system is too old (found version 12080).", "Update the"),
        ("RuntimeError: Insufficient space in /dev/shm: 160 MiB required, 64 MiB free.", "--shm-size"),
        ("RuntimeError: CUDA error: system not yet initialized", "fabric manager"),
        ("RuntimeError: No CUDA GPUs are available", "--gpus all"),
        ("RuntimeError: CUDA unknown error - this may be due to an incorrectly set up environment", "--gpus"),
        ("OSError: We couldn't connect to the hub to load the files", "Check the network"),
        (
            "RuntimeError: NCCL error: unhandled system error\n\n"
            "a:1:1 [0] shm.cc:9 NCCL WARN Error: failed to extend /dev/shm/nccl-x: No space left on device",
            "--shm-size",
        ),
    ],
)
def test_the_hosts_trouble_is_named_with_its_fix(tmp_path, text, advice):
    assert advice in host_trouble(crash(tmp_path, text))


def test_other_crashes_stay_the_builds_own(tmp_path):
    assert host_trouble(crash(tmp_path, NINJA + 'moe.cu(3): error: identifier "x" is undefined')) is None
    assert host_trouble(crash(tmp_path, "KeyError: 'a'\n\nWARNING Could not find nvcc", "vllm/a.py")) is None
    assert host_trouble(crash(tmp_path, "NVMLError_NotSupported: Not Supported", "vllm/a.py")) is None


@pytest.mark.parametrize(("free_mib", "is_hosts"), [(60, True), (8000, False)])
def test_a_bus_error_is_the_hosts_only_where_shared_memory_is_short(monkeypatch, free_mib, is_hosts):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free_mib << 20))
    fault = Fault(FaultKind.CRASH, "died", "start", Cause("SIGBUS", "Bus error"))
    assert bool(host_trouble(fault)) == is_hosts


@pytest.mark.parametrize(("status", "is_hosts"), [(500, True), (400, False)])
def test_a_server_error_can_be_the_hosts(status, is_hosts):
    fault = Fault(FaultKind.HTTP, "refused", status=status, reply='{"message": "No space left on device"}')
    assert bool(host_trouble(fault)) == is_hosts


def test_compiling_is_neither_a_slow_start_nor_a_hang(run_cases):
    ran = run_cases(
        """
        def test_compiles(vllm_serve):
            vllm_serve(MODEL, env={"STANDIN_START": "compile:7"}).complete("compile:4").raise_for_status()

        def test_hangs_afterwards(vllm_serve):
            vllm_serve(MODEL).complete("compile:1;hang")
        """,
        "--vllm-start-timeout=6",
        "--vllm-hang-timeout=2",
    )
    assert ran.verdicts == {"test_compiles": "clean", "test_hangs_afterwards": "failed"}


def test_compiling_has_a_limit(run_cases):
    ran = run_cases("""
        def test_it(vllm_serve, monkeypatch):
            monkeypatch.setattr("pytest_vllm_repro.engine.compiling.LIMIT_SECONDS", 1.2)
            vllm_serve(MODEL).complete("compile:300")
    """)
    assert ran["test_it"]["verdict"] == "blocked"
    assert "compiled kernels for over 0.02 minutes" in ran["test_it"]["reason"]


def test_vllms_own_timeout_during_a_compile_is_blocked(run_cases):
    ran = run_cases("""
        from subprocess import PIPE, Popen
        import sys

        def test_it(vllm_serve, tmp_path):
            engine = vllm_serve(MODEL, env={"FLASHINFER_WORKSPACE_BASE": str(tmp_path)})
            code = "import ctypes, sys; ctypes.CDLL(None).prctl(15, b'ninja'); print(); sys.stdin.read()"
            with Popen([sys.executable, "-uc", code, tmp_path / "a"], stdin=PIPE, stdout=PIPE) as ninja:
                ninja.stdout.readline()
                engine.complete("sleep:2;crash:TimeoutError:RPC call timed out")
    """)
    assert ran["test_it"]["verdict"] == "blocked"
    assert "vLLM timed out while a kernel was compiling" in ran["test_it"]["reason"]


def test_a_neighbours_compiler_counts_only_for_the_same_cache(tmp_path):
    code = "import ctypes; ctypes.CDLL(None).prctl(15, b'ninja'); print(flush=True); input()"
    same, other = (CompileWatch(list, str(tmp_path / name)) for name in ("a", "b"))
    command = [sys.executable, "-c", code, f"{tmp_path}/a/build.ninja"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as ninja:
        ninja.stdout.readline()
        time.sleep(0.6)
        same.sample()
        other.sample()
        ninja.communicate(b"\n")
    assert (same.is_compiling, other.is_compiling) == (True, False)


def test_the_compatibility_variables_reach_engines(monkeypatch):
    settings = {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1", "VLLM_CUDA_COMPATIBILITY_PATH": "/opt/compat"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert settings.items() <= inherited_environment().items()
    assert not settings.keys() & set(ignored_variables())


@pytest.mark.parametrize(
    ("user", "mounts"), [(0, []), (1000, ["--mount=type=tmpfs,target=/a,tmpfs-mode=1777"])]
)
def test_another_user_than_root_can_write_flashinfers_folder(monkeypatch, user, mounts):
    monkeypatch.setattr("os.geteuid", lambda: user)
    image = Image(SimpleNamespace(rootless=False), "name", "id", None, {}, written_folders=("/a",))
    assert image.writable_mounts == mounts
