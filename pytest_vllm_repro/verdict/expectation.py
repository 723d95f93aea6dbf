"""What a build is expected to show, and how a verdict then counts in pytest."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Literal

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.verdict.bug import in_releases
from pytest_vllm_repro.verdict.judge import Verdict

Expectation = Literal["bug", "fix"] | None


class Outcome(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    XFAIL = "xfail"
    ERROR = "error"
    SKIP = "skip"


def expectation(affects: Sequence[str], build: Build | None, forced: Expectation) -> Expectation:
    if forced or not affects or build is None:
        return forced
    if build.release is not None:
        return "bug" if in_releases(build.release, affects) else "fix"
    # A commit may lie on either side of a bug or its fix, unless a release before it already had the fix.
    affected = [in_releases(release, affects) for release in sorted(build.releases_before)]
    return "fix" if any(affected) and not affected[-1] else None


def outcome(verdict: Verdict, expected: Expectation, *, flaky: bool, mask_expected: bool) -> Outcome:
    match verdict:
        case Verdict.SKIPPED:
            return Outcome.SKIP
        case Verdict.BLOCKED:
            return Outcome.ERROR
        case Verdict.REPRODUCED:
            return Outcome.FAIL if expected == "fix" else Outcome.XFAIL
        case Verdict.FAILED:
            return Outcome.XFAIL if mask_expected else Outcome.FAIL
        case Verdict.CLEAN:
            return Outcome.FAIL if expected == "bug" and not flaky else Outcome.PASS
