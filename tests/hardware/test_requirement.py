import pytest

from pytest_vllm_repro.hardware.inventory import inventory
from pytest_vllm_repro.hardware.requirement import Requirement
from pytest_vllm_repro.support.errors import BadInput

H100 = "found 1 x NVIDIA H100 80GB HBM3 (9.0)"


@pytest.mark.parametrize(
    ("needs", "platform", "reason"),
    [
        ({"count": 2, "capability": "==12.1"}, "cuda", f"needs 2 GPUs with capability ==12.1; {H100}"),
        ({"capability": ">=10.0"}, None, f"needs 1 GPU with capability >=10.0; {H100}"),
        ({"capability": ">=8.0,<10"}, "cuda", None),
        ({"vendor": "AMD"}, None, f"needs 1 AMD GPU; {H100}"),
        (
            {"memory_gib": 90},
            "cuda",
            "needs 1 GPU with 90 GiB; found 1 x NVIDIA H100 80GB HBM3 (9.0, 79.6 GiB)",
        ),
        ({"memory_gib": 79.5}, "cuda", None),
        ({}, "rocm", f"needs 1 GPU; {H100}, but this build is for rocm"),
        ({}, "cpu", f"needs 1 GPU; {H100}, but this is a CPU build"),
        ({"count": 2, "cpu": True}, "cuda", f"needs 2 GPUs; {H100}"),
        ({"count": 2, "cpu": True}, None, None),
        ({"capability": "==12.1", "cpu": True}, "cpu", None),
        ({"count": 0}, "cuda", "needs a CPU build; this one is for cuda"),
        ({"count": 0}, "cpu", None),
    ],
)
def test_skip_reasons(gpu_host, needs, platform, reason):
    gpu_host("H100")
    assert Requirement(**needs).unmet(inventory(), platform) == reason


def test_a_cuda_capability_is_not_met_by_an_amd_card(gpu_host):
    gpu_host("8xMI300X")
    assert Requirement(capability=">=8.0").unmet(inventory(), "rocm")
    assert Requirement(capability="==9.4", vendor="amd").unmet(inventory(), "rocm") is None


def test_mig_slices_serve_one_device_tests_only(gpu_host):
    gpu_host("MIG")
    assert Requirement(1).unmet(inventory(), "cuda") is None
    assert Requirement(2).unmet(inventory(), "cuda").endswith("MIG slices cannot work together")


def test_too_little_ram_is_a_skip(gpu_host, monkeypatch):
    gpu_host("none")
    monkeypatch.setattr("pytest_vllm_repro.hardware.cpu.total_ram_gib", lambda: 6.8)
    reason = Requirement(4, cpu=True).unmet(inventory(), "cpu")
    assert reason == "needs 8 GiB of RAM on a CPU build; found 6.8 GiB"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("count", value) for value in (-1, "2", 1.5, True, None)],
        *[("capability", value) for value in ("8.0", 8.0, "", "sm_90", (8, 0))],
        *[("memory_gib", value) for value in (0, "80", float("nan"), True)],
        *[("vendor", value) for value in ("intel", ["amd"])],
        ("cpu", "yes"),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(BadInput, match=f"^{name} must be"):
        Requirement(**{name: value})


def test_no_gpus_cannot_have_a_capability():
    with pytest.raises(BadInput, match="count=0 means CPU builds only"):
        Requirement(0, capability=">=8.0")
