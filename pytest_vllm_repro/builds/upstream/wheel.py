"""One wheel file, and whether this host can run it."""

import functools
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import BuildTag, InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from pytest_vllm_repro.builds.upstream.web import last_segment

# Every vLLM release, and its dependencies of that day, has wheels for this one.
SAFEST_MINOR = 12


@dataclass(frozen=True)
class Wheel:
    url: str = field(repr=False)
    version: Version
    build_tag: BuildTag
    tags: frozenset[tags.Tag]
    uploaded: str | None = None
    requires_python: str = ""
    yanked: bool = False
    folder: str = field(default="", repr=False)  # of vLLM's wheel index, where it was listed

    @property
    def pythons(self) -> list[str]:
        """The versions of Python with which it runs on this host, best first."""
        try:
            allowed = SpecifierSet(self.requires_python)
        except InvalidSpecifier:
            allowed = SpecifierSet()
        return [
            python
            for python in preferred_pythons()
            if f"{python}.99" in allowed and not self.tags.isdisjoint(_supported(python))
        ]


def wheel_at(
    url: str, uploaded: str | None = None, requires_python: str = "", yanked: bool = False
) -> Wheel | None:
    """None when the URL names some other kind of file."""
    try:
        _, version, build_tag, its_tags = parse_wheel_filename(last_segment(url))
    except (InvalidWheelFilename, InvalidVersion):
        return None
    return Wheel(url, version, build_tag, its_tags, uploaded, requires_python, yanked)


def best_wheel(wheels: Iterable[Wheel]) -> Wheel | None:
    order = preferred_pythons()
    return max(
        (wheel for wheel in wheels if wheel.pythons),
        key=lambda wheel: (wheel.version, not wheel.yanked, -order.index(wheel.pythons[0]), wheel.build_tag),
        default=None,
    )


def preferred_pythons() -> list[str]:
    ours = sys.version_info.minor
    minors = [min(ours, SAFEST_MINOR), ours, SAFEST_MINOR, 11, 13, 14, 10]
    return [f"3.{minor}" for minor in dict.fromkeys(minors)]


@functools.cache
def _supported(python: str) -> frozenset[tags.Tag]:
    version = (3, int(python.partition(".")[2]))
    interpreter = f"cp{python.replace('.', '')}"
    return frozenset(
        [*tags.cpython_tags(version, [interpreter]), *tags.compatible_tags(version, interpreter)]
    )
