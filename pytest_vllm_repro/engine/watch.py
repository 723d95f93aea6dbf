"""Watches one engine from launch to teardown, whatever the test is doing meanwhile."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pytest_vllm_repro.engine import compiling
from pytest_vllm_repro.engine.death import DeathWatch
from pytest_vllm_repro.engine.signs import Signs
from pytest_vllm_repro.engine.stall import StallWatch
from pytest_vllm_repro.engine.vllm_signs import computing_threads
from pytest_vllm_repro.engine.watched import Processes, Started, Workers
from pytest_vllm_repro.logs.starting import StartWatch
from pytest_vllm_repro.process.stacks import peek_stacks
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind, FirstFault, Phase

_TICK = 0.05
_STACK_SAMPLES = 8
_COMPILE_FIX = "Run the test again, as what was compiled is kept; or use an official image."


@dataclass(frozen=True)
class Conditions:
    """What holds for all the engines of a trial."""

    start_seconds: float
    hang_seconds: float
    computes_on_cpu: bool
    """Whether a thread inside the model is surely at work, as on a CPU build and on simulated cards."""
    device_trouble: Callable[[], str | None] = lambda: None


class Watch:
    _death_type = DeathWatch

    def __init__(
        self,
        signs: Signs,
        running: Started,
        cluster: Workers,
        first: FirstFault,
        conditions: Conditions,
    ) -> None:
        self._signs, self._running = signs, running
        self.cluster = cluster
        self._first_fault = first
        self._conditions = conditions
        self._start, self._start_advanced_at = StartWatch(running.log), time.monotonic()
        self._start.step = signs.first_step
        self._serving_since = float("inf")
        self._stall: StallWatch | None = None
        self._compile = compiling.CompileWatch(
            self._trees, running.environment.get("FLASHINFER_WORKSPACE_BASE")
        )
        self._computing_since: dict[object, float] = {}
        """When computing was first seen, by the last progress that the engine reported."""
        self._has_computed_too_long = False
        self._looking = threading.Lock()
        self._over = threading.Event()
        self.phase: Phase = "start"
        self.death = self._death_type(signs, running, cluster)
        self.stacks = ""
        threading.Thread(target=self._run, name="vllm-watch", daemon=True).start()

    def begin_serving(self, stall: StallWatch | None) -> None:
        self.phase, self._stall = "serving", stall
        self._serving_since = time.monotonic()

    def look(self) -> None:
        """Record any fault that has happened up to now."""
        with self._looking:
            if self._over.is_set():
                return
            if self._lost_support() or self.death.is_dead() or self._lost_worker():
                self._record(partial(self.death.diagnose, self.phase))

    def show_progress(self) -> None:
        """Call this from the test's own thread, since pytest's capturing cannot be suspended from another."""
        if self.phase == "start" and (news := self._start.news()):
            self._running.progress(news + (", waiting for a compiler" if self._compile.is_compiling else ""))

    def wait_until_ended(self) -> None:
        """Wait for a program that is meant to end. Raise EngineFault unless it ends well."""
        while True:
            has_ended = any(end.root for end in self._running.tree.exits())
            self.look()
            self.show_progress()
            if fault := self._first_fault.fault:
                raise EngineFault(fault)
            if has_ended:
                return
            time.sleep(_TICK)

    def end(self) -> None:
        """Stop watching, since what goes wrong while an engine is stopped does not count."""
        with self._looking:
            self._over.set()

    def _run(self) -> None:
        try:
            while not self._over.wait(_TICK) and self._first_fault.fault is None:
                self.look()
                if self._is_overdue() and not self._gets_more_time():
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
            trouble = self._conditions.device_trouble() or self.cluster.trouble() or self._lost_support()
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

    def _trees(self) -> list[Processes]:
        return [self._running.tree, *self.cluster.trees()]

    def _is_overdue(self) -> bool:
        self._compile.sample()
        if self.phase == "start" and self._start.has_advanced():
            self._start_advanced_at = time.monotonic() - self._compile.seconds
        if self._compile.is_compiling:
            self._restart_deadline()
            return self._compile.seconds > compiling.LIMIT_SECONDS
        if self.phase == "start":
            return (
                time.monotonic() - self._start_advanced_at - self._compile.seconds
                > self._conditions.start_seconds
            )
        return self._stall is not None and self._stall.is_stalled()

    def _restart_deadline(self) -> None:
        if self._stall is not None:
            self._stall.restart()

    def _progress_mark(self) -> object:
        return self._stall and self._stall.best

    def _gets_more_time(self) -> bool:
        """Restart the deadline if the model is being computed, which no counter may show."""
        if not self._may_be_computing() or self._compile.is_compiling or not self._is_computing():
            return False
        since = self._computing_since.setdefault(self._progress_mark(), time.monotonic())
        self._has_computed_too_long = time.monotonic() - since > self._conditions.start_seconds
        self._restart_deadline()
        return not self._has_computed_too_long

    def _may_be_computing(self) -> bool:
        return self.phase == "serving" and not (self._stall and self._stall.has_setbacks)

    def _is_computing(self) -> bool:
        """Return whether a thread moves inside the model. One that waits for a stuck GPU does not move."""
        pids = [process.pid for tree in self._trees() for process in tree.processes()]
        seen = set()
        for _ in range(_STACK_SAMPLES):
            if threads := computing_threads(peek_stacks(pids)):
                seen.add(tuple(threads))
            if len(seen) > (0 if self._conditions.computes_on_cpu else 1):
                return True
            time.sleep(_TICK)
        return False

    def _diagnose_hang(self) -> Fault:
        name, (tree, *nodes) = self._running.command.name, self._trees()
        if self._compile.is_compiling:
            minutes = compiling.LIMIT_SECONDS / 60
            return self._interference(f"{name} compiled kernels for over {minutes:g} minutes. {_COMPILE_FIX}")
        frozen = [title for processes in (tree, *nodes) for title in processes.frozen()]
        self.stacks = tree.stacks(*nodes)
        summary = self._describe_hang()
        if frozen:
            return self._interference(f"{summary}, because a signal from outside stopped {', '.join(frozen)}")
        # Where py-spy may not look, the stacks of the aborted processes are the first that can be read.
        was_computing = self._conditions.computes_on_cpu and computing_threads(self.stacks)
        if self._has_computed_too_long or (was_computing and self._may_be_computing()):
            return self._interference(
                f"{name} gave no token in time, but it was still computing; raise --vllm-hang-timeout"
            )
        if self._stall is not None and not self._stall.counts_tokens:
            return self._interference(
                f"a request took over {self._conditions.hang_seconds:g} s, and without token counters in "
                f"/metrics a hang looks like a long generation; {self._signs.counters_advice}, "
                "or raise --vllm-hang-timeout"
            )
        return Fault(FaultKind.HANG, summary, self.phase, log=self._running.log)

    def _describe_hang(self) -> str:
        name = self._running.command.name
        if self.phase == "start":
            return (
                f"{name} was not serving after {self._conditions.start_seconds:g} s without progress; "
                f"it was {self._start.step} (--vllm-start-timeout)"
            )
        return f"{name} hung: no token for {self._conditions.hang_seconds:g} s with a request pending"

    def _interference(self, summary: str) -> Fault:
        return Fault(FaultKind.INTERFERENCE, summary, self.phase, log=self._running.log)
