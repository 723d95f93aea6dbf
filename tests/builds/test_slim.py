import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_vllm_repro.builds.cache.installed import cache_size, remove_build
from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.installer import slim as slim_installer
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.support.compiler import c_compiler, run_tool
from pytest_vllm_repro.support.errors import Blocked
from tests.builds.conftest import install, run_in
from tests.builds.test_cache import MB, command, listed
from tests.builds.test_limit import restore

CUDNN = "nvidia/cudnn/lib/libcudnn.so.9"


@pytest.fixture(autouse=True)
def releases(upstream, monkeypatch):
    monkeypatch.setenv("PYTEST_VLLM_REPRO_VARIANT", "cuda")
    files = {
        "nvidia/cudnn/include/cudnn.h": "size_t cudnnGetVersion(void);\nint cudnnCreate (void **handle);",
        "nvidia/cudnn/include/cudnn_version.h": "#define CUDNN_VERSION 91234",
        CUDNN: "k" * 30 * MB,
    }
    upstream.publish("nvidia-cudnn-cu13", "9.12.34", files=files)
    upstream.publish(
        "nvidia-cuda-nvrtc", "13.0", files={"nvidia/libnvrtc.alt.so.13": "other", "nvidia/kept": "x"}
    )
    for version in ("0.23.0", "0.24.0"):
        upstream.publish("vllm", version, requires=["nvidia-cudnn-cu13", "nvidia-cuda-nvrtc"])


def install_slim(text):
    return ensure_build(parse_spec(text, simulated=True), lambda text: None)


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_left_out_library_tells_its_version_and_refuses_all_else(upstream, serves_ranges):
    upstream.serves_ranges = serves_ranges
    build = install_slim("0.24.0")

    calls = f"import ctypes; it = ctypes.CDLL('{build.site_packages / CUDNN}')"
    assert run_in(build, f"{calls}; print(it.cudnnGetVersion(), it.cudnnCreate())") == "91234 801"
    assert (build.site_packages / CUDNN).stat().st_size < MB
    assert (upstream.bytes_sent < 15 * MB) == serves_ranges
    assert cache_size() < 15 * MB


def test_loading_a_library_that_is_left_out_whole_is_reported_to_the_simulator(tmp_path):
    (tmp_path / "card.c").write_text(
        "#include <stdio.h>\nint unsimulated_call(char *name) { return puts(name); }"
    )
    run_tool(c_compiler(), "-shared", "-fPIC", tmp_path / "card.c", "-o", tmp_path / "card.so")
    build = install_slim("0.24.0")

    card = f"import ctypes; ctypes.CDLL('{tmp_path}/card.so', ctypes.RTLD_GLOBAL)"
    said = run_in(build, f"{card}; ctypes.CDLL('{build.site_packages}/nvidia/libnvrtc.alt.so.13')")
    assert said == "dlopen(libnvrtc.alt.so.13)"


def test_a_library_without_its_debugging_data_still_works_and_passes_a_restore(upstream, tmp_path):
    (tmp_path / "it.c").write_text("int zeros[99], seven = 7; int answer(void) { return seven + zeros[5]; }")
    (tmp_path / "debug").write_bytes(b"d" * 5 * MB)
    run_tool(c_compiler(), "-shared", "-fPIC", tmp_path / "it.c", "-o", tmp_path / "it.so")
    run_tool("objcopy", f"--add-section=.debug_info={tmp_path / 'debug'}", tmp_path / "it.so")
    upstream.publish("triton", "3.6", files={"triton/_C/libtriton.so": (tmp_path / "it.so").read_bytes()})
    upstream.publish("uvloop", "1.0", files={"uvloop/script.so": "INPUT(-lc)" * 9})
    upstream.publish("vllm", "0.25.0", requires=["triton", "uvloop", "nvidia-cudnn-cu13"])
    library = install_slim("0.25.0").site_packages / "triton/_C/libtriton.so"
    restore(tmp_path)

    build = ensure_build(parse_spec("0.25.0", simulated=True), (said := []).append)
    assert said == ["0.25.0: checking its files, since it was copied here"]
    assert library.stat().st_size < MB
    assert (build.site_packages / "uvloop/script.so").read_text() == "INPUT(-lc)" * 9
    assert run_in(build, f"import ctypes; print(ctypes.CDLL('{library}').answer())") == "7"


def test_a_real_gpu_never_gets_a_slim_build(tmp_path):
    slim, full = install_slim("0.24.0"), install("0.24.0")

    assert (full.site_packages / CUDNN).stat().st_size == 30 * MB
    assert (slim.id, slim.requirements()) == (full.id, full.requirements())
    assert [build["slim"] for build in json.loads(command("list", "--json").stdout)["builds"]] == [
        True,
        False,
    ]
    assert command("list").stdout.count("slim: for simulated cards") == 1
    (tmp_path / "link").symlink_to(slim.python.parents[1])
    with pytest.raises(Blocked, match="for simulated cards only"):
        install(str(tmp_path / "link"))


def test_a_search_removes_its_slim_build_and_not_the_full_one_of_the_user():
    slim = install_slim("0.24.0")
    command("install", "0.24.0")

    assert remove_build(slim.spec)
    assert not slim.python.exists()
    assert list(listed()) == ["0.24.0"]


def test_an_installed_full_build_serves_simulated_cards_without_a_network(upstream):
    full = install("0.24.0")
    upstream.online = False
    assert install_slim("0.24.0").python == full.python


def test_two_slim_builds_share_what_was_trimmed():
    old, new = install_slim("0.23.0"), install_slim("0.24.0")
    assert os.path.samefile(old.site_packages / CUDNN, new.site_packages / CUDNN)


def test_slim_builds_that_are_asked_for_at_once_share_it_too():
    with ThreadPoolExecutor() as pool:
        old, new = pool.map(install_slim, ["0.23.0", "0.24.0"])
    assert os.path.samefile(old.site_packages / CUDNN, new.site_packages / CUDNN)


def test_a_package_that_was_once_installed_whole_is_not_passed_on(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(slim_installer, "_open_wheel", lambda *wanted: None)
        assert (install_slim("0.23.0").site_packages / CUDNN).stat().st_size == 30 * MB
    assert (install_slim("0.24.0").site_packages / CUDNN).stat().st_size < MB
