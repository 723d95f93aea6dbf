"""The simulated cards of one lease: how a process gets them, and the watch for what they cannot do."""

import threading
import time
from collections.abc import Callable
from pathlib import Path

from pytest_vllm_repro.guest.warm_imports import SIMULATOR_STATE
from pytest_vllm_repro.hardware.leases.lease import Lease
from pytest_vllm_repro.simulator.cards import SimulatedHost
from pytest_vllm_repro.simulator.report import ReportReader
from pytest_vllm_repro.verdict.faults import Fault, FaultKind, FirstFault

_POLL_SECONDS = 0.2
# The process that met a gap is usually writing a traceback, which belongs in the evidence.
_LAST_WORDS_SECONDS = 1.0


class Simulation:
    def __init__(self, host: SimulatedHost, lease: Lease, state: Path, loader_env: dict[str, str]) -> None:
        """`state` is a folder of this lease. `loader_env` loads the simulator into the build's processes."""
        self.host = host
        self.report = ReportReader(state / "report")
        self.env = {
            # The cards' work is done on the host's cores, which leases share.
            "OMP_NUM_THREADS": lease.cpu_env["OMP_NUM_THREADS"],
            "OMP_WAIT_POLICY": "passive",
            **loader_env,
            "SIMULATED_CARD": host.describe_to_simulator(),
            SIMULATOR_STATE: str(state),
        }

    def watch_for_gaps(self, first_fault: FirstFault, is_over: Callable[[], bool]) -> None:
        """An engine that has met a gap may wait for ever, so a gap ends the trial."""

        def watch() -> None:
            while not is_over() and first_fault.fault is None:
                time.sleep(_POLL_SECONDS)
                if self.report.read().gaps:
                    time.sleep(_LAST_WORDS_SECONDS)
                    first_fault.record(lambda: Fault(FaultKind.INTERFERENCE, "the simulator has met a gap"))

        threading.Thread(target=watch, name="vllm-gaps", daemon=True).start()
