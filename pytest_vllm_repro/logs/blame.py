"""Chooses, among everything that went wrong in one run of an engine, what went wrong first and mattered."""

import re
import sys
from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from pytest_vllm_repro.facts import failures, lines, names
from pytest_vllm_repro.logs.aftermath import Aftermath, Sign, aftermath_in
from pytest_vllm_repro.logs.suspects import Suspect, Weight
from pytest_vllm_repro.logs.text.lines import Line

_READY = re.compile(lines.READY)
_GENERATING = re.compile(lines.GENERATION_THROUGHPUT)
_ANSWERED = re.compile(r'"POST \S+ HTTP/[\d.]+" 200')
_SERVING = re.compile(rf'"(?:POST|GET) \S+ HTTP/|{lines.GOT_A_REQUEST}')
_SOURCE_CODE = re.compile(r"""\s*(?:raise |f?["'])""")
_DEATH_IN_PROSE = re.compile(
    rf"(?<!except )(?<!import )(?<![\w.])EngineDeadError\b|{failures.CORE_FATAL_ERROR}"
)
_REQUEST_CODE = re.compile(r"vllm/entrypoints/.*serving")
_START_FAILED = re.compile(r"failed to start|initialization failed")
_WINDING_DOWN = re.compile(
    r"(?i)shut|abort|exit|terminat|kill|finished|stop|clos|clean|destroy|signal|waiting"
)
_START_FUNCTIONS, _SERVING_FUNCTIONS = set(names.STARTING), set(names.SERVING)
# The engine reports its throughput every ten seconds, and one or two reports can trail a death.
_REPORTS_THAT_PROVE_LIFE = 3


@dataclass
class Life:
    """Where, in the order of lines, one engine showed each sign of life or of death."""

    ready: int = 0
    answered: int = 0
    progressed: int = 0
    generating: list[int] = field(default_factory=list)
    deaths: list[int] = field(default_factory=list)


class Timeline:
    def __init__(self) -> None:
        self.saw_requests = False
        self.start_failed = False
        self.first_death = 0
        self.aftermath: dict[Aftermath, Sign] = {}
        # The text can hold several containers, and one's health says nothing of another's.
        self._lives: defaultdict[str | None, Life] = defaultdict(Life)

    def life_of(self, suspect: Suspect | None) -> Life:
        return self._lives[suspect.report.chain[0].line.writer.container if suspect else None]

    def feed(self, line: Line) -> None:
        text = line.text[:1000]
        if _SERVING.search(text):
            self.saw_requests = True
            if (rate := _GENERATING.search(text)) and rate[1].strip("0."):
                self._lives[line.writer.container].generating.append(line.order)
            elif _ANSWERED.search(text):
                self._lives[line.writer.container].answered = line.order
        elif line.level == "INFO" and _READY.search(text):
            life = self._lives[line.writer.container]
            life.ready = life.ready or line.order
        elif line.level == "INFO" and line.logger:
            if text and not _WINDING_DOWN.search(text):
                self._lives[line.writer.container].progressed = line.order
        elif not _SOURCE_CODE.match(text):
            is_told = not (line.logger or line.writer.pid) and _DEATH_IN_PROSE.search(text)
            if kind := aftermath_in(text) or (Aftermath.ENGINE_DEAD if is_told else None):
                self.aftermath.setdefault(kind, Sign(line.order, kind, text.strip()))
            if kind not in (None, Aftermath.UNREACHABLE) or "encountered a fatal error" in text:
                self._lives[line.writer.container].deaths.append(line.order)
                self.first_death = self.first_death or line.order
            if line.level != "WARNING" and _START_FAILED.search(text):
                self.start_failed = True


def blame(suspects: list[Suspect], timeline: Timeline) -> Suspect | None:
    """Return the suspect that ended the engine. `suspects` are in the order of the log."""
    answered_with_error = {
        suspect.cause.message
        for suspect in suspects
        if re.search(failures.SIDE_CALL_FAILED, suspect.report.lead_in)
    }
    standing = [
        suspect
        for suspect in suspects
        if suspect.weight > Weight.HARMLESS
        and suspect.aftermath is None
        and not _outlived(suspect, timeline)
        and not _relayed_to_caller(suspect, answered_with_error)
        and not _is_bystander(suspect, timeline)
        and not _fails_a_request_after_death(suspect, timeline)
    ]
    if not standing:
        return None
    heaviest = max(_weight(suspect, timeline) for suspect in standing)
    peers = [suspect for suspect in standing if _weight(suspect, timeline) == heaviest]
    # Ranks print at the same time, and a short traceback ends before a longer one that began first.
    first = min(peers, key=lambda suspect: suspect.report.began or suspect.order)
    if heaviest is Weight.UNCLEAR:
        # With no word on which one was fatal, a traceback beats a bare line, and the later the earlier.
        first = next((suspect for suspect in reversed(peers) if suspect.cause.frames), first)
    elif first.weight is Weight.HEARSAY and first.report.native and _follows_a_death(first, suspects):
        return None
    return _best_told(_unless_overtaken(first, peers, timeline), standing)


def _weight(suspect: Suspect, timeline: Timeline) -> Weight:
    all_quiet_since = timeline.life_of(suspect).progressed < suspect.order
    return Weight.FATAL if suspect.weight is Weight.UNCAUGHT and all_quiet_since else suspect.weight


def _outlived(suspect: Suspect, timeline: Timeline) -> bool:
    """Return whether the engine showed life between this report and its next death."""
    if (
        suspect.report.native
        or _ends_engine_core(suspect)
        or (suspect.report.quoted and not timeline.aftermath)
    ):
        return False
    printed, life = suspect.report.chain[-1].line.order, timeline.life_of(suspect)
    next_death = bisect(life.deaths, printed)
    died = life.deaths[next_death] if next_death < len(life.deaths) else sys.maxsize
    reports = bisect(life.generating, died) - bisect(life.generating, printed)
    if printed < life.ready < died or reports >= _REPORTS_THAT_PROVE_LIFE:
        return True
    unproven = suspect.weight is Weight.UNCLEAR or suspect.report.quoted
    return unproven and max(life.answered, life.progressed) > printed


def _relayed_to_caller(suspect: Suspect, answered_with_error: set[str]) -> bool:
    """Return whether a worker failed in a side call, such as loading an adapter, and told its caller."""
    message = suspect.cause.message
    return bool(message) and not _ends_engine_core(suspect) and message in answered_with_error


def _is_bystander(suspect: Suspect, timeline: Timeline) -> bool:
    """Return whether this is another program's traceback, such as a client's, beside a dead engine."""
    death = timeline.first_death
    frames = [frame for raised in suspect.report.chain for frame in raised.frames]
    if suspect.weight is not Weight.UNCAUGHT or not death or not suspect.report.began:
        return False
    if any("vllm" in frame.file for frame in frames):
        return False
    # A spawned child can be the cause before it has imported vLLM, but not once its parent is gone.
    return death < suspect.order or all(frame.function != "spawn_main" for frame in frames)


def _fails_a_request_after_death(suspect: Suspect, timeline: Timeline) -> bool:
    """Return whether the code that answers requests failed only because the engine was gone."""
    frames = suspect.cause.frames
    in_handler = bool(frames and _REQUEST_CODE.search(frames[0].file))
    return in_handler and suspect.weight is Weight.UNCLEAR and 0 < timeline.first_death < suspect.order


def _follows_a_death(suspect: Suspect, suspects: list[Suspect]) -> bool:
    return suspect.cause.exception == "SIGABRT" and any(
        other.aftermath and other.order < suspect.order for other in suspects
    )


def _ends_engine_core(suspect: Suspect) -> bool:
    return any(frame.function == names.CORE_MAIN for frame in suspect.cause.frames)


def _unless_overtaken(first: Suspect, peers: list[Suspect], timeline: Timeline) -> Suspect:
    """Return `first`, unless requests were answered after it and the core then died of its own error."""
    if first.report.native or _ends_engine_core(first):
        return first
    core = next(filter(_ends_engine_core, peers), None)
    return core if core and first.order < timeline.life_of(first).answered < core.order else first


def _best_told(chosen: Suspect, standing: list[Suspect]) -> Suspect:
    """Return the fullest telling of a failure that was printed by C++ and by Python, or cut and whole."""
    if chosen.report.native:
        for other in standing:
            said = other.cause.message.partition("\n")[0]
            if (
                not other.report.native
                and other.cause.frames
                and len(said) > 10
                and said in chosen.cause.message
            ):
                return other
        # Ray's handler names the signal first, and Python's then prints the stack.
        told = (chosen.cause.exception, chosen.report.chain[0].line.writer)
        same = [
            other for other in standing if (other.cause.exception, other.report.chain[0].line.writer) == told
        ]
        return next((other for other in (chosen, *same) if other.cause.frames), chosen)
    if not any(frame.function in _START_FUNCTIONS | _SERVING_FUNCTIONS for frame in chosen.cause.frames):
        same = [other for other in standing if other.headline == chosen.headline]
        fullest = max(same, key=lambda other: len(other.cause.frames))
        if fullest.cause.process == chosen.cause.process or not chosen.cause.frames:
            return fullest if len(fullest.cause.frames) > len(chosen.cause.frames) + 3 else chosen
    return chosen


def phase_of(suspect: Suspect | None, timeline: Timeline) -> Literal["start", "serving"] | None:
    functions = {frame.function for frame in suspect.cause.frames} if suspect else set()
    if functions & _SERVING_FUNCTIONS or timeline.life_of(suspect).ready:
        return "serving"
    if functions & _START_FUNCTIONS or timeline.start_failed or (suspect and suspect.rejected):
        return "start"
    return "serving" if timeline.saw_requests or names.MODEL_STEP in functions else None
