"""Installs the next build while tests run on this one."""

from collections.abc import Generator
from functools import cache
from itertools import pairwise

import pytest

from pytest_vllm_repro.builds.cache.installed import is_installed
from pytest_vllm_repro.builds.prefetch import Prefetch
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.plugin.markers import PLAN
from pytest_vllm_repro.trial.plan import Target


class PrefetchBuilds:
    def __init__(self, *, warm: bool) -> None:
        self._warm = warm
        self._next: dict[Spec, Spec] | None = None
        self._install: Prefetch | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        # This test's own build is in place by now, so the two installs never compete.
        if PLAN in item.stash:
            if self._next is None:
                self._next = _successors(item.session.items)
            following = self._next.pop(item.stash[PLAN].spec, None)
            if following and not is_installed(following):
                self._stop()
                self._install = Prefetch(following, confirms_import=not self._warm)
        yield

    def pytest_sessionfinish(self) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._install:
            self._install.stop()


def _successors(items: list[pytest.Item]) -> dict[Spec, Spec]:
    """A build on which every test will skip is never installed."""
    devices = cache(Target.inventory)
    plans = (item.stash[PLAN] for item in items if PLAN in item.stash and not item.get_closest_marker("skip"))
    suited = (plan for plan in plans if not plan.needs.unmet(devices(plan.target), plan.spec.platform))
    return dict(
        pairwise(dict.fromkeys(plan.spec for plan in suited if not plan.lacks_release(plan.spec.release)))
    )
