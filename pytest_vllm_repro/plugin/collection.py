"""Checks engine tests as they are collected, and puts them in order."""

import json
from collections import Counter
from collections.abc import Generator, Hashable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pytest

from pytest_vllm_repro.plugin.fixtures import TRIAL_FIXTURE
from pytest_vllm_repro.plugin.markers import PLAN, make_plan
from pytest_vllm_repro.records.record import short_name
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.trial.settings import Settings
from pytest_vllm_repro.verdict.bug import Bug, bug_to_json


class Collection:
    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self._settings = settings
        self._homes: dict[str, Path] = {}
        self.bugs: dict[str, Bug] = {}
        """Every collected bug by id, also those whose tests were deselected."""

    def plan(self, nodes: Iterable[object]) -> None:
        for item in nodes:
            if isinstance(item, pytest.Function) and TRIAL_FIXTURE in item.fixturenames:
                try:
                    item.stash[PLAN] = make_plan(item)
                    self._learn(item.stash[PLAN].role.bug, item.path)
                except BadInput as error:
                    raise pytest.Collector.CollectError(f"{item.originalname}: {error}") from None

    def _learn(self, bug: Bug | None, path: Path) -> None:
        if bug is None:
            return
        home = self._homes.setdefault(bug.id, path)
        if self.bugs.setdefault(bug.id, bug) != bug:
            raise BadInput(
                f"another bug in {home.name} already has the id {bug.id!r}; rename one, or import that Bug"
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        _tell_namesakes_apart([item for item in items if PLAN in item.stash])
        yield
        if only := self._config.getoption("vllm_only"):
            self._keep_only(items, set(only))
        # Other tests keep their places.
        places = [index for index, item in enumerate(items) if PLAN in item.stash]
        ours = in_order([items[index] for index in places], self._settings)
        for index, item in zip(places, ours, strict=True):
            items[index] = item

    def _keep_only(self, items: list[pytest.Item], tests: set[str]) -> None:
        """Keep the named parameter sets. A node id cannot name one, because the build is added to it."""
        functions = {test.partition("[")[0] for test in tests}

        def unwanted(item: pytest.Item) -> bool:
            test = short_name(item.stash[PLAN].test) if PLAN in item.stash else ""
            return test not in tests and test.partition("[")[0] in functions

        self._config.hook.pytest_deselected(items=list(filter(unwanted, items)))
        items[:] = [item for item in items if not unwanted(item)]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if path := self._config.getoption("vllm_catalogue"):
            items = [
                item for item in session.items if isinstance(item, pytest.Function) and PLAN in item.stash
            ]
            catalogue = {
                "bugs": [bug_to_json(bug) for bug in self.bugs.values()],
                "tests": [_catalogue_entry(item) for item in items],
            }
            Path(path).write_text(json.dumps(catalogue), encoding="ascii")


def _tell_namesakes_apart(items: Sequence[pytest.Item]) -> None:
    files = Counter(test for test, _ in {(item.stash[PLAN].test, item.path) for item in items})
    for item in items:
        plan = item.stash[PLAN]
        if files[plan.test] > 1 and plan.folder:
            item.stash[PLAN] = replace(plan, test=f"{plan.folder}/{plan.test}")


def _catalogue_entry(item: pytest.Function) -> dict[str, Any]:
    plan = item.stash[PLAN]
    return {
        "target": f"{item.path}::{plan.test.partition('::')[2]}",
        "test": short_name(plan.test),
        "case": plan.role.bug and plan.role.bug.id,
        "role": plan.role.name,
        "advice": plan.role.advice,
        "affects": plan.role.affects,
        "digest": plan.digest,
        "needs": asdict(plan.needs),
        "doc": item.module.__doc__ or "",
    }


def in_order(items: Sequence[pytest.Item], settings: Settings) -> list[pytest.Item]:
    """Sort by target, fork server, Ray cluster and shared engine. A group takes its first test's place."""
    targets = {target: index for index, target in enumerate(settings.targets)}
    firsts: dict[Hashable, int] = {}

    def place(index: int) -> tuple[int, int, int]:
        item = items[index]
        plan = item.stash[PLAN]
        # Extra packages, the number of devices and a cluster all show in the engine's environment.
        environment = (plan.packages, plan.needs.count, plan.wants_cluster)
        fork_server = (plan.target, environment if settings.warm else None)
        # Only within a module or class, whose own fixtures would otherwise be set up again.
        engine = (fork_server, item.parent, plan.needs, plan.packages, repr(plan.shared))
        return (
            targets.get(plan.target, 0),
            firsts.setdefault(fork_server, index),
            firsts.setdefault(engine, index) if plan.shared else index,
        )

    return [items[index] for index in sorted(range(len(items)), key=place)]
