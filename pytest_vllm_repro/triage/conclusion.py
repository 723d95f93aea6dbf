"""What a reproduction showed, for the terminal, for JSON and as a comment on the report."""

from collections.abc import Iterator

from pytest_vllm_repro.logs.cause import Cause
from pytest_vllm_repro.records.record import CAVEAT, explanation, hardware_label, is_simulated
from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.support.text import code_span, one_line
from pytest_vllm_repro.triage.reproduce import Reproduction

_ON_THE_NEWEST = {"reproduced": "still has it", "clean": "does not show it"}


def conclusion_lines(found: Reproduction, reported: Cause) -> Iterator[str]:
    record = found.record
    yield f"Verdict:  {record['verdict']} on {record['build']['spec']}, {hardware_label(record['hardware'])}"
    if said := explanation(record):
        is_another = record["verdict"] == "failed"
        yield f"{'This run:' if is_another else '':<10}{one_line(said, 200)}"
        if is_another:
            yield f"Reported: {one_line(redact(str(reported)), 200)}"
    if newest := found.newest:
        unclear = f"gives no answer: {newest['verdict']} ({one_line(explanation(newest), 200)})"
        yield f"Newest:   {newest['build']['spec']} {_ON_THE_NEWEST.get(newest['verdict'], unclear)}"
    if record["verdict"] == "reproduced":
        yield f"Releases: {_releases(found)}"
        yield f"Next:     {next_step(found)}"
    yield f"Case:     {found.case_file}"
    if record["verdict"] != "reproduced":
        yield "This does not show that the bug is absent. The case's TODOs say what the log left open."
    yield from found.notes
    if is_simulated(record["hardware"]):
        yield CAVEAT


def comment(found: Reproduction) -> str:
    """Return Markdown for the report's thread."""
    record = found.record
    where = f"vLLM {code_span(record['build']['spec'])} and {code_span(hardware_label(record['hardware']))}"
    lines = [
        f"I reproduced this on {where}, with {found.attempt}. The weights were not the real ones.",
        "",
        f"- Error: {code_span(one_line(explanation(record), 300))}",
        f"- Releases: {_releases(found)}",
    ]
    if found.left_out:
        lines.append(f"- Left out of the report's command: {', '.join(map(code_span, found.left_out))}")
    if avoiding := _avoiding_changes(found):
        lines.append(f"- The reduced case ran clean without {' or '.join(map(code_span, avoiding))}.")
    lines += ["", f"The test is {code_span(found.case_file.name)}, for pytest-vllm-repro."]
    lines += ["", f"**The card was simulated.** {CAVEAT}"] if is_simulated(record["hardware"]) else []
    return "\n".join(lines) + "\n"


def next_step(found: Reproduction) -> str:
    search, steps = found.releases, []
    if (fixed := search.first_without()) is not None:
        steps.append(f"Upgrade to {search.releases[fixed].label}, on which this case is clean.")
    elif earlier := search.labels(search.places("clean")):
        steps.append(f"Go back to {earlier[-1]}, on which this case is clean.")
    if avoiding := _avoiding_changes(found):
        steps.append(f"The reduced case is clean without {' or '.join(avoiding)}.")
    if fixed is None:
        steps.append("Report it, with the comment and the case.")
    return " ".join(steps)


def _avoiding_changes(found: Reproduction) -> list[str]:
    """Return the settings without which the engine worked, and did not merely fail in another way."""
    findings = found.reduction.findings if found.reduction and found.reduction.confirmed else []
    return [
        finding.setting
        for finding in findings
        if finding.is_setting and finding.outcome and finding.outcome["verdict"] == "clean"
    ]


def _releases(found: Reproduction) -> str:
    search = found.releases
    having = search.labels(search.places("reproduced")) or [found.record["build"]["spec"]]
    sentences = [f"Reproduced on {', '.join(having)}."]
    if clean := search.labels(search.places("clean")):
        sentences.append(f"Clean on {', '.join(clean)}.")
    if (fixed := search.first_without()) is not None and not search.between():
        sentences.append(f"{search.releases[fixed].label} is the first without it.")
    if unfair := sorted(search.tried.keys() - {*search.places("reproduced"), *search.places("clean")}):
        sentences.append(f"No answer on {', '.join(search.labels(unfair))}.")
    return " ".join([*sentences, "No other release was tried."])
