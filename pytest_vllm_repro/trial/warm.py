"""Start warm, confirm cold: when a command forks its engines, and which of two results counts."""

from collections import Counter

from pytest_vllm_repro.support.redact import redact
from pytest_vllm_repro.support.text import shorten
from pytest_vllm_repro.trial.result import Result
from pytest_vllm_repro.trial.trial import WARM_ATTEMPT
from pytest_vllm_repro.verdict.judge import Judgement, Verdict, precedence


def starts_warm(asked: bool | None, platform: str | None, *, simulated: bool) -> bool:
    """Return whether a command starts engines warm. On a real GPU it does so only when asked."""
    return (simulated or platform == "cpu") if asked is None else asked


def after_cold_retry(warm: Result, cold: Result) -> Result:
    """Return the result that counts. A retry clears a failure only if it repeated every request."""
    clears_failure = warm.judgement.is_fair and precedence(cold.judgement.verdict) > precedence(
        Verdict.FAILED
    )
    if clears_failure and Counter(warm.requests) - Counter(cold.requests):
        return warm.with_notes(
            f"a cold retry was {_brief(cold.judgement)}, but it did not send the same requests"
        )
    return cold.with_notes(f"retried cold after a warm start ({WARM_ATTEMPT}/) was {_brief(warm.judgement)}")


def _brief(judgement: Judgement) -> str:
    return (
        f"{judgement.verdict}: {shorten(redact(judgement.reason), 300)}"
        if judgement.reason
        else judgement.verdict
    )
