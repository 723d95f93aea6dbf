"""Installs the next build while tests run on this one."""

import os
import signal
import subprocess
import sys
from collections.abc import Generator

import pytest

from pytest_vllm_repro.builds.cache import is_installed
from pytest_vllm_repro.builds.spec import Spec
from pytest_vllm_repro.hardware.inventory import Inventory, inventory
from pytest_vllm_repro.plugin.plan import PLAN, Plan
from pytest_vllm_repro.search import prefetch

_STOP_SECONDS = 10


class InstallAhead:
    def __init__(self) -> None:
        self._next: dict[Spec, Spec] | None = None
        self._install: subprocess.Popen[bytes] | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        # This test's own build is in place by now, so the two installs never compete.
        if PLAN in item.stash:
            if self._next is None:
                self._next = _successors(item.session.items)
            following = self._next.pop(item.stash[PLAN].spec, None)
            if following and not is_installed(following):
                self._stop()
                self._install = subprocess.Popen(
                    [sys.executable, "-P", "-m", prefetch.__name__],
                    env={**os.environ, prefetch.SPEC_VARIABLE: following.text},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,  # The build's first test reports any trouble.
                    start_new_session=True,
                )
        yield

    def pytest_sessionfinish(self) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._install and self._install.poll() is None:
            os.killpg(self._install.pid, signal.SIGTERM)
            try:
                self._install.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(self._install.pid, signal.SIGKILL)
                self._install.wait()


def _successors(items: list[pytest.Item]) -> dict[Spec, Spec]:
    """A build on which every test will skip is never installed."""
    wanted: dict[Spec, None] = {}
    host = inventory()
    for item in items:
        plan = item.stash.get(PLAN, None)
        if plan and plan.spec not in wanted and not item.get_closest_marker("skip") and _may_run(plan, host):
            wanted[plan.spec] = None
    return dict(zip(wanted, list(wanted)[1:], strict=False))


def _may_run(plan: Plan, host: Inventory) -> bool:
    lacks_release = any(need.unmet(plan.spec.release) for need in plan.releases)
    return not lacks_release and not plan.needs.unmet(host, plan.spec.platform)
