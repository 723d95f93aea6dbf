"""Names builds and puts them in order: releases by version, nightlies by commit time."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple, Self

from packaging.version import Version

from pytest_vllm_repro.records.record import BuildRecord
from pytest_vllm_repro.support.text import one_line

Kind = Literal["release", "nightly", "other"]

_RELEASE_SPEC = re.compile(r"(?:[\w.-]+(?:\[.*\])?\s*==\s*)?v?(\d+\.\d[\w.+]*)")
_COMMIT_SPEC = re.compile(r"[0-9a-f]{7,40}|v?\d[\w.]*\.dev\d+.*|nightly(?:@(.*))?|docker://.*nightly.*")
_LOWEST = Version("0.dev0")
_LONGEST_SPEC = 36


def timestamp(text: str | None) -> float | None:
    try:
        time = datetime.fromisoformat(text or "")
        return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    except ValueError:
        return None


def day(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).date().isoformat()


@dataclass(slots=True, eq=False)
class MatrixBuild:
    id: str | None
    spec: str
    version: str | None
    commit: str | None
    kind: Kind
    number: Version | None
    """The version without its local part, such as `+cpu`."""
    time: float | None
    """Of the commit, or else of the upload."""
    first_run: float

    @classmethod
    def from_record(cls, record: BuildRecord, first_run: float) -> Self:
        spec = record["spec"]
        pinned, commit = _RELEASE_SPEC.fullmatch(spec), _COMMIT_SPEC.fullmatch(spec)
        number = _number(record["version"] or (pinned[1] if pinned else ""))
        time = timestamp(record.get("committed")) or timestamp(record.get("published"))
        kind: Kind = "other"
        if commit:
            kind, time = "nightly", time or timestamp(commit[1])
        elif number and (record.get("release") or (pinned and not number.is_devrelease)):
            kind = "release"
        return cls(record["id"], spec, record["version"], record.get("commit"), kind, number, time, first_run)

    @property
    def name(self) -> str:
        if self.kind == "release":
            return str(self.number)
        if self.kind == "nightly" and self.time and self.commit:
            return f"{day(self.time)} {one_line(self.commit[:9])}"
        if self.kind == "nightly" or not self.version:
            return one_line(self.version or self.spec, 60)
        return f"{one_line(self.version, 40)} ({self.short_spec})"

    @property
    def short_spec(self) -> str:
        spec = one_line(self.spec)
        return spec if len(spec) <= _LONGEST_SPEC else "…" + spec[1 - _LONGEST_SPEC :]


def _number(version: str) -> Version | None:
    try:
        return Version(Version(version).public)
    except ValueError:
        return None


class Column(NamedTuple):
    place: int
    """Equal for builds of which neither is known to be the earlier one."""
    order: int
    label: str
    kind: Kind


def columns_of(builds_on: Mapping[str, Iterable[MatrixBuild]]) -> dict[tuple[str, MatrixBuild], Column]:
    """Return the column of each build on each hardware.

    A release is another build on each platform, and yet one column. Two builds on one hardware never share.
    """
    labels = {
        (hardware, build): label
        for hardware, builds in builds_on.items()
        for build, label in _labels(builds).items()
    }
    places = _places({build for _, build in labels})
    columns: dict[str, Column] = {}
    in_order = sorted(labels.items(), key=lambda item: (places[item[0][1]], item[0][1].first_run, item[1]))
    for (_, build), label in in_order:
        columns.setdefault(label, Column(places[build], len(columns), label, build.kind))
    return {key: columns[label] for key, label in labels.items()}


def _labels(builds: Iterable[MatrixBuild]) -> dict[MatrixBuild, str]:
    namesakes: dict[str, list[MatrixBuild]] = defaultdict(list)
    for build in builds:
        namesakes[build.name].append(build)
    labels: dict[MatrixBuild, str] = {}
    for name, group in namesakes.items():
        labels.update(zip(group, _tell_apart(name, group), strict=True))
    return labels


def _tell_apart(name: str, group: Sequence[MatrixBuild]) -> list[str]:
    ids = [one_line(build.id or "not installed") for build in group]
    attempts = (
        [name] * len(group),
        [name if build.spec == name else f"{name} ({build.short_spec})" for build in group],
        [f"{name} #{id[:8]}" for id in ids],
        [f"{name} #{id}" for id in ids],
    )
    numbered = [f"{name} #{number}" for number in range(1, len(group) + 1)]
    return next((labels for labels in attempts if len(set(labels)) == len(group)), numbered)


def _places(builds: set[MatrixBuild]) -> dict[MatrixBuild, int]:
    released: dict[Version, float | None] = {}
    for build in builds:
        if build.kind == "release" and build.number:
            # A community wheel may be uploaded weeks after the release.
            times = filter(None, (released.get(build.number), build.time))
            released[build.number] = min(times, default=None)
    releases = sorted(released.items())

    # A key starts with the number of releases that are no later than the build.
    keys: dict[MatrixBuild, tuple[int, int, float, Version]] = {}
    passed = 0
    for build in sorted(builds, key=lambda build: (build.time or 0, build.number or _LOWEST)):
        if build.kind == "nightly" and build.time:
            passed = max(passed, _releases_passed(releases, build.number, build.time))
            keys[build] = (passed, 1, build.time, _LOWEST)
        elif build.number:
            tier = {"release": 0, "nightly": 2, "other": 3}[build.kind]
            keys[build] = (_releases_passed(releases, build.number, None), tier, 0, build.number)
        else:
            keys[build] = (len(releases), 4, 0, _LOWEST)
    places = {key: place for place, key in enumerate(sorted(set(keys.values())))}
    return {build: places[key] for build, key in keys.items()}


def _releases_passed(
    releases: Sequence[tuple[Version, float | None]], number: Version | None, time: float | None
) -> int:
    """Count the releases before a build. A nightly's version is only a lower bound, as main lacks tags."""
    for index in reversed(range(len(releases))):
        release, published = releases[index]
        if (number and release <= number) or (time and published and published <= time):
            return index + 1
    return 0
