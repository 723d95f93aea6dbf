"""Installs what a vLLM requires, as of its date and with the torch that fits."""

import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from pytest_vllm_repro.builds.cache.entry import Manifest
from pytest_vllm_repro.builds.cache.limit import make_room
from pytest_vllm_repro.builds.host import Platform, is_arm
from pytest_vllm_repro.builds.installer.slim import install_trimmed, trims_of
from pytest_vllm_repro.builds.installer.uv import NoSolution, as_of, run_uv
from pytest_vllm_repro.builds.source import Source
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.builds.upstream import web
from pytest_vllm_repro.builds.upstream.index import download_bytes, list_wheels
from pytest_vllm_repro.support.errors import Blocked

TORCH_SETTING = "PYTEST_VLLM_REPRO_TORCH_INDEX"
_TORCH_INDEX = "https://download.pytorch.org/whl"
_TORCH_FAMILY = ("torch", "torchvision", "torchaudio", "torchcodec")
_FIRST_ARM_TORCH_WITH_CUDA = Version("2.11")  # on PyPI
_FIRST_WITHOUT_COMPILED_GRAPHS = Version("0.33")
# An installed package with its bytecode is about this many times its wheel.
_UNPACKED = 3


@dataclass
class Resolution:
    """How the dependencies were chosen."""

    as_of: str | None = None
    find_links: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def requirements_of(distribution: Distribution, extras: Sequence[str], python: str) -> list[Requirement]:
    """Those that apply on this host, without their markers."""
    host = {"python_version": python, "python_full_version": f"{python}.99"}
    wanted = []
    for requirement in map(Requirement, distribution.requires or ()):
        marker, requirement.marker = requirement.marker, None
        if marker is None or any(marker.evaluate(host | {"extra": extra}) for extra in ("", *extras)):
            requirement.name = canonicalize_name(requirement.name)
            wanted.append(requirement)
        elif requirement.name == "setuptools":
            # vLLM counts on a venv of Python 3.11 or older to come with it; uv's does not.
            wanted.append(Requirement("setuptools"))
    return wanted


def ray_requirement(platform: Platform, version: Version | None) -> str:
    """Ray's compiled graphs need CuPy for NCCL, and only vLLM's older Ray executor uses them."""
    may_use_graphs = version is None or version < _FIRST_WITHOUT_COMPILED_GRAPHS
    return "ray[cgraph]" if platform == "cuda" and may_use_graphs else "ray"


def install_dependencies(
    site: Path,
    requirements: list[Requirement],
    source: Source,
    platform: Platform,
    spec: Spec,
    progress: Callable[[str], None],
) -> Resolution:
    resolution = Resolution(find_links=list(source.find_links))
    if not source.find_links:
        _choose_torch(requirements, source, platform, resolution)
    lines = [*map(str, requirements), ray_requirement(platform, source.version)]
    lines += [f"--find-links {page}" for page in resolution.find_links]
    for date in _dates_to_try(source):
        when = date or "today"
        progress(f"installing its dependencies as of {when}")
        try:
            _install_as_of(date, lines, site, spec, progress)
        except NoSolution as error:
            failure = error
            continue
        resolution.as_of = date
        if date is None:
            resolution.notes.append(
                "Its dependencies are those of the day of install, not of the build's date."
            )
        return resolution
    raise Blocked(f"{failure} Name another build, or an environment of your own.")


def _install_as_of(
    date: str | None, lines: list[str], site: Path, spec: Spec, progress: Callable[[str], None]
) -> None:
    options: list[str | Path] = ["--python", site.parents[2] / "bin" / "python", *as_of(date)]
    uv = functools.partial(run_uv, doing=f"install the dependencies of {spec.label} as of {date or 'today'}")
    with tempfile.TemporaryDirectory(prefix="vllm-resolve-") as folder:
        resolved = Path(folder, "resolved.txt")
        uv(["pip", "compile", "-", "--quiet", "-o", resolved, *options], requirements=lines)
        versions = dict(re.findall(r"(?m)^([\w.-]+)==(\S+)", resolved.read_text("utf-8")))
    trimmed = trims_of(versions) if spec.simulated else {}
    size_of = functools.cache(download_bytes)

    def needed_beside(others: Sequence[Manifest]) -> int:
        shared = {
            name
            for other in others
            for name, _ in other.packages.items() & versions.items()
            if not (other.slim and trims_of({name: ""}))
        }
        new = [name for name in versions if name not in shared and name not in trimmed]
        with ThreadPoolExecutor() as pool:
            return _UNPACKED * sum(pool.map(size_of, new, map(versions.get, new)))

    make_room(spec.label, needed_beside, progress)
    pins = install_trimmed(site, versions, site.parent.name.removeprefix("python")) if trimmed else []
    uv(["pip", "install", *options], requirements=[*lines, *pins], progress=progress)


def _dates_to_try(source: Source) -> Iterator[str | None]:
    yield from source.dates
    # Some mirrors give no upload times, and uv then finds nothing as of any date.
    if None not in source.dates and not (
        source.dates and any(wheel.uploaded for wheel in list_wheels("ray"))
    ):
        yield None


def _choose_torch(
    requirements: list[Requirement], source: Source, platform: Platform, resolution: Resolution
) -> None:
    """Narrows the torch family in `requirements` to builds that can be had and that fit together."""
    family = [requirement for requirement in requirements if requirement.name in _TORCH_FAMILY]
    torch = next(
        filter(None, (_pin(requirement) for requirement in family if requirement.name == "torch")), None
    )
    if torch is None:
        return
    for requirement in family:
        if requirement.name == "torchaudio":
            # From 2.11 it no longer pins its torch, yet does not load with an older one.
            requirement.specifier &= SpecifierSet(f"<={torch.public}")
    variant = torch.local or source.torch_variant
    pypi_lacks_cuda = platform == "cuda" and is_arm() and torch < _FIRST_ARM_TORCH_WITH_CUDA
    if variant is None and pypi_lacks_cuda:
        variant = "cu129" if torch >= Version("2.8") else "cu128"
    if variant is None:
        return
    index = f"{os.environ.get(TORCH_SETTING, _TORCH_INDEX).rstrip('/')}/{variant}"
    # Single pages, because as a whole index it would also supply its stale copies of other packages.
    pages = [f"{index}/{requirement.name}/" for requirement in family]
    with contextlib.suppress(web.Unreachable):
        resolution.find_links += [page for page in pages if web.fetch(page, TORCH_SETTING, headers_only=True)]
    if resolution.find_links:
        for requirement in family:
            if not _pin(requirement) and (date := max(filter(None, source.dates), default=None)):
                requirement.specifier &= _existing_at(requirement.name, date)
        return
    if pypi_lacks_cuda:
        raise Blocked(
            f"On aarch64, PyPI's torch {torch.public} has no CUDA, and PyTorch's {variant} index is "
            f"not available. Check the network, set {TORCH_SETTING} to a mirror, or name vLLM 0.20 or later."
        )
    for requirement in family:
        if pin := _pin(requirement):
            requirement.specifier = SpecifierSet(f"=={pin.public}")
    for requirement in requirements:
        if requirement.name == "triton":
            # PyPI's torch pins a triton of its own, which the variant that vLLM asked for does not.
            requirement.specifier = SpecifierSet()
    resolution.notes.append(
        f"PyTorch's {variant} index was not available, so PyPI's torch {torch.public} "
        f"stands in for {torch.public}+{variant}."
    )


def _pin(requirement: Requirement) -> Version | None:
    pins = (clause.version for clause in requirement.specifier if clause.operator == "==")
    return next((Version(pin) for pin in pins if "*" not in pin), None)


def _existing_at(package: str, date: str) -> SpecifierSet:
    """uv applies no date to a page of links, so take it from the same package on the index."""
    versions = [wheel.version for wheel in list_wheels(package) if wheel.uploaded and wheel.uploaded <= date]
    return SpecifierSet(f"<={max(versions).public}" if versions else "")
