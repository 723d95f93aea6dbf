"""Draws from a Hypothesis strategy, the same for the same seed."""

from typing import TypeVar

from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from hypothesis.strategies import SearchStrategy

Drawn = TypeVar("Drawn")


def draw(strategy: SearchStrategy[Drawn], count: int, key: str) -> list[Drawn]:
    """Return examples without Hypothesis's first, which is the simplest one whatever the seed."""
    drawn: list[Drawn] = []

    @seed(key)
    @settings(
        max_examples=count + 1,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def collect(example: Drawn) -> None:
        drawn.append(example)

    collect()
    return drawn[1:] or drawn
