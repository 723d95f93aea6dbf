"""A reading and its matches, for people and as JSON."""

import json
import shlex
import textwrap
from collections.abc import Iterator
from typing import Any

from pytest_vllm_repro.logs.cause import Cause, Frame
from pytest_vllm_repro.logs.reader import Reading
from pytest_vllm_repro.logs.reasons import without_middle
from pytest_vllm_repro.support.command_line import flag_of, write_options
from pytest_vllm_repro.support.redact import (
    READ_BY_ENGINES,
    REDACTED,
    is_secret_name,
    public_variables,
    redact,
    redact_data,
)
from pytest_vllm_repro.support.text import count, one_line, printable
from pytest_vllm_repro.triage.advice import Advice, advice_for
from pytest_vllm_repro.triage.draft import names_usable_model
from pytest_vllm_repro.triage.inputs import Log
from pytest_vllm_repro.triage.matches import Match
from pytest_vllm_repro.triage.setting import stand_in_card

_LAST_FRAMES = 6
_MESSAGE_LINES = 6
_WIDTH = 100
_PHASES = {"start": "start-up", "serving": "serving"}


def report_json(log: Log, matches: list[Match], named: str | None = None) -> dict[str, Any]:
    reading, advice = log.reading, _advice(log.reading, matches)
    data = {
        "finding": reading.finding,
        "cause": _cause_json(reading.cause),
        "reasons": list(reading.reasons),
        "phase": reading.phase,
        "version": reading.version,
        "model": reading.model,
        "options": _options(reading),
        "card": reading.card,
        "variables": _variables(reading),
        "left_out": _left_out(reading),
        "cases": [match.bug.id for match in matches if match.sure],
        "possible_cases": [match.bug.id for match in matches if not match.sure],
        "matches": [_match_json(match) for match in matches],
        "aftermath": [sign.text for sign in reading.aftermath],
        "survived": _cause_json(reading.survived),
        "stall": reading.stall,
        "failed_requests": reading.failed_requests,
        "advice": advice.text,
        "advice_id": advice.id,
        "command": _command(log, advice, named),
    }
    return {name: redact_data(value) for name, value in data.items()}


def _advice(reading: Reading, matches: list[Match]) -> Advice:
    known = next((match for match in matches if match.sure), None)
    if known is None:
        return advice_for(reading)
    if known.is_fixed_in(reading.version):
        return Advice(
            None,
            f"This log is from {reading.version}, and the bug was fixed in {known.fixed_in}. Check whether "
            "the cause above still applies. If not, this is another bug that ends alike. "
            + advice_for(reading).text,
        )
    upgrade = (
        f"Upgrade to {known.fixed_in} or later." if known.fixed_in else f"Follow {known.bug.id}'s report."
    )
    return Advice(None, upgrade + (" Until then, use a workaround." if known.workarounds else ""))


def _command(log: Log, advice: Advice, named: str | None) -> str | None:
    """Return the command that the advice speaks of, with a placeholder for what the report leaves open."""
    if not named or "--reproduce" not in advice.text:
        return None
    reading = log.reading
    words = ["vllm-repro triage", shlex.quote(log.found_at or named), "--reproduce"]
    words += [] if names_usable_model(reading) else ["--model=CONFIG_JSON"]
    words += [] if reading.version else ["--vllm=VERSION"]
    words += [] if reading.platform == "cpu" or stand_in_card(reading) else ["--vllm-simulate=CARD"]
    return " ".join(words)


def _cause_json(cause: Cause | None) -> dict[str, Any] | None:
    return None if cause is None else {**vars(cause), "frames": [str(frame) for frame in cause.frames]}


def _match_json(match: Match) -> dict[str, Any]:
    return {
        "id": match.bug.id,
        "sure": match.sure,
        "doubt": match.doubt,
        "title": match.bug.title,
        "url": match.bug.url,
        "explanation": match.explanation,
        "affects": list(match.bug.affects),
        "fixed_in": match.fixed_in,
        "workarounds": list(match.workarounds),
    }


def _options(reading: Reading) -> dict[str, object]:
    return {
        name: REDACTED if is_secret_name(name) else redact_data(value, learn=True)
        for name, value in reading.options.items()
    }


def _variables(reading: Reading) -> dict[str, str]:
    env = reading.launch.env if reading.launch else {}
    return public_variables({name: value for name, value in env.items() if READ_BY_ENGINES.match(name)})


def _left_out(reading: Reading) -> dict[str, str]:
    """Return what the text has in place of each value that it does not spell out."""
    unreadable = reading.launch.unreadable if reading.launch else {}
    return {name: one_line(redact(text), 80) for name, text in unreadable.items() if not is_secret_name(name)}


def report_text(log: Log, matches: list[Match], named: str | None = None) -> str:
    reading, advice = log.reading, _advice(log.reading, matches)
    command = _command(log, advice, named)
    sections = [
        _cause("Root cause", reading.cause, reading.reasons) if reading.cause else _no_cause(reading),
        _facts(reading),
        _wrap(one_line(log.recorded, 600), "Recorded: ") if log.recorded and not reading.cause else (),
        *(_match(match) for match in matches),
        ["No known case matches."] if reading.cause and not matches else (),
        [*_wrap(advice.text, "Next:     "), *([f"Run:      {command}"] if command else [])],
    ]
    return printable(redact("\n\n".join(filter(None, map("\n".join, sections)))))


def _cause(heading: str, cause: Cause, reasons: tuple[str, ...] = ()) -> Iterator[str]:
    first, *rest = [line for line in redact(str(cause)).split("\n") if line.strip()]
    yield f"{heading}: {without_middle(one_line(first), 600)}"
    yield from (f"  {without_middle(one_line(line), 300)}" for line in rest[:_MESSAGE_LINES])
    if reasons:
        yield ""
        yield "The log also says:"
        yield from (f"  {one_line(redact(line))}" for line in reasons)
    if cause.frames:
        yield ""
        yield "Last frames:"
        yield from (f"  {_short(frame)}" for frame in cause.frames[-_LAST_FRAMES:])


def _short(frame: Frame) -> str:
    text = str(frame) if frame.file else frame.function
    return text.rpartition("-packages/")[2] if len(frame.file) < 200 else f"...{text[-120:]}"


def _no_cause(reading: Reading) -> Iterator[str]:
    if reading.finding == "hang":
        yield "Nothing died, but this looks like a hang: the engine shows no progress after this line."
        yield f"  {one_line(redact(reading.stall or ''), 300)}"
    elif reading.finding == "failed-requests":
        yield "Nothing here shows the engine dying, but requests failed."
        yield from (f"  {route}, {count(times, 'time')}" for route, times in reading.failed_requests.items())
    else:
        yield "The cause is not in this text."
        if reading.aftermath:
            yield ""
            yield "It holds only the aftermath:"
            yield from (f"  {one_line(redact(sign.text), 200)}" for sign in reading.aftermath)
    if reading.survived and reading.finding != "crash":
        yield ""
        yield from _cause("An error that did not end the engine", reading.survived)


def _facts(reading: Reading) -> Iterator[str]:
    cause = reading.cause
    rank = f"rank {cause.rank}" if cause and cause.rank is not None else None
    facts = {
        "Phase": _PHASES.get(reading.phase or ""),
        "Process": cause and ", ".join(filter(None, (cause.process, rank))),
        "Log line": cause and cause.line,
        "vLLM": reading.version,
        "Model": reading.model,
        "Card": reading.card,
        "Options": " ".join(_spell(name, value) for name, value in _options(reading).items()),
        "Env": " ".join(map("=".join, _variables(reading).items())),
        "Left out": ", ".join(
            f"{name if name == 'model' or name.isupper() else flag_of(name)}, given only as {text}"
            for name, text in _left_out(reading).items()
        ),
        "Waiting": cause and reading.stall and one_line(reading.stall, 200),
        "Starts": reading.runs > 1 and f"{reading.runs} in this text; this is the last that failed",
    }
    for label, value in facts.items():
        if value:
            yield from _wrap(str(value), f"{label}:".ljust(10))


def _spell(name: str, value: object) -> str:
    flag, *values = write_options({name: value}) or [flag_of(name)]
    text = json.dumps(value, separators=(",", ":")) if isinstance(value, dict | list) else " ".join(values)
    return f"{flag}={one_line(text, 300)}" if values else flag


def _match(match: Match) -> Iterator[str]:
    yield f"{'Known bug' if match.sure else 'Possible match'}: {match.bug.id}"
    yield from _wrap(match.bug.title, "  ")
    if match.bug.url:
        yield f"  {match.bug.url}"
    if match.doubt:
        yield from _wrap(match.doubt, "  Not sure:   ")
    else:
        yield from _wrap(match.explanation, "  Cause:      ")
    if match.bug.affects:
        yield f"  Affects:    {' or '.join(match.bug.affects)}"
    yield f"  Fixed in:   {match.fixed_in or 'no release is known to fix it'}"
    for workaround in match.workarounds:
        yield from _wrap(workaround, "  Workaround: ")


def _wrap(text: str, label: str = "") -> list[str]:
    return textwrap.wrap(
        one_line(text),
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )
