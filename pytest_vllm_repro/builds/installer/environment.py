"""Makes the virtual environment of a managed build."""

import contextlib
import importlib.metadata
import os
import sys
from collections.abc import Callable
from pathlib import Path

from packaging.version import Version

from pytest_vllm_repro.builds import probe
from pytest_vllm_repro.builds.build import digest
from pytest_vllm_repro.builds.cache.entry import SLIM_MARK, CacheEntry, Manifest, entries
from pytest_vllm_repro.builds.host import source_build_settings
from pytest_vllm_repro.builds.installer.dependencies import install_dependencies, requirements_of
from pytest_vllm_repro.builds.installer.uv import run_uv
from pytest_vllm_repro.builds.source import Source
from pytest_vllm_repro.builds.spec import Spec, without_credentials
from pytest_vllm_repro.builds.upstream.wheel import SAFEST_MINOR
from pytest_vllm_repro.builds.versions import platform_of_package
from pytest_vllm_repro.support.errors import Blocked

# Under 3.11, the CUDA wheels of 0.20 and 0.27 start no engine on an H100.
_TESTED = f"3.{SAFEST_MINOR}"
_UNTESTED_PYTHON = (
    f"Python {_TESTED}, in which vLLM tests its CUDA wheels, could not be had. If engines do not start, put "
    f"python{_TESTED} on PATH and remove this build with `vllm-repro builds prune`."
)


def make_environment(venv: Path, spec: Spec, source: Source, progress: Callable[[str], None]) -> Manifest:
    is_cuda = (source.platform or platform_of_package(spec.package, source.version) or "cuda") == "cuda"
    pythons = sorted(source.pythons, key=lambda candidate: is_cuda and candidate != _TESTED)
    python, python_version = venv / "bin" / "python", _make_venv(venv, spec, pythons)
    site = venv / "lib" / f"python{python_version}" / "site-packages"
    if spec.simulated:
        (venv / SLIM_MARK).touch()
    # vLLM goes in alone, so that no resolver can swap it, and its pin on torch can be read and adapted.
    progress("fetching vLLM" if source.version else "building vLLM from source, which can take an hour")
    options = ["--refresh"] if source.refresh else []
    if not source.version and (settings := source_build_settings()):
        # uv keeps one wheel for a commit and its config settings, whatever the variables were.
        options.append(f"--config-setting=variables={digest(settings)}")
    run_uv(
        ["pip", "install", "--python", python, "--no-deps", *options],
        requirements=[source.requirement],
        doing=f"install {spec.label}",
    )
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    version = Version(distribution.version)
    _check_identity(spec, source, version, site)
    platform = source.platform or platform_of_package(spec.package, version) or "cuda"
    requirements = requirements_of(distribution, spec.extras, python_version)
    resolution = install_dependencies(site, requirements, source, platform, spec, progress)

    lacks_tested = is_cuda and pythons[0] == _TESTED != python_version
    found = probe.describe(python, managed=True)
    if found.distribution != spec.package or found.version != version or found.modified:
        raise Blocked(f"A dependency of {spec.label} replaced its vLLM with another. Name another build.")
    if "vllm" not in found.packages:
        found.write_alias(site)
    return Manifest(
        id=digest(found.content, source.commit, found.packages, found.python),
        spec=spec.label,
        version=str(version),
        platform=source.platform or found.platform,
        release=str(source.release) if source.release else None,
        packages=found.packages,
        commit=source.commit,
        committed=source.committed,
        published=source.published,
        releases_before=[str(release) for release in source.releases_before],
        notes=(*source.notes, *resolution.notes, *[_UNTESTED_PYTHON] * lacks_tested),
        python_version=found.python,
        distribution=spec.package,
        urls=found.urls,
        find_links=tuple(map(without_credentials, resolution.find_links)),
        as_of=resolution.as_of,
        slim=spec.simulated,
    )


def _make_venv(venv: Path, spec: Spec, pythons: list[str]) -> str:
    """Returns the version of Python. uv finds or downloads one that is not ours."""
    ours = f"3.{sys.version_info.minor}"
    failures = []
    for version in pythons:
        wanted = sys.executable if version == ours else version
        try:
            run_uv(
                ["venv", "--no-project", "--relocatable", "--python", wanted, venv],
                doing=f"make a Python {version} environment for {spec.label}",
            )
        except Blocked as error:
            failures.append(error)
        else:
            return version
    raise failures[0]


def _check_identity(spec: Spec, source: Source, version: Version, site: Path) -> None:
    if not (site / "vllm" / "__init__.py").exists():
        raise Blocked(f"{spec.label} is not a build of vLLM: it has no `vllm` package. Check the name.")
    if source.version and version != source.version:
        raise Blocked(
            f"{spec.label} should be version {source.version}, but {version} was installed. "
            "Check the index or mirror that served it."
        )


def borrow_bytecode(entry: CacheEntry, manifest: Manifest) -> None:
    """Compiling is half of a first import, so this links the most similar build's for shared sources."""
    ours = manifest.packages.items()
    donors = {
        other: len(ours & theirs.packages.items())
        for other in entries()
        if other != entry and (theirs := other.read()) and theirs.python_version == manifest.python_version
        if not other.was_copied(theirs)
    }
    if not donors:
        return
    donor = max(donors, key=donors.__getitem__)
    for folder, _, names in os.walk(donor.venv / "lib"):
        if folder.endswith("/__pycache__"):
            target = entry.venv / Path(folder).relative_to(donor.venv)
            for name in names:
                source = f"{name.partition('.')[0]}.py"
                with contextlib.suppress(OSError):
                    if (target.parent / source).samefile(Path(folder).parent / source):
                        target.mkdir(exist_ok=True)
                        (target / name).hardlink_to(Path(folder, name))
