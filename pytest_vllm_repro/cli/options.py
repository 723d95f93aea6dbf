"""The options that several commands share."""

import contextlib
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from pytest_vllm_repro.simulator.cards import SimulatedHost, parse_simulated
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.output import say


def _check_confidence(value: float) -> float:
    if not 0.5 <= value <= 0.9999:
        raise typer.BadParameter("give a probability from 0.5 to 0.9999, such as 0.95")
    return value


Case = Annotated[str, typer.Argument(metavar="CASE", help="A bug id, a script, a test file or a node id.")]
Confidence = Annotated[float, typer.Option(help="Repeat trials until this sure.", callback=_check_confidence)]
MaxTrials = Annotated[int, typer.Option(min=2, help="Stop after this many new trials.")]
Flaky = Annotated[
    bool, typer.Option("--flaky", help="The bug shows only at times, though the test does not say so.")
]
Results = Annotated[
    Path, typer.Option("--vllm-results", "--results", metavar="DIR", help="Where trials are recorded.")
]
StartTimeout = Annotated[
    float | None, typer.Option("--vllm-start-timeout", metavar="SECONDS", help="As for pytest.")
]
HangTimeout = Annotated[
    float | None, typer.Option("--vllm-hang-timeout", metavar="SECONDS", help="As for pytest.")
]
Ray = Annotated[str | None, typer.Option("--vllm-ray", metavar="ADDRESS", help="As for pytest.")]
Simulate = Annotated[
    list[str] | None,
    typer.Option("--vllm-simulate", metavar="CARD", help="Run on a simulated card, such as gb10 or 4xa30."),
]
PytestOptions = Annotated[
    list[str] | None,
    typer.Option("--pytest-option", metavar="OPTION", help="Passed on to pytest. Repeatable."),
]
Serving = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="Keep only the bugs that can reach this `vllm serve` command."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the answer as JSON.")]


def simulated_host(cards: list[str] | None) -> SimulatedHost | None:
    hosts = set(map(parse_simulated, cards or ()))
    if len(hosts) > 1:
        raise BadInput("This command works on one simulated host at a time. Give --vllm-simulate once.")
    return next(iter(hosts), None)


def pytest_options(
    start: float | None,
    hang: float | None,
    ray: str | None,
    others: list[str] | None,
    host: SimulatedHost | None,
) -> list[str]:
    if any(option.startswith("--vllm-simulate") for option in others or ()):
        raise BadInput("Give --vllm-simulate to this command itself, not through --pytest-option.")
    if host and ray:
        raise BadInput("--vllm-ray runs on a cluster's real devices. Leave out either it or --vllm-simulate.")
    named = {"--vllm-start-timeout": start, "--vllm-hang-timeout": hang, "--vllm-ray": ray}
    named["--vllm-simulate"] = host.label if host else None
    return [f"{name}={value}" for name, value in named.items() if value is not None] + (others or [])


@contextlib.contextmanager
def stopping_on_signals(message: str) -> Iterator[None]:
    """A cancelled job unwinds as Ctrl-C does, so that its trial and its install are stopped."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        say(message)
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
