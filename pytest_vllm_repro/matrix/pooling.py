"""Pools the trials of one test, digest, build and hardware."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from pytest_vllm_repro.matrix.columns import MatrixBuild, timestamp
from pytest_vllm_repro.matrix.impact import IN_SCRIPT
from pytest_vllm_repro.records.record import (
    BugRecord,
    CauseRecord,
    Record,
    RoleName,
    VerdictName,
    explanation,
    hardware_label,
    short_name,
)
from pytest_vllm_repro.records.store import Stored
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.verdict.judge import precedence

FAILING = ("reproduced", "failed")
FAIR = (*FAILING, "clean")
_FRAMES_KEPT = 6

T = TypeVar("T", bound=Hashable)


class Test(NamedTuple):
    name: str
    role: RoleName
    case: str | None


class Devices(NamedTuple):
    name: str | None
    number: int | None
    driver: str | None
    cuda: str | None


class Sample(NamedTuple):
    """What is shown of the record that decided a result. Whole records would take too much memory."""

    time: float
    started: str
    seconds: float
    why: str
    frames: tuple[str, ...]
    masked_by: str | None
    notes: tuple[str, ...]
    command: str | None
    devices: Devices
    folder: Path
    evidence: str | None
    log: str | None
    unrun_kernels: tuple[str, ...]
    card: str | None
    excerpt: str | None
    unexplained: CauseRecord | None
    """The cause of a failure that its run could not put down to a known bug."""
    phase: str | None = None


@dataclass(slots=True, eq=False)
class PooledResult:
    test: Test
    digest: str
    build: MatrixBuild
    hardware: str
    verdict: VerdictName
    hits: int
    trials: int
    runs: int
    """How many records had this verdict."""
    sample: Sample

    def absorb(self, other: "PooledResult") -> None:
        self.hits += other.hits
        self.trials += other.trials
        if other.verdict == self.verdict:
            self.runs += other.runs
            if other.sample.time >= self.sample.time:
                self.sample = other.sample
        elif precedence(other.verdict) < precedence(self.verdict):
            self.verdict, self.runs, self.sample = other.verdict, other.runs, other.sample


@dataclass
class ResultPool:
    results: list[PooledResult] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    """The current digest of each test: the one that ran last."""
    bugs: dict[str, BugRecord] = field(default_factory=dict)
    advice: dict[str, str] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    """What `vllm-repro run` takes for each test."""
    records: int = 0
    runs: int = 0
    latest: float = 0


def pool_records(stored: Iterable[Stored]) -> ResultPool:
    pooler = _Pooler()
    for record, folder in stored:
        pooler.add(record, folder)
    return pooler.finish()


class _Pooler:
    def __init__(self) -> None:
        self.pool = ResultPool()
        self.results: dict[tuple[Test, str, MatrixBuild, str], PooledResult] = {}
        self.builds: dict[Hashable, MatrixBuild] = {}
        self.in_run: dict[tuple[str, Path], MatrixBuild] = {}
        self.on_hardware: dict[tuple[str, str], MatrixBuild] = {}
        self.unidentified: list[PooledResult] = []
        self.last_run: dict[str, tuple[float, str]] = {}
        self.described: dict[str, float] = {}
        self.runs: set[str | Path] = set()
        self.namesakes: dict[str, set[str]] = defaultdict(set)
        """For each test, its names with a folder."""
        self.told_apart: set[str] = set()
        self.shared: dict[Hashable, Hashable] = {}

    def add(self, record: Record, folder: Path) -> None:
        sample = self._sample(record, folder)
        build = self._build(record, sample.time)
        fair, name = record["verdict"] in FAIR, self._full_name(record)
        result = PooledResult(
            test=self._share(Test(name, record["role"], record["case"])),
            digest=self._share(record["digest"]),
            build=build,
            hardware=self._share(hardware_label(record["hardware"])),
            verdict=self._share(record["verdict"]),
            hits=record["hits"] if fair else 0,
            trials=record["trials"] if fair else 0,
            runs=1,
            sample=sample,
        )
        if build.id is None:
            self.unidentified.append(result)
        else:
            spec = record["build"]["spec"]
            self.in_run[spec, folder] = self.on_hardware[spec, result.hardware] = build
            self._merge(result)
        self._describe(record, name, sample.time)
        self.runs.add(record.get("run") or folder)
        self.pool.records += 1

    def finish(self) -> ResultPool:
        for result in self.unidentified:
            result.build = self._identify(result)
            self._merge(result)
        self._drop_needless_folders()
        self.pool.results = list(self.results.values())
        self._redact()
        self.pool.digests = {test: digest for test, (_, digest) in self.last_run.items()}
        self.pool.latest = max((time for time, _ in self.last_run.values()), default=0)
        self.pool.runs = len(self.runs)
        return self.pool

    def _redact(self) -> None:
        """Redact the results.

        Stored records can hold secrets that an earlier release did not know as such.
        """
        hide = functools.cache(redact)
        for result in self.pool.results:
            why, notes, command = (sample := result.sample).why, sample.notes, sample.command
            hidden = (hide(why), tuple(map(hide, notes)), command and hide(command))
            if hidden != (why, notes, command):
                result.sample = sample._replace(why=hidden[0], notes=hidden[1], command=hidden[2])

    def _full_name(self, record: Record) -> str:
        if not (folder := record.get("folder")):
            return record["test"]
        short = short_name(record["test"])
        self.namesakes[short].add(f"{folder}/{short}")
        if short != record["test"]:
            self.told_apart.add(short)
        return f"{folder}/{short}"

    def _drop_needless_folders(self) -> None:
        """Keep one row for a file that has only moved, or whose earlier results name no folder."""
        renamed = {
            name: short
            for short, names in self.namesakes.items()
            if short not in self.told_apart and len({self.last_run[name][1] for name in names}) == 1
            for name in names
        }
        for name, short in renamed.items():
            latest, advice = self.last_run.pop(name), self.pool.advice.pop(name, None)
            self._note_run(short, latest, advice, self.pool.sources.pop(name))
        for key in [key for key in self.results if key[0].name in renamed]:
            result = self.results.pop(key)
            result.test = self._share(result.test._replace(name=renamed[result.test.name]))
            self._merge(result)

    def _identify(self, result: PooledResult) -> MatrixBuild:
        """Return the build of a test that ended before the install. `nightly` and paths move between runs."""
        build = result.build
        known = self.in_run.get((build.spec, result.sample.folder))
        if known is None and build.kind == "release":
            known = self.on_hardware.get((build.spec, result.hardware))
        return known or build

    def _merge(self, result: PooledResult) -> None:
        key = (result.test, result.digest, result.build, result.hardware)
        pooled = self.results.setdefault(key, result)
        if pooled is not result:
            pooled.absorb(result)

    def _build(self, record: Record, time: float) -> MatrixBuild:
        described = record["build"]
        key = (described["id"] or described["spec"], described["version"])
        if key not in self.builds:
            self.builds[key] = MatrixBuild.from_record(described, time)
        build = self.builds[key]
        build.first_run = min(build.first_run, time)
        return build

    def _describe(self, record: Record, test: str, time: float) -> None:
        """Note what the latest record says of a test and its bug."""
        case = record["case"]
        self._note_run(test, (time, record["digest"]), record.get("advice"), test)
        if case and (bug := record.get("bug")) and time >= self.described.get(case, time):
            self.described[case] = time
            self.pool.bugs[case] = bug

    def _note_run(self, test: str, latest: tuple[float, str], advice: str | None, source: str) -> None:
        if latest >= self.last_run.get(test, latest):
            self.last_run[test], self.pool.sources[test] = latest, source
            if advice:
                self.pool.advice[test] = advice

    def _sample(self, record: Record, folder: Path) -> Sample:
        hardware, cause, notes = record["hardware"], record["cause"], record.get("notes")
        frames = cause.get("frames") if cause else None
        devices = Devices(
            hardware.get("name"), hardware.get("count"), hardware.get("driver"), hardware.get("cuda")
        )
        return Sample(
            timestamp(record["started"]) or 0,
            record["started"],
            record["seconds"],
            self._share(explanation(record)),
            self._share(tuple(frames[-_FRAMES_KEPT:])) if frames else (),
            record["masked_by"],
            self._share(tuple(notes)) if notes else (),
            record.get("command"),
            self._share(devices),
            folder,
            record["evidence"],
            self._share(record.get("log")),
            self._share(tuple(record.get("unrun_kernels", ()))),
            self._share(hardware.get("card")),
            record.get("excerpt"),
            cause if record["verdict"] == "failed" and not record["masked_by"] else None,
            IN_SCRIPT if frames and not any("vllm/" in frame for frame in frames) else record.get("phase"),
        )

    def _share(self, value: T) -> T:
        """Return one copy of each value that many records repeat."""
        return self.shared.setdefault(value, value)  # type: ignore[return-value]
