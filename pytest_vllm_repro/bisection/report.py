"""A bisect's answer as Markdown, fit to paste into an upstream issue."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from pytest_vllm_repro.records.record import CAVEAT
from pytest_vllm_repro.support.text import code_span, count, one_line

Data = Mapping[str, Any]

_MOST_COMMITS = 20


def render(answer: Data, command: str) -> str:
    sections = (_headline, _commits, _undecided, _trials, _dependencies)
    blocks = ["\n".join(section(answer)) for section in sections]
    blocks += [one_line(note) for note in answer["notes"]]
    blocks.append(f"Found with {code_span(command)} (pytest-vllm-repro).")
    return "\n\n".join(filter(None, blocks))


def percent(confidence: float) -> str:
    """Rounded down, and never certain."""
    return f"{min(int(confidence * 1000), 999) / 10:g}%"


def _headline(answer: Data) -> Iterator[str]:
    broke = answer["direction"] == "break"
    before, after = answer["before"], answer["after"]
    what = f"{code_span(answer['case'] or answer['test'])} {'broke' if broke else 'was fixed'}"
    exact = answer["commits"] and not answer["undecided"] and not before.get("release")
    where = f"in {_name(after)}" if exact else f"between {_name(before)} and {_name(after)}"
    if answer["simulated"]:
        yield from (f"### On a simulated card, {what} {where}", "", f"**{CAVEAT}**")
    else:
        yield f"### {what} {where}"
    yield ""
    if answer["stopped"]:
        yield f"**This bisect is not finished.** {code_span(one_line(answer['stopped'], 300))}"
        yield ""
    yield f"- Last {'good' if broke else 'bad'}: {_full_name(before)}"
    yield f"- First {'bad' if broke else 'good'}: {_full_name(after)}"
    if answer["compare"]:
        yield f"- Compare: {answer['compare']}"
    yield f"- Symptom: {code_span(one_line(answer['symptom'], 400))}"
    yield f"- Test: {code_span(answer['test'])} on {code_span(answer['hardware']['label'])}"
    yield (
        f"- Confidence: {percent(answer['confidence'])}; "
        f"the bug showed in {answer['hit_rate']:.0%} of the trials of builds that have it"
    )


def _commits(answer: Data) -> Iterator[str]:
    commits = answer["commits"]
    if not commits or len(commits) > _MOST_COMMITS:
        return
    yield "**The commit**" if len(commits) == 1 else f"**The {len(commits)} commits in that range**"
    yield ""
    for commit in commits:
        link = f"[{commit['hash'][:10]}]({commit['url']})"
        yield " ".join(filter(None, ("-", link, code_span(commit["subject"]), commit["pull_request"])))


def _undecided(answer: Data) -> Iterator[str]:
    if not answer["undecided"]:
        return
    yield f"**Undecided: {count(len(answer['undecided']), 'build')} in between**"
    yield ""
    for reason, group in groupby(sorted(answer["undecided"], key=_reason), key=_reason):
        names = [_name(build) for build in group]
        listed = (
            ", ".join(names) if len(names) <= 5 else f"{len(names)} builds from {names[0]} to {names[-1]}"
        )
        yield f"- {listed}: {code_span(reason)}"


def _reason(build: Data) -> str:
    """Return the first sentence of the reason. What follows is advice, with paths of this host."""
    return one_line(re.split(r"(?<=\S\.) (?=[A-Z])", build["reason"])[0], 200)


def _trials(answer: Data) -> Iterator[str]:
    yield from ("**Trials**", "")
    rows = []
    for tried in answer["trials"]:
        hits = f"{tried['hits']} of {tried['trials']}" + (f" ({tried['warm']} warm)" if tried["warm"] else "")
        verdict = code_span(_reason(tried)) if tried["reason"] else tried["verdict"]
        rows.append((_name(tried["build"]), hits if tried["trials"] else "", verdict))
    yield from _table(("Build", "Hits", "Verdict"), rows)


def _dependencies(answer: Data) -> Iterator[str]:
    changed = answer["dependencies"]
    if changed is None:
        yield "The dependencies of the two builds could not be compared: their evidence is gone."
    elif not changed:
        yield "No dependency changed between the two builds."
    else:
        yield from ("**Dependencies that also changed**", "")
        columns = ("name", "before", "after")
        rows = [
            [code_span(package[key]) if package[key] else "none" for key in columns] for package in changed
        ]
        yield from _table(("Package", "Before", "After"), rows)


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    for row in (heads, ["---"] * len(heads), *rows):
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |"


def _name(build: Data) -> str:
    if in_clone := re.search(r"@([0-9a-f]{10})[0-9a-f]{30} over ", build["spec"]):
        return code_span(in_clone[1])
    return code_span(build["spec"][:10] if re.fullmatch(r"[0-9a-f]{40}", build["spec"]) else build["spec"])


def _full_name(build: Data) -> str:
    if edit := build.get("edit"):
        return f"{_name(build)}, on the wheel of {code_span(edit['wheel'])}"
    version = build["version"]
    return _name(build) + (
        f", version {code_span(version)}" if version and version not in build["spec"] else ""
    )
