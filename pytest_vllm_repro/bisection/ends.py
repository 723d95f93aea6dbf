"""Says why the two ends of a bisect hold no boundary, and what to try next."""

from packaging.version import Version

from pytest_vllm_repro.bisection.build_range import BuildRange, Candidate, wrong_order
from pytest_vllm_repro.bisection.trial_history import TrialHistory
from pytest_vllm_repro.builds.versions import release_of
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.support.text import count


def check_ends(build_range: BuildRange, history: TrialHistory) -> None:
    """Raise BadInput if the ends are out of order. Only a trial shows the release of a path or an image."""
    old, new = build_range.candidates[0], build_range.candidates[-1]
    first, last = _release(old, history), _release(new, history)
    if first and last and first > last:
        raise wrong_order(f"{old.name} ({first})", f"{new.name} ({last})")


def _release(candidate: Candidate, history: TrialHistory) -> Version | None:
    record = history.example(candidate.label)
    if record and record["build"].get("release") and (version := record["build"]["version"]):
        return release_of(Version(version))
    return None


def explain_ends(build_range: BuildRange, history: TrialHistory, *, out_of_budget: bool) -> str:
    old, new = build_range.candidates[0], build_range.candidates[-1]
    for end, neighbour in ((old, build_range.candidates[1]), (new, build_range.candidates[-2])):
        if record := history.obstacle(end.label):
            return _cannot_run(end, None if neighbour in (old, new) else neighbour, record, history)
    first, last = history.tally(old.label), history.tally(new.label)
    if first.hits and last.hits:
        example = history.example(new.label)
        assert example
        return (
            f"Both {old.name} and {new.name} have the bug ({history.outcome(example)}).\n"
            "Name an older OLD to find where it came in, or a newer NEW to find its fix."
        )
    if out_of_budget:
        return (
            "The budget ran out before the two ends differed. Run the command again, or raise --max-trials."
        )
    trials = min(first.misses, last.misses)
    return (
        f"Both {old.name} and {new.name} are clean ({count(trials, 'trial')} each).\n"
        "One end must have the bug. If it came and went in between, make a build that has it one of the ends"
        + ("." if trials > 1 else "; if it shows only at times, add --flaky.")
    )


def _cannot_run(end: Candidate, neighbour: Candidate | None, record: Record, history: TrialHistory) -> str:
    other = f"Name another build{f', such as {neighbour.label},' if neighbour else ''} as that end"
    if record["verdict"] == "skipped":
        advice = "Name a build, and use a host, that have what the test needs."
    elif record["verdict"] == "blocked":
        advice = f"{other}, or put that right and run the command again."
    elif record["role"] == "plain":
        advice = f"The ends must be one failing and one clean, but they fail in different ways. {other}."
    else:
        advice = f"That says nothing about this bug. {other}."
    return f"{end.name} cannot be an end: {history.outcome(record, limit=2000)}\n{advice}"
