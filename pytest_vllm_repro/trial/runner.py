"""The one runner. pytest, reduce, qualify, hunt and a preflight call it, and bisect does through pytest."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from pytest_vllm_repro.support.signals import uninterrupted
from pytest_vllm_repro.trial.recording import keep_evidence, result_of
from pytest_vllm_repro.trial.result import Result, combine
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.trial.trial import Trial
from pytest_vllm_repro.trial.warm import after_cold_retry
from pytest_vllm_repro.verdict.bug import Bug

Body = Callable[[Trial], object]
"""Says what should work, as a test's body does. Whatever it raises is judged."""


def run(settings: Settings, new_trial: Callable[[bool], Trial], body: Body) -> Result:
    """Run `body` in as many trials as the settings ask for. `new_trial` is told whether to start warm."""
    return repeat(settings, lambda number, warm: run_once(new_trial(warm), body, evidence_number=number))


def run_once(
    trial: Trial, body: Body, *, evidence_number: int | None = None, known_bugs: Iterable[Bug] = ()
) -> Result:
    """Run `body`, judge it and stop the trial's own engines. Without a number, no evidence is kept."""
    try:
        ending = None
        try:
            trial.begin()
            body(trial)
        except Exception as error:
            ending = error
        trial.conclude(ending, known_bugs)
        if evidence_number is not None:
            keep_evidence(trial, evidence_number)
    finally:
        with uninterrupted():
            trial.close()
    return result_of(trial)


def judge_ending(trial: Trial, ending: BaseException) -> Result:
    """Return the result of a trial whose body the caller has run to this ending."""
    trial.conclude(ending)
    return result_of(trial)


def repeat(settings: Settings, attempt: Callable[[int, bool], Result]) -> Result:
    """Return the result of a test's trials. `attempt` runs the trial of that number, warm or cold."""
    started, results = datetime.now(UTC), []
    for number in range(1, settings.trials + 1):
        result = attempt(number, settings.warm)
        if result.needs_cold_retry:
            result = after_cold_retry(result, attempt(number, False))
        results.append(result)
        if result.ends_trials:
            break
    return combine(results, started)
