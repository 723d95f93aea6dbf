"""The answer in a few lines, and then the detail. It is made from the JSON, so the two agree."""

import re
from collections.abc import Iterator

from pytest_vllm_repro.qualify.defaults import unread_defaults
from pytest_vllm_repro.qualify.table import Data, table
from pytest_vllm_repro.records.record import CAVEAT
from pytest_vllm_repro.support.text import count, inert, one_line, printable

_MOST_REASONS = 5
_UNSIMULATED = "What the replies say, and speed, were not compared."


def as_text(data: Data, deployment: list[str]) -> str:
    blocks = ["\n".join([data["headline"], *(f"  - {reason}" for reason in _reasons(data))])]
    for heading, lines in _sections(data, deployment):
        blocks.append("\n".join([heading, *(f"  {line}" for line in lines)]))
    return inert(printable("\n\n".join(blocks))) + "\n"


def as_markdown(data: Data, deployment: list[str]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>&~|@#$]", r"\\\g<0>", text)

    blocks = [
        f"**{escaped(data['headline'])}**",
        "\n".join(f"- {escaped(reason)}" for reason in _reasons(data)),
    ]
    for heading, lines in _sections(data, deployment):
        blocks += [f"### {escaped(heading)}", "\n".join(f"    {line}" for line in lines)]
    return inert(printable("\n\n".join(blocks))) + "\n"


def headline(data: Data) -> str:
    move = f"{data['deployment']['name']} from {data['from']} to {data['to']}"
    if data["safe"] and data["simulated"]:
        return one_line(f"No obstacle on simulated cards to moving {move}. {_UNSIMULATED}")
    word = {True: "SAFE to move", False: "NOT SAFE to move", None: "NO FAIR TRIAL of moving"}[data["safe"]]
    return one_line(f"{word} {move}{', on simulated cards' if data['simulated'] else ''}.")


def _reasons(data: Data) -> Iterator[str]:
    def where(label: str) -> str:
        return f"{label}: " if data["hardware"][1:] else ""

    reasons = [
        f"{where(found['hardware'])}{found['summary']} ({', '.join(found['checks'][:4])})"
        for found in data["differences"]
        if found["breaks"]
    ]
    new_bugs = [bug for bug in data["known_bugs"] if bug["is_new"]]
    reasons += [f"{where(bug['hardware'])}a known bug comes in: {bug['title']}" for bug in new_bugs]
    reasons += [where(place["label"]) + text for place in data["hardware"] for text in place["obstacles"]]
    yield from (one_line(reason, 400) for reason in reasons[:_MOST_REASONS])
    if reasons[_MOST_REASONS:]:
        yield f"and {len(reasons) - _MOST_REASONS} more, below"
    for place in data["hardware"] if data["safe"] else ():
        yield f"{place['label']}: no harmful difference in {count(len(place['compared']), 'check')}"
        if place["speed"]:
            most = max(0, place["speed"]["changes"][0]["most_loss"])
            yield f"no slowdown beyond the noise, which could hide a loss of {most:.0%} of the throughput"
        elif not data["simulated"]:
            yield "speed was not compared"
        if unread := unread_defaults(*place["defaults"].values()):
            yield f"not compared, since a build did not state them: {', '.join(unread)}"
    if data["safe"] and (staying := sum(bug["new"] == "reproduced" for bug in data["known_bugs"])):
        yield f"both builds have {count(staying, 'known bug')} that can hit this deployment"
    if failing := sum(len(place["notes"]) for place in data["hardware"]):
        yield f"{count(failing, 'check')} already failed on {data['from']}, and could not be compared"
    if fixed := {bug["id"] for bug in data["known_bugs"] if _state(bug) == "fixed"}:
        yield f"the move fixes {count(len(fixed), 'known bug')}"
    if data["simulated"]:
        yield CAVEAT if data["safe"] else f"{_UNSIMULATED} {CAVEAT}"


def _sections(data: Data, deployment: list[str]) -> Iterator[tuple[str, list[str]]]:
    def split(lines: Iterator[str]) -> list[str]:
        return [part for line in lines for part in printable(line).split("\n")]

    for heading, breaks in (("Harmful differences", True), ("Other differences", False)):
        if chosen := [found for found in data["differences"] if found["breaks"] == breaks]:
            yield heading, split(line for found in chosen for line in _difference(found, data))
    if data["known_bugs_run"]:
        yield f"Known bugs ({count(data['known_bugs_run'], 'case')} run on both builds)", split(_bugs(data))
    for place in data["hardware"]:
        yield f"On {place['label']}", split(_on_hardware(place, data))
    yield "Deployment", split(iter(deployment))
    if data["tests"]:
        yield "Files", [*(f"tests      {path}" for path in data["tests"]), f"records    {data['results']}"]


def _difference(difference: Data, data: Data) -> Iterator[str]:
    where = f", on {difference['hardware']}" if data["hardware"][1:] else ""
    yield f"{difference['summary']} ({', '.join(difference['checks'])}{where})"
    yield from (f"  {line}" for line in [*difference["detail"].splitlines(), difference["bisect"]] if line)


def _bugs(data: Data) -> Iterator[str]:
    if not data["known_bugs"]:
        yield "Neither build has any of them."
    for bug in sorted(data["known_bugs"], key=lambda bug: (not bug["is_new"], bug["new"] != "reproduced")):
        where = f", on {bug['hardware']}" if data["hardware"][1:] else ""
        yield f"{_state(bug)}: {bug['title']} ({bug['id']}{where})"
        yield from [f"  {bug['reason']}"] if bug["reason"] else ()
        if "reproduced" in (bug["old"], bug["new"]):
            yield from (f"  workaround: {advice}" for advice in bug["workarounds"] or ["none is known"])


def _state(bug: Data) -> str:
    verdicts = (bug["old"], bug["new"])
    if bug["flaky"] and bug["new"] == "clean":
        return "not seen now, but it strikes by chance"
    states = {("reproduced", "clean"): "fixed", ("reproduced", "reproduced"): "in both"}
    return "NEW" if bug["is_new"] else states.get(verdicts, " before, now ".join(verdicts))


def _on_hardware(hardware: Data, data: Data) -> Iterator[str]:
    yield from table(hardware, data)
    if hardware["speed"]:
        yield f"Times are p50/p90/p99, from {hardware['speed']['rounds']} runs of each build in turn."
    yield from [f"Compared: {', '.join(hardware['compared'])}"] if hardware["compared"] else ()
    for text in hardware["obstacles"] + hardware["notes"] + hardware["not_compared"]:
        yield f"Not compared: {text}"
