import functools
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.images.local_images import import_image, podman, podman_env, shared_libraries
from tests.images.waiting import eventually


def pytest_collection_modifyitems(config, items):
    """Tests with the real Podman run only when they are asked for: `make test-images`."""
    if "images" not in config.option.markexpr:
        unasked = [item for item in items if item.get_closest_marker("images")]
        items[:] = [item for item in items if item not in unasked]
        config.hook.pytest_deselected(items=unasked)


class StandinEngine:
    def __init__(self, folder, standin):
        self.folder = folder
        self._standin = standin
        for name in ("bin", "images", "registry", "containers"):
            (folder / name).mkdir()
        script = Path(__file__).with_name("standin_engine.py")
        for name in ("docker", "podman"):
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {sys.executable} -IS {script} {name} "$@"\n')
            (folder / "bin" / name).chmod(0o755)

    def image(self, version="0.19.0+cpu", env=(), *, name=None, place="images", venv=None):
        name = name or f"example/vllm:v{version.partition('+')[0]}"
        settings = [f"PATH={venv or self._standin(version)}/bin:/usr/bin:/bin", *env]
        digest = hashlib.sha256(repr(settings).encode()).hexdigest()
        details = {
            "Id": f"sha256:{digest}",
            "RepoTags": [name],
            "RepoDigests": [f"{name.rpartition(':')[0]}@sha256:{digest[::-1]}"],
            "Created": "2026-04-03T01:02:03.123456789Z",
            "Config": {"Env": settings, "Entrypoint": ["vllm", "serve"]},
        }
        (self.folder / place / name.replace("/", "_")).write_text(json.dumps(details))
        return f"docker://{name}"

    def fail(self, command, message):
        (self.folder / f"fail-{command}").write_text(message)

    def calls(self, word):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if word in call]

    def containers(self):
        return os.listdir(self.folder / "containers")


class Podman:
    def __init__(self, standin):
        self._standin = standin
        self._image = functools.cache(self._import)

    def image(self, version="0.19.0+cpu", env=()):
        return self._image(version, tuple(env))

    def _import(self, version, env):
        name = f"localhost/standin-{len(env)}:v{version.partition('+')[0]}"
        return import_image(name, self._standin(version), env, system=shared_libraries())

    def containers(self):
        return podman("ps", "--all", "--quiet").split()


@pytest.fixture
def standin_engine(tmp_path_factory, standin, own_host, monkeypatch):
    engine = StandinEngine(tmp_path_factory.mktemp("engine"), standin)
    monkeypatch.setenv("STANDIN_ENGINE", str(engine.folder))
    monkeypatch.setenv("PATH", f"{engine.folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HOME", str(engine.folder / "hub"))
    monkeypatch.delenv("PYTEST_VLLM_REPRO_CONTAINER_ENGINE", raising=False)
    return engine


@pytest.fixture(scope="session")
def real_podman(tmp_path_factory, standin):
    if not (shutil.which("podman") and shutil.which("runc")):
        pytest.skip("needs Podman and runc (apt install podman runc)")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in podman_env(tmp_path_factory.mktemp("p")).items():
            patch.setenv(name, value)
        engine = Podman(standin)
        try:
            podman("info")
            name = engine.image().removeprefix("docker://")
            podman("run", "--rm", "--pull=never", "--network=host", "--entrypoint=python3", name, "--version")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"Podman cannot run a container here: {error.stderr}")
        yield engine
        podman("rmi", "--all", "--force")


@pytest.fixture
def registry(tmp_path, monkeypatch):
    """The address of a real registry on loopback."""
    if not shutil.which("docker-registry"):
        pytest.skip("needs a registry (apt install docker-registry)")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"127.0.0.1:{port}"
    storage = {"filesystem": {"rootdirectory": str(tmp_path / "registry")}}
    config, trust = tmp_path / "registry.yml", tmp_path / "registries.conf"
    config.write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": address}}))
    trust.write_text(f'[[registry]]\nlocation = "{address}"\ninsecure = true\n')
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(trust))
    with subprocess.Popen(["docker-registry", "serve", config], stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: psutil.Process(server.pid).net_connections())
            yield address
        finally:
            server.kill()


@pytest.fixture(params=["standin_engine", pytest.param("real_podman", marks=pytest.mark.images)])
def engine(request):
    """Either container engine, with the stand-in vLLM in its images."""
    return request.getfixturevalue(request.param)
