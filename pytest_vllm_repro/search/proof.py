"""Proof that a patch fixes a bug: reproduced on the base build, and clean on the patched one."""

from collections.abc import Callable
from dataclasses import dataclass

from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.results.record import Record
from pytest_vllm_repro.results.text import count
from pytest_vllm_repro.search.belief import Tally
from pytest_vllm_repro.search.bisection import FLAKY_PATIENCE, Bisection
from pytest_vllm_repro.search.evidence import Evidence
from pytest_vllm_repro.search.report import percent


@dataclass(frozen=True)
class Proof:
    verified: bool
    summary: str
    evidence: Evidence
    confidence: float | None = None
    """None where the bug is declared steady, so that one trial of each build decides."""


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
    evidence = Evidence([base.label])
    builds = (base, patched)
    for number in range(1, max_trials + 1):
        tallies = [evidence.tally(build.label) for build in builds]
        if not tallies[0].hits:
            build = base
        else:
            search = Bisection(2, dict(enumerate(tallies)), confidence=confidence)
            build = builds[search.next() or 0]
        record = run_trial(build)
        evidence.add(build.label, record)
        outcome = evidence.outcome(record)
        say(evidence.progress(number, build.label, record))
        flaky |= evidence.flaky
        before, after = evidence.tally(base.label), evidence.tally(patched.label)

        if build is patched and record["verdict"] != "clean":
            how = "still has the bug" if evidence.is_hit(record) else "is not clean"
            return Proof(False, f"{patched} {how} ({outcome}).", evidence)
        if evidence.obstacle(base.label):
            return Proof(False, f"{base} gave no fair trial ({outcome}). Name another base build.", evidence)
        if not before.hits and before.misses >= (FLAKY_PATIENCE if flaky else 1):
            advice = "" if flaky else " If the bug shows only at times, add --flaky."
            summary = f"{base} is clean in {count(before.misses, 'trial')}, so the patch cannot be judged."
            return Proof(False, f"{summary} BASE is the build with the bug.{advice}", evidence)
        if not after.misses:
            continue
        if incomparable := evidence.incomparable(base.label, patched.label):
            return Proof(False, incomparable, evidence)
        summary = f"{_hits(base, before)}, and {patched} is clean in {count(after.misses, 'trial')}"
        # A plain test cannot say whether it is flaky.
        if not flaky and record["role"] != "plain":
            return Proof(True, f"{summary}.", evidence)
        boundary = Bisection(2, {0: before, 1: after}).boundary()
        if boundary and boundary.confidence >= confidence:
            return Proof(
                True, f"{summary} ({percent(boundary.confidence)} confidence).", evidence, boundary.confidence
            )
    return Proof(False, f"The budget of {count(max_trials, 'trial')} is spent. Raise --max-trials.", evidence)


def _hits(build: Spec, tally: Tally) -> str:
    return f"{build} has the bug in {tally.hits} of {count(tally.hits + tally.misses, 'trial')}"
