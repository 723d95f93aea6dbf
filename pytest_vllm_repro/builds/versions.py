"""What a vLLM version string says about its build."""

import re

from packaging.version import Version

from pytest_vllm_repro.builds.host import Platform, platform_of_variant

_VARIANT = re.compile(r"cpu|cu\d+|rocm\d*")
_COMMIT = re.compile(r"g([0-9a-f]{7,40})")


def _local_parts(version: Version) -> list[str]:
    return version.local.split(".") if version.local else []


def variant_of(version: Version) -> str | None:
    return next((part for part in _local_parts(version) if _VARIANT.fullmatch(part)), None)


def commit_of(version: Version) -> str | None:
    return next((found[1] for part in _local_parts(version) if (found := _COMMIT.fullmatch(part))), None)


def release_of(version: Version) -> Version | None:
    """The release that `version` is a build of. X.postN repackages X; an unknown `+suffix` is a fork."""
    if version.is_prerelease or not all(_VARIANT.fullmatch(part) for part in _local_parts(version)):
        return None
    return Version(version.base_version)


def platform_of_package(name: str, version: Version | None) -> Platform | None:
    if version and (variant := variant_of(version)):
        return platform_of_variant(variant)
    if "cpu" in name.split("-"):
        return "cpu"
    if "rocm" in name.split("-"):
        return "rocm"
    return None
