"""Chooses the wheel whose compiled parts a checkout runs on."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from pytest_vllm_repro.builds.cache.installed import entries_of
from pytest_vllm_repro.builds.edits.sources import is_clone
from pytest_vllm_repro.builds.spec import Spec, parse_spec
from pytest_vllm_repro.builds.upstream.git import read_commits, run_git
from pytest_vllm_repro.builds.upstream.nightly import has_wheel
from pytest_vllm_repro.builds.upstream.releases import list_releases
from pytest_vllm_repro.builds.upstream.web import Unreachable
from pytest_vllm_repro.builds.versions import release_of
from pytest_vllm_repro.support.errors import BadInput

# Variants other than CUDA are built about once a day.
_COMMITS_TO_TRY = 100
_STATED_VERSION = {"PKG-INFO": r"(?m)^Version: (\S+)", "vllm/_version.py": r"version = ['\"](\S+)['\"]"}


def nearest_wheel(spec: Spec) -> Spec:
    """Return the wheel of the latest ancestor that has one, or else of the checkout's release."""
    checkout, tip, tag = Path(spec.target), spec.revision or "HEAD", ""
    if is_clone(checkout):
        tag = run_git(checkout, "describe", "--tags", "--match=v[0-9]*", "--abbrev=0", tip).stdout.strip()
    version = _version(tag) or _stated_version(checkout)
    is_release = version is not None and release_of(version) is not None
    if is_clone(checkout):
        since_release = [f"^{tag}"] if tag and is_release else []
        ancestors = read_commits(checkout, "--first-parent", f"-{_COMMITS_TO_TRY}", tip, *since_release)
        if found := _first_with_wheel(
            [replace(commit.spec, simulated=spec.simulated) for commit in ancestors]
        ):
            return found
    if version:
        named = parse_spec(version.base_version, simulated=spec.simulated)
        if is_release:
            return named
        if earlier := [
            other for other in list_releases(named) if Version(other.target) <= Version(named.target)
        ]:
            return earlier[-1]
    raise BadInput(
        f"No wheel was found for {spec.label}, which has no tag or version that names a release. "
        f"Fetch vLLM's tags, or name the wheel, as in '{spec.label} over 0.24.0'."
    )


def _first_with_wheel(commits: list[Spec]) -> Spec | None:
    try:
        return next(
            (spec for spec in commits if entries_of(spec) or has_wheel(spec.target, spec.variant)), None
        )
    except Unreachable:
        return next(filter(entries_of, commits), None)


def _stated_version(checkout: Path) -> Version | None:
    for name, pattern in _STATED_VERSION.items():
        if (checkout / name).is_file() and (
            found := re.search(pattern, (checkout / name).read_text("utf-8"))
        ):
            return _version(found[1])
    return None


def _version(text: str) -> Version | None:
    with contextlib.suppress(InvalidVersion):
        return Version(text)
    return None
