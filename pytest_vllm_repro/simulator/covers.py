"""What a run can show. Code outside the simulator asks this, and not whether the cards were simulated."""

from dataclasses import dataclass

from pytest_vllm_repro.simulator.cards import SimulatedHost
from pytest_vllm_repro.simulator.report import SimulatorReport
from pytest_vllm_repro.support.errors import Unavailable


@dataclass(frozen=True)
class Covers:
    """The defaults are those of real devices."""

    values: bool = True
    """Whether what the model computes is sure to be true."""
    timing: bool = True
    memory_growth: bool = True
    every_call: bool = True
    """Whether the devices could do all that the engine has asked of them."""

    def require_timing(self) -> None:
        if not self.timing:
            raise Unavailable("needs a real card's timing")

    def require_memory_growth(self) -> None:
        if not self.memory_growth:
            raise Unavailable(
                "needs a real card: simulated memory is the host's, and grows as its pages are first used"
            )


def covered_on(host: SimulatedHost | None, report: SimulatorReport | None = None) -> Covers:
    """Return what a run on these simulated cards covers, or with None what one on real devices does."""
    if host is None:
        return Covers()
    return Covers(values=False, timing=False, memory_growth=False, every_call=not (report and report.gaps))
