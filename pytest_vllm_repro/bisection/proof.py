"""Proof that a patch fixes a bug: reproduced on the base build, and clean on the patched one."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pytest_vllm_repro.bisection.belief import Tally
from pytest_vllm_repro.bisection.report import percent
from pytest_vllm_repro.bisection.search import FLAKY_PATIENCE, Bisection
from pytest_vllm_repro.bisection.trial_history import TrialHistory
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.support.text import count


@dataclass(frozen=True)
class Proof:
    verified: bool
    summary: str
    history: TrialHistory
    confidence: float | None = None
    """The confidence reached, or None for a steady bug, where one trial of each build decides."""


def prove(
    base: Spec,
    patched: Spec,
    *,
    confidence: float,
    max_trials: int,
    flaky: bool,
    run_trial: Callable[[Spec], Record],
    say: Callable[[str], None],
) -> Proof:
    history = TrialHistory([base.label])
    builds = (base, patched)
    for number in range(1, max_trials + 1):
        tallies = [history.tally(build.label) for build in builds]
        if not tallies[0].hits:
            build = base
        else:
            search = Bisection(2, dict(enumerate(tallies)), confidence=confidence)
            build = builds[search.next() or 0]
        record = run_trial(build)
        history.add(build.label, record)
        outcome = history.outcome(record)
        say(history.progress(number, build.label, record))
        flaky |= history.flaky
        before, after = history.tally(base.label), history.tally(patched.label)

        if build is patched and record["verdict"] != "clean":
            how = "still has the bug" if history.is_hit(record) else "is not clean"
            return Proof(False, f"{patched} {how} ({outcome}).", history)
        if history.obstacle(base.label):
            return Proof(False, f"{base} gave no fair trial ({outcome}). Name another base build.", history)
        if not before.hits and before.misses >= (FLAKY_PATIENCE if flaky else 1):
            advice = "" if flaky else " If the bug shows only at times, add --flaky."
            summary = f"{base} is clean in {count(before.misses, 'trial')}, so the patch cannot be judged."
            return Proof(False, f"{summary} BASE is the build with the bug.{advice}", history)
        if not after.misses:
            continue
        if incomparable := history.incomparable(base.label, patched.label):
            return Proof(False, incomparable, history)
        summary = f"{_hits(base, before)}, and {patched} is clean in {count(after.misses, 'trial')}"
        # A plain test cannot say whether it is flaky.
        if not flaky and record["role"] != "plain":
            return Proof(True, f"{summary}.", history)
        boundary = Bisection(2, {0: before, 1: after}).boundary()
        if boundary and boundary.confidence >= confidence:
            return Proof(
                True, f"{summary} ({percent(boundary.confidence)} confidence).", history, boundary.confidence
            )
    return Proof(False, f"The budget of {count(max_trials, 'trial')} is spent. Raise --max-trials.", history)


def with_controls(proof: Proof, controls: Sequence[Record]) -> Proof:
    """A patch that breaks a control has traded one bug for another."""
    for control in controls:
        if control["verdict"] not in ("clean", "skipped"):
            broken = f"But its control {control['test']} is not clean ({proof.history.outcome(control)})."
            return replace(proof, verified=False, summary=f"{proof.summary} {broken}")
    verdicts = Counter(control["verdict"] for control in controls)
    tally = " and ".join(f"{number} {verdict}" for verdict, number in sorted(verdicts.items()))
    return replace(proof, summary=f"{proof.summary} Controls: {tally}.") if controls else proof


def _hits(build: Spec, tally: Tally) -> str:
    return f"{build} has the bug in {tally.hits} of {count(tally.hits + tally.misses, 'trial')}"
