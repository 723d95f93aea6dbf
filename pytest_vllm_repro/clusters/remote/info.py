"""First contact with the cluster, and making a build's Ray agree with its."""

import importlib.metadata
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.builds.installer.extras import ensure_extras
from pytest_vllm_repro.clusters.remote.address import PORT_FIX, TOKEN_FIX, client_env
from pytest_vllm_repro.clusters.remote.connection import RayCallError, RayConnection
from pytest_vllm_repro.support.errors import Blocked

_HELLO_SECONDS = 8
_OLDEST_RAY = ">=2.43"  # for vLLM's compiled graphs
_REFUSED = re.compile(r"(?i)authenticat|token")


@dataclass(frozen=True)
class ClusterInfo:
    address: str
    ray: str
    python: str
    here: str
    """The address of the node that pytest runs on."""

    @property
    def minor_python(self) -> str:
        return ".".join(self.python.split(".")[:2])

    def ray_pin(self, build: Build) -> list[str]:
        """Return what the build needs to join the cluster, or raise Blocked if that cannot be had."""
        own = build.packages["ray"]
        if self.minor_python != build.python_version:
            raise self.mismatch(build, "Name the cluster's environment, or a release, with --vllm.")
        if own != self.ray and not build.managed:
            raise self.mismatch(build, f"Install ray=={self.ray} there, or name the cluster's environment.")
        if not (accepted := _accepted_rays(build)).contains(self.ray, prereleases=True):
            raise self.mismatch(build, f"That vLLM needs Ray {accepted}; start the cluster with such a Ray.")
        return [] if own == self.ray else [f"ray=={self.ray}"]

    def mismatch(self, build: Build, fix: str) -> Blocked:
        return Blocked(
            f"the cluster at {self.address} runs Ray {self.ray} on Python {self.python}, and "
            f"{build.spec.label} has Ray {build.packages['ray']} on Python {build.python_version}. {fix}"
        )

    def join(self, build: Build, extras: Path | None) -> RayConnection:
        connection = RayConnection(build.python, extras, self.address)
        try:
            connection.call("join", self.here)
        except BaseException as error:
            connection.close()
            if isinstance(error, RayCallError):
                raise Blocked(f"cannot join the Ray cluster at {self.address}: {error}") from None
            raise
        return connection


def ask_cluster(address: str, build: Build, progress: Callable[[str], None]) -> ClusterInfo:
    extras = None
    if build.managed and client_env(address).get("RAY_AUTH_MODE") == "token":
        extras = _with_tokens(build, progress)
    with closing(RayConnection(build.python, extras, address)) as connection:
        try:
            connection.call("wake")
            found = connection.call("hello", timeout=_HELLO_SECONDS)
        except RayCallError as error:
            raise Blocked(explain_refusal(address, str(error))) from None
    if not found["here"]:
        raise Blocked(
            f"this host is not a node of the Ray cluster at {address}, and vLLM's driver has to be on one. "
            f"Run pytest on {' or '.join(found['nodes'])}, as the user and in the container that runs Ray."
        )
    return ClusterInfo(address, found["ray"], found["python"], min(found["here"]))


def explain_refusal(address: str, error: str) -> str:
    if _REFUSED.search(error):
        return (
            f"the Ray cluster at {address} did not accept the token. {TOKEN_FIX} "
            "If it has none, unset both and set RAY_AUTH_MODE=disabled."
        )
    return f"no Ray head answered at {address} ({error}). {PORT_FIX}"


def _with_tokens(build: Build, progress: Callable[[str], None]) -> Path | None:
    knows_tokens = ">=2.52"
    if SpecifierSet(knows_tokens).contains(build.packages["ray"], prereleases=True):
        return None
    return ensure_extras(build, [f"ray{knows_tokens}"], progress)


def _accepted_rays(build: Build) -> SpecifierSet:
    declared: Sequence[str] = ()
    for found in importlib.metadata.distributions(name=build.distribution, path=[str(build.site_packages)]):
        declared = found.requires or ()
    rays = [
        requirement
        for requirement in map(Requirement, declared)
        if requirement.name == "ray" and not requirement.marker
    ]
    return rays[0].specifier if rays and build.managed else SpecifierSet(_OLDEST_RAY)
