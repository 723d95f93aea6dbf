"""From a log, as an engine wrote it or as someone pasted it, to the root cause."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Literal

from pytest_vllm_repro.logs.aftermath import Aftermath, Sign
from pytest_vllm_repro.logs.blame import Timeline, blame, phase_of
from pytest_vllm_repro.logs.cause import Cause, Frame
from pytest_vllm_repro.logs.facts import LoggedFacts, PastedFacts, begins_a_run, best_launch
from pytest_vllm_repro.logs.launch import StatedLaunch
from pytest_vllm_repro.logs.native import NativeCollector, with_whole_assertions
from pytest_vllm_repro.logs.reasons import Reasons
from pytest_vllm_repro.logs.stalls import Stalls
from pytest_vllm_repro.logs.suspects import Suspect, Weight, suspect_from
from pytest_vllm_repro.logs.text.excerpts import BLOCK_BYTES, Excerpt, excerpts
from pytest_vllm_repro.logs.text.lines import Line, split_lines
from pytest_vllm_repro.logs.tracebacks import TracebackCollector

_RUNS_KEPT = 10


@dataclass(frozen=True)
class Reading:
    cause: Cause | None = None
    """None when the text holds only aftermath, or no failure at all."""
    reasons: tuple[str, ...] = ()
    """Other lines that explain the cause, such as a library's warning or vLLM's own advice."""
    rejected: bool = False
    """argparse refused the command line; the cause is then a `SystemExit` with its message."""
    hearsay: bool = False
    """The cause is only quoted or hinted at; a fuller log would say more."""
    phase: Literal["start", "serving"] | None = None
    aftermath: tuple[Sign, ...] = ()
    """The first sign of each kind, in the order of the text."""
    survived: Cause | None = None
    """The last exception that the engine handled or outlived."""
    stall: str | None = None
    """A line that shows the engine waiting, with no progress after it."""
    failed_requests: dict[str, int] = field(default_factory=dict)
    """How often each route gave a 5xx reply, as in `POST /v1/completions 500`."""
    request_raised: bool = False
    """The last handled error, whole or cut off, is from answering a request."""
    refused_requests: int = 0
    """How many POST requests got a 4xx reply."""
    complaints: tuple[str, ...] = ()
    """Lines that speak of an error, with no progress after them. They decide no cause and no match."""
    cut_off: bool = False
    """The text ends inside a traceback."""
    cut_off_frames: tuple[Frame, ...] = ()
    cut_off_fatal: bool = False
    """What there is of that traceback shows that it ended a process."""
    version: str | None = None
    architecture: str | None = None
    platform: str | None = None
    card: str | None = None
    """An NVIDIA card's short name, such as `A100` or `RTX 4090`."""
    capability: str | None = None
    launch: StatedLaunch | None = None
    commands: tuple[StatedLaunch, ...] = ()
    """Every pasted command that starts an engine."""
    endpoint: str | None = None
    sampling: dict[str, object] = field(default_factory=dict)
    """The fields of a request that was running when the engine died."""
    batch: tuple[int, ...] = ()
    """The lengths, in tokens, of the requests that were running then."""
    runs: int = 1
    """How many starts of an engine the text holds. The rest describes the last one that failed."""

    @property
    def finding(self) -> Literal["crash", "hang", "failed-requests"] | None:
        if self.cause or self.cut_off_fatal or _died(self):
            return "crash"
        failed = self.failed_requests or self.request_raised
        return "hang" if self.stall else "failed-requests" if failed else None

    @property
    def model(self) -> str | None:
        return self.launch.model if self.launch else None

    @property
    def options(self) -> dict[str, object]:
        return self.launch.options if self.launch else {}

    @property
    def unreachable_side(self) -> str | None:
        """The side of a prefill/decode pair that refused a connection, known from its pasted command."""
        ports = [sign.port for sign in self.aftermath if sign.kind is Aftermath.UNREACHABLE]
        for command in self.commands:
            transfer = command.options.get("kv_transfer_config")
            if isinstance(transfer, dict) and str(command.options.get("port", 8000)) in ports:
                return {"kv_producer": "producer", "kv_consumer": "consumer"}.get(
                    str(transfer.get("kv_role"))
                )
        return None


def read_log(path: Path, *, start: int = 0, end: int | None = None) -> Reading:
    """Read bytes `start` to `end` of a log of any size, in bounded memory."""
    with path.open("rb") as file:
        first_line = 1 + sum(chunk.count(b"\n") for chunk in chunks_of(file, start))
        return read_chunks(chunks_of(file, None if end is None else max(end - start, 0)), first_line)


def chunks_of(file: IO[bytes], size: int | None = None) -> Iterator[bytes]:
    while chunk := file.read(BLOCK_BYTES if size is None else min(BLOCK_BYTES, size)):
        size = None if size is None else size - len(chunk)
        yield chunk


def read_chunks(chunks: Iterable[bytes], first_line: int = 1) -> Reading:
    return read_excerpts(excerpts(chunks, first_line))


def read_excerpts(parts: Iterable[Excerpt]) -> Reading:
    pasted, runs, count = PastedFacts(), deque([_Run()], maxlen=_RUNS_KEPT), 1
    for line in with_whole_assertions(split_lines(parts)):
        if begins_a_run(line) and runs[-1].has_ended():
            runs.append(_Run())
            count += 1
        runs[-1].feed(line)
        pasted.feed(line)
    readings = [run.reading(pasted, count) for run in reversed(runs)]
    return next((reading for reading in readings if reading.cause or _died(reading)), readings[0])


def _died(reading: Reading) -> bool:
    return any(sign.kind not in (Aftermath.STOPPED, Aftermath.UNREACHABLE) for sign in reading.aftermath)


class _Run:
    """One start of an engine. A restarted container or `nohup.out` holds several."""

    def __init__(self) -> None:
        self._tracebacks = TracebackCollector()
        self._native = NativeCollector()
        self._timeline = Timeline()
        self._facts = LoggedFacts()
        self._reasons = Reasons()
        self._stalls = Stalls()
        self._reports_weighed = 0

    def feed(self, line: Line) -> None:
        self._tracebacks.feed(line)
        self._native.feed(line)
        self._timeline.feed(line)
        self._facts.feed(line)
        self._reasons.feed(line)
        self._stalls.feed(line)

    def has_ended(self) -> bool:
        new = self._tracebacks.reports[self._reports_weighed :]
        self._reports_weighed += len(new)
        fatal = any(suspect_from(report).weight >= Weight.UNCAUGHT for report in new)
        return fatal or bool(self._native.reports or self._timeline.aftermath)

    def reading(self, pasted: PastedFacts, runs: int) -> Reading:
        self._tracebacks.finish()
        reports = self._tracebacks.reports + self._native.reports + self._native.mentions
        suspects = sorted(map(suspect_from, reports), key=lambda suspect: suspect.order)
        # The exception that follows a kernel's assertion says more, if the text has it.
        blamed = blame(suspects, self._timeline) or blame(
            [*map(suspect_from, self._native.kernel_assertions)], self._timeline
        )
        survived = [s for s in suspects if not blamed and not s.aftermath and not s.report.quoted]
        unfinished = sorted(map(suspect_from, self._tracebacks.unfinished), key=lambda suspect: suspect.order)
        worst = blame(unfinished, self._timeline)
        commands = pasted.commands()
        return Reading(
            cause=self._with_rank(blamed) if blamed else None,
            reasons=self._reasons.behind(blamed) if blamed else (),
            rejected=bool(blamed and blamed.rejected),
            hearsay=bool(blamed and blamed.weight is Weight.HEARSAY),
            phase=phase_of(blamed, self._timeline),
            aftermath=self._aftermath(suspects),
            survived=survived[-1].cause if survived else None,
            stall=self._stalls.waiting,
            failed_requests=dict(self._stalls.failed_requests),
            request_raised=any(s.fails_a_request for s in survived[-1:] + unfinished[-1:]),
            refused_requests=self._stalls.refused_requests,
            complaints=tuple(self._stalls.complaints),
            cut_off=self._tracebacks.cut_off,
            cut_off_frames=(worst or unfinished[-1]).cause.frames if unfinished else (),
            cut_off_fatal=bool(worst and worst.weight >= Weight.UNCAUGHT),
            version=self._facts.version or pasted.version,
            architecture=self._facts.architecture,
            platform=self._facts.platform,
            card=self._facts.card or pasted.prose.card,
            capability=self._facts.capability,
            launch=best_launch(self._facts.launches(), commands, pasted.prose.launch(), self._facts.model),
            commands=tuple(commands),
            endpoint=self._facts.endpoint,
            sampling=self._facts.sampling(),
            batch=self._facts.batch(),
            runs=runs,
        )

    def _with_rank(self, suspect: Suspect) -> Cause:
        cause, writer = suspect.cause, suspect.report.chain[0].line.writer
        if cause.rank is None and cause.process == writer.process:
            return replace(cause, rank=self._facts.ranks.get(writer.pid or ""))
        return cause

    def _aftermath(self, suspects: list[Suspect]) -> tuple[Sign, ...]:
        raised = [Sign(s.order, s.aftermath, s.headline) for s in suspects if s.aftermath]
        first: dict[Aftermath, Sign] = {}
        for sign in sorted([*raised, *self._timeline.aftermath.values()]):
            first.setdefault(sign.kind, sign)
        return tuple(first.values())
