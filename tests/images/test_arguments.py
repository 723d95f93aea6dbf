"""What a container is given. No GPU is involved: the hosts and the engine are stand-ins."""

import json
import os
from pathlib import Path

import pytest

from pytest_vllm_repro.builds.build import Image
from pytest_vllm_repro.builds.container_engine import ContainerEngine, mount
from pytest_vllm_repro.process.container import files as container_files
from pytest_vllm_repro.process.container.files import needed_paths, working_directory
from tests.driver_standins import GpuHost

TWO_GPUS = """
@pytest.mark.gpu(count=2)
def test_it(vllm_serve):
    vllm_serve(MODEL, env={"HF_TOKEN": "a-secret-token"})
"""


@pytest.mark.parametrize(
    ("program", "host", "version", "expected"),
    [
        ("docker", "4xA30", "0.19.0", ['--gpus="device={1},{3}"']),
        ("podman", "4xA30", "0.19.0", ["--device=nvidia.com/gpu={1}", "--device=nvidia.com/gpu={3}"]),
        (
            "docker",
            "8xMI300X",
            "0.19.0+rocm721",
            ["--device=/dev/dri/renderD132", "--device=/dev/dri/renderD134", "--device=/dev/kfd"],
        ),
    ],
)
def test_only_the_leased_gpus(
    standin_engine, run_cases, monkeypatch, tmp_path, program, host, version, expected
):
    gpus = GpuHost(host, tmp_path / "host")
    gpus.activate(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3")
    monkeypatch.setenv("PYTEST_VLLM_REPRO_CONTAINER_ENGINE", program)
    ran = run_cases(TWO_GPUS, f"--vllm={standin_engine.image(version)}", "--vllm-warm", builds=())

    assert (ran["test_it"]["verdict"], ran["test_it"]["start"]) == ("clean", "cold"), ran.output
    [call] = standin_engine.calls("supervise")
    given = sorted(word for word in call if word.startswith(("--gpus", "--device")))
    assert given == sorted(word.format(*gpus.uuids) for word in expected)
    assert "a-secret-token" not in " ".join(call)
    environment = json.loads((ran.evidence("test_it") / "engine-1/launch.json").read_text())["environment"]
    assert environment["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert environment["HF_HOME"] == os.environ["HF_HOME"]


def test_a_container_that_cannot_start_is_blocked(standin_engine, run_cases):
    standin_engine.fail("run", 'could not select device driver "" with capabilities: [[gpu]].')
    ran = run_cases(TWO_GPUS.replace("count=2", "cpu=True"), f"--vllm={standin_engine.image()}", builds=())
    assert ran["test_it"]["verdict"] == "blocked"
    assert "Install the NVIDIA Container Toolkit" in ran["test_it"]["reason"]


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.setattr(container_files, "_SHARED", ())
    monkeypatch.chdir(tmp_path)
    for folder in ("model", "lora", "draft", "blobs", "opt/venv"):
        (tmp_path / folder).mkdir(parents=True)
    return Image(ContainerEngine("docker", "docker", False), "x", "x", None, {}, (f"{tmp_path}/opt/venv",))


def test_files_that_arguments_name_are_mounted(image, tmp_path):
    (tmp_path / "blobs" / "1").touch()
    (tmp_path / "model" / "config.json").symlink_to("../blobs/1")
    words = [
        f"{tmp_path}/model",
        f"--lora-modules=a={tmp_path}/lora",
        json.dumps({"model": f"{tmp_path}/draft"}),
    ]
    assert needed_paths(image, words) == [tmp_path / name for name in ("blobs", "draft", "lora", "model")]
    assert working_directory(image, words) is None


def test_a_relative_path_means_the_callers_folder(image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "lora")
    assert needed_paths(image, ["../model"]) == [tmp_path / "model"]
    assert working_directory(image, ["../model"]) == tmp_path / "lora"


def test_nothing_hides_the_images_own_files(image, tmp_path):
    assert (
        needed_paths(image, ["/", "/usr/lib", f"{tmp_path}/opt", "org/model", "x" * 5000, "{not json"]) == []
    )


def test_a_comma_in_a_path_adds_no_mount_option():
    assert mount(Path("/a,readonly")) == '--mount=type=bind,"source=/a,readonly","target=/a,readonly"'
