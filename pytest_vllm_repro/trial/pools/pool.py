"""What a trial needs of whoever has the devices."""

from typing import Protocol

from pytest_vllm_repro.builds.build import Build
from pytest_vllm_repro.hardware.device import Inventory
from pytest_vllm_repro.simulator.cards import SimulatedHost
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.trial.plan import Plan
from pytest_vllm_repro.trial.settings import Settings


class DevicePool(Protocol):
    inventory: Inventory
    simulated: SimulatedHost | None = None

    def adapt(self, build: Build) -> Build:
        """Return the same vLLM, in a form that can run on these devices."""
        return build

    def require(self, plan: Plan, build: Build | None) -> None:
        """Raise Unavailable unless the devices suit. Asked before the build is installed, and after."""
        return

    def open(self, plan: Plan, build: Build, settings: Settings, *, warm: bool) -> TrialEngines:
        """Wait for the devices. They are the trial's until it closes what this returns."""
