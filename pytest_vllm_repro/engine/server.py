"""One running program in pytest's process, whose requests are all recorded."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import httpx

from pytest_vllm_repro.engine.client import Client
from pytest_vllm_repro.engine.program import Program
from pytest_vllm_repro.engine.serving import NOTICE_DEATH_SECONDS, WatchedServer
from pytest_vllm_repro.engine.traffic.recording import PROBE_AGENT
from pytest_vllm_repro.engine.values import watched
from pytest_vllm_repro.engine.watch import Conditions
from pytest_vllm_repro.engine.watched import Workers
from pytest_vllm_repro.guest.replay.player import Address, Reply, Step, send
from pytest_vllm_repro.process.launcher import Launcher, Running
from pytest_vllm_repro.process.tree import TICK
from pytest_vllm_repro.scenario.launch import Deadlines
from pytest_vllm_repro.scenario.scenario import Check, Start
from pytest_vllm_repro.simulator.covers import covered_on
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.verdict.faults import Fault, FaultKind, FirstFault


class Server(WatchedServer):
    running: Running

    def __init__(
        self,
        program: Program,
        running: Running,
        port: int,
        cluster: Workers,
        first_fault: FirstFault,
        launcher: Launcher,
        deadlines: Deadlines,
    ) -> None:
        self.program, self.lease, self._folder = program, launcher.lease, launcher.folder
        self.client = Client(port, program.api_key(running.environment))
        self.start = Start(program.kind, program.settings())
        self.covers = covered_on(launcher.simulation.host if launcher.simulation else None)
        self.checks: list[Check] = []
        on_cpu = bool(launcher.simulation) or launcher.build.platform == "cpu"
        conditions = Conditions(deadlines.start, deadlines.hang, on_cpu, self.lease.trouble)
        address = Address(port, program.signs.model, self.client.headers)
        super().__init__(program.signs, running, address, cluster, first_fault, conditions)

    def post(self, path: str, **httpx_kwargs: Any) -> httpx.Response:
        if self.stopped:
            raise BadInput("this engine was stopped; start another with vllm_serve")
        self.raise_any_fault()
        pending = self._wait_for(self.client.start_post(path, **httpx_kwargs))
        error = pending.exception()
        if error is not None and not isinstance(error, httpx.TimeoutException):
            self._notice_death(NOTICE_DEATH_SECONDS)
        elif error is None and pending.result().is_server_error:
            self._notice_death(0)
        self.raise_any_fault()
        return pending.result()

    def for_test(self, reply: httpx.Response) -> httpx.Response:
        """Return the reply as a test gets it. Where its values may be untrue, it tells when they are read."""
        return reply if self.covers.values else watched(reply)

    @contextmanager
    def checking(self, name: str, **options: Any) -> Iterator[None]:
        """Note a check, so that a replay makes it too."""
        check = Check(1, name, options, self.name, time.monotonic())
        try:
            yield
        finally:
            self.checks.append(replace(check, ended=time.monotonic()))

    def await_pending(self, seconds: float) -> bool:
        """Wait for the requests that the engine owes a reply now, and say whether there were any."""
        owed, deadline = self.client.recording.pending().keys(), time.monotonic() + seconds
        while owed & self.client.recording.pending().keys():
            self.raise_any_fault()
            if time.monotonic() > deadline:
                summary = (
                    f"the engine was still at work on a request {seconds:g} s after the test's end; "
                    "wait for it in the test, or close its connection"
                )
                self._give_up(Fault(FaultKind.INTERFERENCE, summary, log=self.running.log))
            time.sleep(TICK)
        return bool(owed)

    def shut_down(self) -> None:
        super().shut_down()
        self.client.close()

    def _exchange(self, step: Step) -> Reply:
        if not step.get("number"):
            step = {**step, "headers": {**step.get("headers", {}), "user-agent": PROBE_AGENT}}
        return send(step, replace(self.address, port=self.client.public_ports[0]), self._folder)

    def _pending_since(self) -> float | None:
        return min(self.client.recording.pending().values(), default=None)

    def _require_own_port(self) -> None:
        if not self.running.tree.listens_on(self.client.port):
            self._notice_death(NOTICE_DEATH_SECONDS)
            summary = f"another program took port {self.client.port} from the engine; run the test again"
            self._give_up(Fault(FaultKind.INTERFERENCE, summary, "start", log=self.running.log))
