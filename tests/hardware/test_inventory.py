import json
import os
import subprocess
import sys

import psutil
import pytest

from pytest_vllm_repro.hardware.device import Device
from pytest_vllm_repro.hardware.inventory import hardware_record, inventory
from pytest_vllm_repro.hardware.leases.lease import worker_count
from tests.driver_standins import GpuHost


@pytest.mark.parametrize(
    ("host", "description", "label"),
    [
        ("8xH100", "8 x NVIDIA H100 80GB HBM3 (9.0)", "H100 (sm_90)"),
        ("4xA30", "4 x NVIDIA A30 (8.0)", "A30 (sm_80)"),
        ("GB10", "1 x NVIDIA GB10 (12.1)", "GB10 (sm_121)"),
        ("RTX-PRO-6000", "1 x NVIDIA RTX PRO 6000 Blackwell Server Edition (12.0)", "RTX PRO 6000 (sm_120)"),
        ("mixed", "1 x NVIDIA L4 (8.9), 2 x NVIDIA H100 80GB HBM3 (9.0), 1 x NVIDIA A30 (8.0)", "L4 (sm_89)"),
        ("MIG", "2 x NVIDIA H100 80GB HBM3 MIG 3g.40gb (9.0)", "H100 MIG 3g.40gb (sm_90)"),
        ("8xMI300X", "8 x AMD Instinct MI300X (gfx942)", "MI300X (gfx942)"),
        (
            "lost",
            "3 x NVIDIA H100 80GB HBM3 (9.0) (GPU 1 is set aside: NVML says 'GPU is lost')",
            "H100 (sm_90)",
        ),
        (
            "driver-mismatch",
            "no GPU (the NVIDIA driver does not answer: RM has detected an NVML/RM version mismatch.)",
            "cpu",
        ),
    ],
)
def test_hosts_are_described(gpu_host, host, description, label):
    gpu_host(host)
    found = inventory()
    assert found.describe() == description
    assert hardware_record(found, None)["label"] == label
    assert len(json.loads(json.dumps(found.to_json()))["devices"]) == len(found.devices)


def test_the_library_is_found_by_the_loader(tmp_path):
    code = "from pytest_vllm_repro.hardware.inventory import inventory as i; print(i().driver, i().cuda)"
    env = {**os.environ, **GpuHost("H100", tmp_path).env}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "580.95.05 13.0\n"


def test_no_driver_is_an_ordinary_state(gpu_host, monkeypatch):
    def no_library(name):
        raise OSError(name)

    gpu_host("none")
    monkeypatch.setattr("pynvml.nvmlLib", None)
    monkeypatch.setattr("pynvml.CDLL", no_library)
    assert inventory().describe() == "no GPU (no NVIDIA or AMD driver)"


def test_unified_memory_is_the_hosts(gpu_host):
    gpu_host("GB10")
    assert inventory().devices[0].memory_gib == psutil.virtual_memory().total / 2**30


def test_a_gpu_that_may_not_be_opened_has_no_number(gpu_host):
    host = gpu_host("denied")
    assert [(device.index, device.uuid) for device in inventory().devices] == [(0, host.uuids[1])]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("3,1", [3, 1]),
        (" 2, 0 ", [2, 0]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("0,2,-1,1", [0, 2]),
        ("0,9,1", [0]),
        ("1,1", []),
        ("0,1,", [0, 1]),
        ("{2}", [2]),
        ("{3:.12},{0:.12}", [3, 0]),
        ("1,{2}", [1, 2]),
        ("GPU-", []),
        ("²", []),
    ],
)
def test_cuda_visible_devices(gpu_host, monkeypatch, value, expected):
    host = gpu_host("4xA30")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value.format(*host.uuids))
    found = inventory()
    assert [device.index for device in found.devices] == expected
    assert ("hides all 4" in found.describe()) == (not expected)


@pytest.mark.parametrize(("value", "expected"), [("{2}", [2]), ("MIG-{0}/2/0", [1]), ("0", [1, 2])])
def test_mig_slices_can_be_named(gpu_host, monkeypatch, value, expected):
    host = gpu_host("MIG")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value.format(*host.uuids))
    assert [device.uuid for device in inventory().devices] == [host.uuids[at] for at in expected]


def test_a_hidden_lost_gpu_is_no_concern(gpu_host, monkeypatch):
    gpu_host("lost")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    assert inventory().describe() == "2 x NVIDIA H100 80GB HBM3 (9.0)"


def test_hip_counts_within_what_rocr_leaves(gpu_host, monkeypatch, take):
    host = gpu_host("8xMI300X")
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,GPU-0000000000000001")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    lease = take(platform="rocm")
    assert [device.uuid for device in lease.devices] == [host.uuids[1]]
    assert lease.env() == {
        "ROCR_VISIBLE_DEVICES": "4,GPU-0000000000000001",
        "HIP_VISIBLE_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": "1",
    }


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA H100 NVL", "H100"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti SUPER"),
        ("Tesla T4", "T4"),
        ("NVIDIA Graphics Device", "Graphics Device"),
    ],
)
def test_labels_are_short(name, label):
    assert Device(0, "GPU-0", name, "nvidia", None, 1).label == label


def test_a_record_names_the_leased_devices(gpu_host, take):
    gpu_host("mixed")
    assert hardware_record(inventory(), "cuda", take(2).devices) == {
        "label": "H100 (sm_90)",
        "count": 2,
        "name": "NVIDIA H100 80GB HBM3",
        "driver": "580.95.05",
        "cuda": "13.0",
    }
    assert hardware_record(inventory(), "cpu")["label"] == "cpu"


def test_worker_count_follows_the_visible_devices(gpu_host, monkeypatch):
    gpu_host("8xH100")
    assert worker_count() == 8
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,5")
    assert worker_count() == 3
    monkeypatch.setattr("pytest_vllm_repro.hardware.cpu.cores", lambda: list(range(64)))
    monkeypatch.setattr("pytest_vllm_repro.hardware.cpu.total_ram_gib", lambda: 32)
    assert worker_count("cpu") == 7
