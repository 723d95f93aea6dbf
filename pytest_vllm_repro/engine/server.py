"""One running program: waiting for it, talking to it, and proving that it still generates."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import httpx

from pytest_vllm_repro.engine.client import Client
from pytest_vllm_repro.engine.death import BROKEN_SERVER_SECONDS, broken_server
from pytest_vllm_repro.engine.program import Program
from pytest_vllm_repro.engine.stall import StallWatch
from pytest_vllm_repro.engine.values import watched
from pytest_vllm_repro.engine.vllm_signs import Progress
from pytest_vllm_repro.engine.watch import Watch
from pytest_vllm_repro.hardware.leases.lease import Lease
from pytest_vllm_repro.process.launcher import Running
from pytest_vllm_repro.process.tree import TICK
from pytest_vllm_repro.scenario.scenario import Check
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind, FirstFault, mute_fault

_NOTICE_DEATH_SECONDS = 1.0


class Server:
    def __init__(
        self,
        program: Program,
        running: Running,
        lease: Lease,
        client: Client,
        watch: Watch,
        first_fault: FirstFault,
    ) -> None:
        self.program = program
        self.running = running
        self.lease = lease
        self.client = client
        self.watch = watch
        self.has_served = False
        self.stopped = False
        self.follows: Sequence[str] = ()
        """The trial's engines that had served by the time this one was launched."""
        self.replaces: Sequence[str] = ()
        """Those of them that had been stopped."""
        self.checks: list[Check] = []
        self.probe: Callable[[], futures.Future[httpx.Response]]
        self.probe = lambda: client.start_post(probe=True, **program.probes()[0])
        """Asks for a token. An engine that may not be asked directly gets another way."""
        self._first_fault = first_fault

    def post(self, path: str, **httpx_kwargs: Any) -> httpx.Response:
        if self.stopped:
            raise BadInput("this engine was stopped; start another with vllm_serve")
        self.raise_any_fault()
        return self._await(self.client.start_post(path, **httpx_kwargs))

    def for_test(self, reply: httpx.Response) -> httpx.Response:
        """Return the reply as a test gets it. Where its values may be untrue, it tells when they are read."""
        return watched(reply) if self.lease.devices[0].simulated else reply

    @contextmanager
    def checking(self, name: str, **options: Any) -> Iterator[None]:
        """Note a check, so that a replay makes it too."""
        check = Check(1, name, options, self.running.command.name, time.monotonic())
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

    def _await(self, pending: futures.Future[httpx.Response]) -> httpx.Response:
        while not futures.wait([pending], TICK).done:
            self.raise_any_fault()
        error = pending.exception()
        if error is not None and not isinstance(error, httpx.TimeoutException):
            # A connection breaks a moment before the death behind it can be seen.
            self._notice_death(_NOTICE_DEATH_SECONDS)
        elif error is None and pending.result().is_server_error:
            self._notice_death(0)
        self.raise_any_fault()
        return pending.result()

    def _notice_death(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.watch.look()
        while self._first_fault.fault is None and time.monotonic() < deadline:
            time.sleep(TICK)

    def raise_any_fault(self) -> None:
        if fault := self._first_fault.fault:
            raise EngineFault(fault)

    def _give_up(self, fault: Fault) -> NoReturn:
        self._first_fault.record(lambda: fault)
        raise EngineFault(self._first_fault.fault or fault)

    def wait_until_serving(self, hang_deadline: float) -> None:
        if self.program.health_path is None:
            self.watch.begin_serving(None)
            return
        broken_since = None
        while True:
            self.raise_any_fault()
            self.watch.show_progress()
            status = self._health(self.program.health_path)
            if status == 200:
                break
            broken_since = (broken_since or time.monotonic()) if status == 500 else None
            if broken_since and time.monotonic() - broken_since > BROKEN_SERVER_SECONDS:
                self._give_up(broken_server(self.running.log))
            time.sleep(TICK)
        if not self.running.tree.listens_on(self.client.port):
            self._notice_death(_NOTICE_DEATH_SECONDS)
            summary = f"another program took port {self.client.port} from the engine; run the test again"
            self._give_up(Fault(FaultKind.INTERFERENCE, summary, "start", log=self.running.log))
        self.has_served = True
        self.watch.death.healthy_until = self.running.log.stat().st_size
        self.watch.begin_serving(
            StallWatch(
                self.client.port,
                hang_deadline,
                pending_since=self.client.pending_since,
                read_progress=self._read_progress,
                start_probe=self.probe,
            )
        )

    def _read_progress(self, timeout: float) -> Progress | None:
        try:
            return self.program.read_progress(self.client, timeout)
        except httpx.HTTPError as error:
            raise ConnectionError from error

    def _health(self, path: str) -> int | None:
        try:
            return self.client.get(path, timeout=1).status_code
        except httpx.HTTPError:
            return None

    def prove_alive(self) -> None:
        """Raise EngineFault unless the engine generates now."""
        self.watch.look()
        self.raise_any_fault()
        if self.stopped or not self.has_served:
            return
        log_size = self.running.log.stat().st_size
        try:
            reply = self._await(self.probe())
            for other in self.program.probes()[1:]:
                if reply.is_client_error:
                    answer = self._await(self.client.start_post(probe=True, **other))
                    if lack := self.program.lacks(answer):
                        self._give_up(Fault(FaultKind.INTERFERENCE, lack, log=self.running.log))
                    reply = reply if answer.is_client_error else answer
            refusal = None if self.program.shows_life(reply) else f"{reply.status_code} {reply.text[:300]}"
        except httpx.HTTPError as error:
            refusal = repr(error)
        self._notice_death(_NOTICE_DEATH_SECONDS if refusal else 0)
        self.raise_any_fault()
        if refusal:
            self._give_up(mute_fault(self.running.command.name, refusal, self.running.log))
        self.watch.death.healthy_until = log_size

    def shut_down(self) -> None:
        self.stopped = True
        self.watch.end()
        self.running.tree.stop()
        self.client.close()
