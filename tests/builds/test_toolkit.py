"""Which CUDA toolkit a build's engines get, with scripts that stand in for nvcc."""

from pathlib import Path

import pytest

from pytest_vllm_repro.builds import toolkit
from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.builds.toolkit import toolkit_env, toolkit_problems
from pytest_vllm_repro.simulator.cards import parse_simulated


def touch(folder, *names, text=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def make_toolkit(home, version, *, curand=True):
    touch(home, "bin/nvcc", text=f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V0'\n")
    (home / "bin/nvcc").chmod(0o755)
    touch(home, "include/cuda.h", *["include/curand.h"] * curand)
    return home


@pytest.fixture(autouse=True)
def no_host_toolkit(tmp_path, monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH", "MAX_JOBS", "VLLM_ENABLE_CUDA_COMPATIBILITY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "host/bin"))
    monkeypatch.setattr(toolkit, "_DEFAULT_HOME", str(tmp_path / "default"))


@pytest.fixture
def cuda_build(tmp_path):
    def make(major, platform="cuda"):
        site = tmp_path / "venv/lib/python3.12/site-packages"
        if major == 13:
            touch(make_toolkit(site / "nvidia/cu13", "13.2"), "lib/libcudart.so.13")
            packages, wheel = {"nvidia-cuda-runtime": "13.0.96"}, "13.0"
        else:
            touch(site, "nvidia/curand/include/curand.h", "nvidia/cublas/lib/libcublas.so.12")
            packages, wheel = {"nvidia-cuda-runtime-cu12": "12.8.90"}, "12.9"
        touch(site, "vllm/envs.py", text=f'    VLLM_MAIN_CUDA_VERSION: str = "{wheel}"\n')
        packages["flashinfer-python"] = "0.6.4"
        python = tmp_path / "venv/bin/python"
        return Build("id", parse_spec("0.19.0"), "0.19.0", python, platform, packages=packages)

    return make


def test_a_cuda_13_build_compiles_with_its_own_packages(cuda_build, tmp_path):
    make_toolkit(tmp_path / "host", "13.0")
    build = cuda_build(13)
    env = toolkit_env(build, tmp_path / "cache")

    home = Path(env["CUDA_HOME"])
    assert "nvidia/cu13" in str((home / "bin/nvcc").resolve())
    assert (home / "include/curand.h").exists()
    assert (home / "lib64/libcudart.so").resolve().name == "libcudart.so.13"
    assert "libcuda.so.1" in (home / "lib64/stubs/libcuda.so").read_text()
    assert env["FLASHINFER_WORKSPACE_BASE"] == str(tmp_path / "cache")
    assert toolkit_env(build, tmp_path / "cache") == env
    assert not list(toolkit_problems(build, "13.0"))


@pytest.mark.parametrize(("version", "wins"), [("13.1", True), ("11.8", False)])
def test_the_callers_toolkit_wins_if_it_is_new_enough(cuda_build, tmp_path, monkeypatch, version, wins):
    monkeypatch.setenv("CUDA_HOME", named := str(make_toolkit(tmp_path / "named", version)))
    assert (toolkit_env(cuda_build(13), tmp_path / "cache")["CUDA_HOME"] == named) is wins


def test_the_build_lends_curand_to_a_bare_compiler(cuda_build, tmp_path):
    home = make_toolkit(tmp_path / "default", "12.9", curand=False)
    build = cuda_build(12)
    env = toolkit_env(build, tmp_path / "cache")

    assert env["CUDA_HOME"] == str(home)
    assert Path(env["CPLUS_INCLUDE_PATH"], "curand.h").exists()
    assert Path(env["LIBRARY_PATH"], "libcublas.so").exists()
    assert not list(toolkit_problems(build, "12.9"))


@pytest.mark.parametrize(
    ("nvcc", "driver", "problem"),
    [
        (None, "13.0", "neither it nor this host has nvcc"),
        ("12.0", "13.0", "is 12.0, older than its CUDA 12.8"),
        ("13.0", "12.9", "too new for a driver"),
        ("12.9", "12.8", "built with CUDA 12.9 and the driver runs 12.8, so kernels such as Marlin's"),
        ("12.9", "11.8", "no engine starts"),
    ],
)
def test_problems_are_known_beforehand(cuda_build, tmp_path, nvcc, driver, problem):
    if nvcc:
        make_toolkit(tmp_path / "host", nvcc)
    assert problem in next(toolkit_problems(cuda_build(12), driver))


def test_on_rtx_blackwell_an_older_driver_cannot_load_default_attention(cuda_build):
    cards = parse_simulated("gb10").inventory().devices
    assert "default attention does not load" in next(toolkit_problems(cuda_build(12), "12.8", cards))


def test_the_compatibility_package_excuses_an_old_driver(cuda_build, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_CUDA_COMPATIBILITY", "1")
    assert not list(toolkit_problems(cuda_build(13), "12.8"))


@pytest.mark.parametrize(("cores", "ram", "jobs"), [(20, 120, "7"), (4, 2000, "4"), (8, 8, "1")])
def test_jobs_are_limited_by_ram_and_cores(cuda_build, tmp_path, monkeypatch, cores, ram, jobs):
    monkeypatch.setattr(toolkit.cpu, "cores", lambda: range(cores))
    monkeypatch.setattr(toolkit.cpu, "total_ram_gib", lambda: ram)
    assert toolkit_env(cuda_build(12), tmp_path)["MAX_JOBS"] == jobs
    monkeypatch.setenv("MAX_JOBS", "3")
    assert toolkit_env(cuda_build(12), tmp_path)["MAX_JOBS"] == "3"


def test_other_platforms_get_nothing(cuda_build, tmp_path):
    assert toolkit_env(cuda_build(12, "cpu"), tmp_path) == {}


@pytest.mark.parametrize(("packages", "value"), [({}, "1"), ({"flashinfer-cubin": "0.6.4"}, None)])
def test_vllm_does_not_choose_other_kernels_for_want_of_a_download(cuda_build, tmp_path, packages, value):
    build = cuda_build(13)
    build.packages.update(packages)
    assert toolkit_env(build, tmp_path / "cache").get("VLLM_HAS_FLASHINFER_CUBIN") == value
