"""From `docker://IMAGE` to a build, or to a message that names the fix."""

import venv

import pytest
from packaging.version import Version

from pytest_vllm_repro.builds import image as image_module
from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.support.errors import Blocked
from tests.standin import make_build

DENIED = (
    "permission denied while trying to connect to the Docker daemon socket at unix:///var/run/docker.sock"
)
STOPPED = "Cannot connect to the Docker daemon at unix:///var/run/docker.sock. Is the docker daemon running?"


def build_of(spec, progress=lambda text: None):
    return ensure_build(parse_spec(spec), progress)


def test_a_missing_image_is_pulled_once_and_examined_once(standin_engine):
    spec, said = standin_engine.image(env=["PULLED=1"], place="registry"), []
    build = build_of(spec, said.append)
    assert f"{spec}: 0123abcd: Pull complete" in said
    assert (build.release, build.platform, build.published) == (
        Version("0.19.0"),
        "cpu",
        "2026-04-03T01:02:03Z",
    )
    assert build.image.digest.startswith("example/vllm@sha256:")
    assert build_of(spec, pytest.fail) == build
    assert standin_engine.calls("pull") == [["docker", "pull", "docker.io/example/vllm:v0.19.0"]]
    assert len(standin_engine.calls("probe")) == 2


def test_a_tag_that_moves_is_another_build(standin_engine):
    before = build_of(standin_engine.image())
    after = build_of(standin_engine.image(env=["VLLM_USE_V1=0", "VLLM_USAGE_SOURCE=production-docker-image"]))
    assert before.spec == after.spec
    assert before.id != after.id
    assert after.notes == ("The image sets VLLM_USE_V1=0.",)


def test_podman_serves_when_docker_does_not_answer(standin_engine):
    standin_engine.fail("docker-version", STOPPED)
    assert build_of(standin_engine.image()).image.engine.name == "podman"


@pytest.mark.parametrize(
    ("said", "fix"), [(DENIED, "usermod -aG docker"), (STOPPED, "systemctl start docker")]
)
def test_an_engine_that_cannot_be_used(standin_engine, monkeypatch, said, fix):
    monkeypatch.setenv("PYTEST_VLLM_REPRO_CONTAINER_ENGINE", "docker")
    standin_engine.fail("version", said)
    with pytest.raises(Blocked, match=fix):
        build_of(standin_engine.image())


def test_no_engine(own_host, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("PYTEST_VLLM_REPRO_CONTAINER_ENGINE", raising=False)
    with pytest.raises(Blocked, match="needs Docker or Podman"):
        build_of("docker://example/vllm")
    monkeypatch.setenv("PYTEST_VLLM_REPRO_CONTAINER_ENGINE", "dokcer")
    with pytest.raises(Blocked, match="'dokcer', which is not a program"):
        build_of("docker://example/vllm")


def test_no_such_image(standin_engine):
    with pytest.raises(Blocked, match=r"manifest unknown\. Check the image's name and tag.*docker login"):
        build_of("docker://example/vllm:v9")
    with pytest.raises(Blocked, match="has no image localhost/mine"):
        build_of("docker://localhost/mine")
    assert len(standin_engine.calls("pull")) == 1


def test_an_engine_on_another_host(standin_engine, monkeypatch):
    monkeypatch.setattr(image_module, "place", lambda: ["another boot"])
    with pytest.raises(Blocked, match="Run pytest on the engine's own host"):
        build_of(standin_engine.image())


def test_an_image_without_vllm(standin_engine, tmp_path):
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(Blocked, match="has no vLLM"):
        build_of(standin_engine.image(venv=tmp_path))


def test_only_a_gpu_image_may_fail_to_import_for_want_of_a_gpu(standin_engine, tmp_path):
    def image(version, library):
        folder = make_build(tmp_path / f"{version}-{library}", version)
        [main] = folder.glob("lib/*/site-packages/vllm/entrypoints/cli/main.py")
        main.write_text(f"raise ImportError('{library}: cannot open shared object file')")
        return standin_engine.image(version, venv=folder)

    assert build_of(image("0.19.0", "libcuda.so.1")).platform == "cuda"
    for broken in (("0.19.0", "libavutil.so"), ("0.19.0+cpu", "libcuda.so.1")):
        with pytest.raises(Blocked, match=f"does not import: ImportError: {broken[1]}"):
            build_of(image(*broken))
