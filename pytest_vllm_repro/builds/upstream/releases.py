"""Releases on the package index."""

import bisect
import contextlib
from collections.abc import Iterable, Sequence
from datetime import timedelta

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from pytest_vllm_repro.builds.source import Source
from pytest_vllm_repro.builds.spec import Kind, Spec, parse_spec
from pytest_vllm_repro.builds.upstream.index import list_wheels
from pytest_vllm_repro.builds.upstream.web import Unreachable
from pytest_vllm_repro.builds.upstream.wheel import Wheel, best_wheel
from pytest_vllm_repro.builds.versions import platform_of_package, release_of
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.times import elapsed

# A rebuild that is later than this would get dependencies that its vLLM never met.
_LATE_REBUILD = timedelta(days=7)


def list_releases(spec: Spec) -> list[Spec]:
    """One spec for each release of this spec's package that suits the host, oldest first."""
    newest: dict[Version, Version] = {}
    for wheel in list_wheels(spec.package):
        if (release := release_of(wheel.version)) and wheel.pythons and not wheel.yanked:
            newest[release] = max(wheel.version, newest.get(release, wheel.version))
    versions = [newest[release] for release in sorted(newest)]
    if spec.kind is Kind.PACKAGE:
        extras = f"[{','.join(spec.extras)}]" if spec.extras else ""
        return [
            parse_spec(f"{spec.package}{extras}=={version}", simulated=spec.simulated) for version in versions
        ]
    local = f"+{spec.version.local}" if spec.release and spec.version and spec.version.local else ""
    return [parse_spec(f"{version.public}{local}", simulated=spec.simulated) for version in versions]


def release_dates(wheels: Iterable[Wheel]) -> dict[Version, str]:
    """When each release first appeared."""
    dates: dict[Version, str] = {}
    for wheel in wheels:
        if (release := release_of(wheel.version)) and wheel.uploaded:
            dates[release] = min(wheel.uploaded, dates.get(release, wheel.uploaded))
    return dates


def matching_wheels(spec: Spec, wheels: Sequence[Wheel]) -> list[Wheel]:
    """Raises BadInput when there is none."""
    if not wheels:
        raise BadInput(f"The package index has no wheels of {spec.package}. Check the name in {spec.label}.")
    wanted = SpecifierSet(f"=={spec.target}" if spec.kind is Kind.RELEASE else spec.target)
    # A yanked wheel is installed only when it is named exactly.
    versions = set(wanted.filter({wheel.version for wheel in wheels if spec.version or not wheel.yanked}))
    if versions:
        return [wheel for wheel in wheels if wheel.version in versions]
    known = sorted({wheel.version for wheel in wheels})
    place = bisect.bisect(known, spec.version) if spec.version else len(known)
    nearest = ", ".join(map(str, known[max(place - 2, 0) : place + 2]))
    raise BadInput(
        f"{spec.package} has no release {spec.version or spec.target} on the package index. "
        f"Name one that exists; the nearest are {nearest}."
    )


def package_source(spec: Spec) -> Source:
    wheels = list_wheels(spec.package)
    matching = matching_wheels(spec, wheels)
    wheel = best_wheel(matching)
    if wheel is None:
        platforms = ", ".join(sorted({tag.platform for wheel in matching for tag in wheel.tags}))
        raise Blocked(
            f"{spec.label} has no wheel for this host's architecture and C library, only for {platforms}. "
            "Name another release, or use a host that fits."
        )
    release = release_of(wheel.version)
    dates = [wheel.uploaded] if wheel.uploaded else []
    released = _released(spec, release, wheels) if release else None
    allowed_lag = timedelta() if spec.package == "vllm" else _LATE_REBUILD
    if released and dates and elapsed(released, dates[0]) > allowed_lag:
        dates.insert(0, released)
    return Source(
        identity=f"{spec.package}=={wheel.version}",
        requirement=f"{spec.package}=={wheel.version}",
        pythons=tuple(wheel.pythons),
        version=wheel.version,
        release=release,
        platform=platform_of_package(spec.package, wheel.version),
        dates=tuple(dates),
        published=wheel.uploaded,
    )


def _released(spec: Spec, release: Version, wheels: Sequence[Wheel]) -> str | None:
    """When vLLM itself made this release."""
    with contextlib.suppress(Unreachable):
        return release_dates(wheels if spec.package == "vllm" else list_wheels("vllm")).get(release)
    return None
