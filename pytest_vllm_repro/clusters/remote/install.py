"""Gets the build under test onto a node that shares no files with this host."""

import importlib.metadata
import json
import platform
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name
from uv import find_uv_bin

from pytest_vllm_repro.builds import probe
from pytest_vllm_repro.builds.build import Build, digest
from pytest_vllm_repro.clusters.remote.connection import RayCallError, RayConnection
from pytest_vllm_repro.clusters.remote.nodes import Node, on_node
from pytest_vllm_repro.process.launcher import Launcher
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import GUEST_DIR

_INSTALL_SECONDS = 3 * 3600  # a fork is compiled there


class Installer:
    """`folder` is private to the test, and exists on every node."""

    def __init__(
        self,
        connection: RayConnection,
        launcher: Launcher,
        here: Node,
        folder: Path,
        progress: Callable[[str], None],
    ) -> None:
        self._connection = connection
        self._launcher = launcher
        self._here = here
        self._folder = folder
        self._progress = progress

    def python_on(self, node: Node) -> str:
        if node is self._here:
            return str(self._launcher.build.python)
        return self._install(node) if self._launcher.build.managed else self._find_own(node)

    def _install(self, node: Node) -> str:
        build, wheels = self._replica
        name = f"{build.distribution}-{build.version}-{digest(build.id, build.packages)}"
        with on_node(node.ip, f"install {build.spec.label}"):
            if python := self._connection.call("ask", node.id, "installed", name):
                return str(python)
            if node.machine != platform.machine():
                raise RayCallError(f"it is {node.machine}, and the build is for {platform.machine()}")
            self._progress(f"{build.spec.label}: installing it on Ray node {node.ip}")
            texts = {**build.install_files(), "install.sh": install_script(build, node)}
            files = {str(self._folder / "uv"): find_uv_bin(), **wheels}
            for file, text in texts.items():
                (self._folder / file).write_text(text)
                files[str(self._folder / file)] = str(self._folder / file)
            self._connection.call("send", node.id, files, timeout=_INSTALL_SECONDS)
            script = str(self._folder / "install.sh")
            return str(
                self._connection.call("ask", node.id, "install", name, script, timeout=_INSTALL_SECONDS)
            )

    @cached_property
    def _replica(self) -> tuple[Build, dict[str, str]]:
        """Return the build with its extras and the cluster's Ray, and the wheel files that must travel."""
        build, extras = self._launcher.build, self._launcher.extras
        added = importlib.metadata.distributions(path=[str(extras)]) if extras else ()
        packages = build.packages | {
            str(canonicalize_name(package.name)): package.version for package in added
        }
        urls, wheels = dict(build.urls), {}
        for package, url in build.urls.items():
            if url.startswith("file:") and (wheel := Path(unquote(urlsplit(url).path))).is_file():
                wheels[str(self._folder / wheel.name)] = str(wheel)
                urls[package] = (self._folder / wheel.name).as_uri()
        return replace(build, packages=packages, urls=urls), wheels

    def _find_own(self, node: Node) -> str:
        """Find the user's own environment on a node. It is never installed, so it must match already."""
        build = self._launcher.build
        if build.edit:
            raise Blocked(
                f"{build.spec.label} cannot be copied to other nodes. Put it over a release instead."
            )
        if self._launcher.packages:
            raise Blocked(
                f"{', '.join(self._launcher.packages)} cannot be added to {build.spec.label} on other nodes; "
                "name a release with --vllm, which is installed on each"
            )
        runs_ray = Path(self._here.python).parent == build.python.parent
        python = node.python if runs_ray else str(build.python)
        script = str(self._folder / "probe.py")
        with on_node(node.ip, f"use {python}"):
            self._connection.call("send", node.id, {script: str(GUEST_DIR / "probe.py")})
            answer = self._connection.call(
                "ask", node.id, "run", [python, script, "describe", "/dev/stdout"], {}
            )
        if difference := describe_difference(self._own, probe.Description(**json.loads(answer))):
            raise Blocked(
                f"{difference} in {python} on Ray node {node.ip}. "
                "Install the same on every node, or name a release with --vllm."
            )
        return python

    @cached_property
    def _own(self) -> probe.Description:
        return probe.describe(self._launcher.build.python, managed=False)


def install_script(build: Build, node: Node) -> str:
    return (
        'set -eu\nHERE=$(dirname "$0")\nchmod +x "$HERE/uv"\nPATH=$HERE:$PATH\n'
        "unset PYTHONPATH PYTHONDONTWRITEBYTECODE VIRTUAL_ENV\n"
        f'uv venv --quiet --no-project --python {shlex.quote(node.python)} "$VENV"\n'
        f"{build.install_script()}"
        # A library that the node lacks must not pass for a crash of vLLM.
        "VLLM_NO_USAGE_STATS=1 \"$VENV/bin/python\" -c 'import ray, vllm.entrypoints.cli.serve'\n"
    )


def describe_difference(here: probe.Description, there: probe.Description) -> str | None:
    def versions(found: probe.Description) -> str:
        vllm = f"vLLM {found.packages.get(found.distribution or '')}" if found.folder else "no vLLM"
        return f"{vllm} with Ray {found.packages.get('ray')} on Python {found.python}"

    if versions(here) != versions(there):
        return f"this host has {versions(here)}, but there is {versions(there)}"
    return None if here.content == there.content else "this host's vLLM has other files than the one"
