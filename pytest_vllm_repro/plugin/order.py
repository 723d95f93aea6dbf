"""The order of engine tests: what is costly to start is started once."""

from collections.abc import Hashable, Sequence

import pytest

from pytest_vllm_repro.plugin.plan import PLAN
from pytest_vllm_repro.plugin.settings import Settings


def in_order(items: Sequence[pytest.Item], settings: Settings) -> list[pytest.Item]:
    """By build, then by warm parent, then by shared engine. A group stands where its first test stood."""
    builds = {spec: index for index, spec in enumerate(settings.specs)}
    firsts: dict[Hashable, int] = {}

    def place(index: int) -> tuple[int, int, int]:
        item = items[index]
        plan = item.stash[PLAN]
        # Extra packages and the number of devices both show in the engine's environment.
        parent = (plan.spec, plan.packages, plan.needs.count) if settings.warm else (plan.spec,)
        # Only within a module or class, whose own fixtures would otherwise be set up again.
        engine = (parent, item.parent, plan.needs, plan.packages, repr(plan.shared))
        return (
            builds.get(plan.spec, 0),
            firsts.setdefault(parent, index),
            firsts.setdefault(engine, index) if plan.shared else index,
        )

    return [items[index] for index in sorted(range(len(items)), key=place)]
