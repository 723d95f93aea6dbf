"""The ways in which pytest and its plugins end a test, as a trial understands them."""

import traceback

import pytest

from pytest_vllm_repro.plugin import fixtures
from pytest_vllm_repro.support.errors import Unavailable
from pytest_vllm_repro.trial.trial import UNJUDGED, StartCutShort, Trial

INTERRUPTS = (KeyboardInterrupt, pytest.exit.Exception)


def as_ending(error: BaseException) -> BaseException:
    if isinstance(error, pytest.skip.Exception):
        return Unavailable(str(error))
    # Our fixtures only start things, so a `pytest.fail` from below them is pytest-timeout's.
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    if isinstance(error, pytest.fail.Exception) and any(
        frame.f_globals is vars(fixtures) for frame in frames
    ):
        return StartCutShort(f"{error} That was during start-up; give the test more time.")
    return error


def end_unjudged(trial: Trial, last: pytest.TestReport) -> None:
    """Give a verdict to a trial that another plugin has ended, or whose judging it has interrupted."""
    if last.skipped and isinstance(last.longrepr, tuple):
        trial.conclude(Unavailable(last.longrepr[2].removeprefix("Skipped: ")))
    else:
        last_line = last.longreprtext.strip().rpartition("\n")[2]
        trial.void(f"{UNJUDGED.reason}: {last_line}")
