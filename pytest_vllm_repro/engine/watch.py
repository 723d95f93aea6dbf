"""Watches one engine from launch to teardown, whatever the test is doing meanwhile."""

import threading
import time
from collections.abc import Callable
from functools import partial

from pytest_vllm_repro.clusters.cluster import Cluster
from pytest_vllm_repro.engine import compiling
from pytest_vllm_repro.engine.death import DeathWatch
from pytest_vllm_repro.engine.program import Program
from pytest_vllm_repro.engine.stall import StallWatch
from pytest_vllm_repro.hardware.leases.lease import Lease
from pytest_vllm_repro.process.launcher import Running
from pytest_vllm_repro.process.tree import TICK, ProcessTree
from pytest_vllm_repro.scenario.launch import Deadlines
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind, FirstFault, Phase

_COMPILE_FIX = "Run the test again, as what was compiled is kept; or use an official image."


class Watch:
    _death_type = DeathWatch

    def __init__(
        self,
        program: Program,
        running: Running,
        lease: Lease,
        cluster: Cluster,
        first: FirstFault,
        deadlines: Deadlines,
    ) -> None:
        self._running = running
        self.lease = lease
        self.cluster = cluster
        self._first_fault = first
        self._deadlines = deadlines
        self._launched = time.monotonic()
        self._serving_since = float("inf")
        self._stall: StallWatch | None = None
        self._compile = compiling.CompileWatch(
            self._trees, running.environment.get("FLASHINFER_WORKSPACE_BASE")
        )
        self._looking = threading.Lock()
        self._over = threading.Event()
        self.phase: Phase = "start"
        self.death = self._death_type(program, running, cluster)
        self.stacks = ""
        threading.Thread(target=self._run, name="vllm-watch", daemon=True).start()

    def begin_serving(self, stall: StallWatch | None) -> None:
        self.phase, self._stall = "serving", stall
        self._serving_since = time.monotonic()

    def look(self) -> None:
        """Records any fault that has happened up to now."""
        with self._looking:
            if self._over.is_set():
                return
            if self._lost_support() or self.death.is_dead() or self._lost_worker():
                self._record(partial(self.death.diagnose, self.phase))

    def wait_until_ended(self) -> None:
        """Wait for a program that is meant to end. Raise EngineFault unless it ends well."""
        while True:
            has_ended = any(end.root for end in self._running.tree.exits())
            self.look()
            if fault := self._first_fault.fault:
                raise EngineFault(fault)
            if has_ended:
                return
            time.sleep(TICK)

    def end(self) -> None:
        """Faults after we begin stopping the engine are ignored."""
        with self._looking:
            self._over.set()

    def _run(self) -> None:
        try:
            while not self._over.wait(TICK) and self._first_fault.fault is None:
                self.look()
                if self._is_overdue():
                    with self._looking:
                        if not self._over.is_set():
                            self._record(self._diagnose_hang)
        except Exception as error:
            if not self._over.is_set():
                self._first_fault.record(partial(self._interference, f"lost sight of the engine: {error!r}"))
        if not self._over.is_set():
            # This also frees a test that is waiting in an HTTP client of its own.
            self.end()
            self._running.tree.stop()

    def _record(self, diagnose: Callable[[], Fault]) -> None:
        def unless_interfered() -> Fault:
            lost = self._lost_support()
            fault = self._interference(lost) if lost else diagnose()
            trouble = self.lease.trouble() or self.cluster.trouble() or self._lost_support()
            trouble = trouble or self._gave_up_on_compiler(fault)
            return self._interference(trouble) if trouble else fault

        self._first_fault.record(unless_interfered)

    def _lost_support(self) -> str | None:
        if self._running.tree.supervisor_lost:
            return f"something outside killed the supervisor of {self._running.command.name}"
        return self.cluster.lost_node()

    def _lost_worker(self) -> bool:
        """vLLM can go on waiting for a minute after a Ray worker was killed."""
        return self.cluster.lost_worker_since(self._serving_since)

    def _gave_up_on_compiler(self, fault: Fault) -> str | None:
        """vLLM has deadlines of its own, which do not allow for compiling."""
        if self._compile.is_compiling and fault.cause and fault.cause.exception == "TimeoutError":
            return f"vLLM timed out while a kernel was compiling ({fault.cause}). {_COMPILE_FIX}"
        return None

    def _trees(self) -> list[ProcessTree]:
        return [self._running.tree, *self.cluster.trees()]

    def _is_overdue(self) -> bool:
        self._compile.sample()
        if self._compile.is_compiling:
            if self._stall is not None:
                self._stall.restart()
            return self._compile.seconds > compiling.LIMIT_SECONDS
        if self.phase == "start":
            return time.monotonic() - self._launched - self._compile.seconds > self._deadlines.start
        return self._stall is not None and self._stall.is_stalled()

    def _diagnose_hang(self) -> Fault:
        name, (tree, *nodes) = self._running.command.name, self._trees()
        if self._compile.is_compiling:
            minutes = compiling.LIMIT_SECONDS / 60
            return self._interference(f"{name} compiled kernels for over {minutes:g} minutes. {_COMPILE_FIX}")
        frozen = [name for each in (tree, *nodes) for name in each.frozen()]
        self.stacks = tree.stacks(*nodes)
        summary = self._describe_hang()
        if frozen:
            return self._interference(f"{summary}, because a signal from outside stopped {', '.join(frozen)}")
        if self._stall is not None and not self._stall.counts_tokens:
            return self._interference(
                f"a request took over {self._deadlines.hang:g} s, and without token counters in /metrics "
                "a hang looks like a long generation; remove --disable-log-stats or raise --vllm-hang-timeout"
            )
        return Fault(FaultKind.HANG, summary, self.phase, log=self._running.log)

    def _describe_hang(self) -> str:
        name = self._running.command.name
        if self.phase == "start":
            return f"{name} was not serving after {self._deadlines.start:g} s (--vllm-start-timeout)"
        return f"{name} hung: no token for {self._deadlines.hang:g} s with a request pending"

    def _interference(self, summary: str) -> Fault:
        return Fault(FaultKind.INTERFERENCE, summary, self.phase, log=self._running.log)
