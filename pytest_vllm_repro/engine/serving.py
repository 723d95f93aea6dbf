"""Waits for a started program, and proves that it still lives, in pytest and in `repro.sh` alike."""

import http.client
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import closing, suppress
from functools import partial
from typing import NoReturn, TypeVar

from pytest_vllm_repro.engine.death import BROKEN_SERVER_SECONDS, broken_server
from pytest_vllm_repro.engine.script_watch import ScriptWatch
from pytest_vllm_repro.engine.signs import Signs
from pytest_vllm_repro.engine.stall import StallWatch
from pytest_vllm_repro.engine.watch import Conditions, Watch
from pytest_vllm_repro.engine.watched import Started, Workers
from pytest_vllm_repro.guest.replay.player import Address, Reply, Step, in_thread
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind, FirstFault, mute_fault

T = TypeVar("T")

TICK = 0.05
NOTICE_DEATH_SECONDS = 1.0
"""A connection breaks up to this long before the death behind it can be seen."""


class WatchedServer:
    """A program under watch. A subclass says how its requests are sent, and which of them are pending."""

    def __init__(
        self,
        signs: Signs,
        running: Started,
        address: Address,
        cluster: Workers,
        first_fault: FirstFault,
        conditions: Conditions,
    ) -> None:
        self.signs, self.running, self.address, self.name = signs, running, address, running.command.name
        self._first_fault, self._conditions = first_fault, conditions
        watch_type = ScriptWatch if signs.runs_to_an_end else Watch
        self.watch = watch_type(signs, running, cluster, first_fault, conditions)
        self.has_served = self.stopped = False
        self.probes: list[Callable[[], Reply]] = [partial(self._exchange, step) for step in signs.probes()]
        """Each asks for proof of life. A pair's sides may not be asked directly, and get another way."""

    def _exchange(self, step: Step) -> Reply:
        """Send one request and return its reply. A step without a number is a probe."""
        raise NotImplementedError

    def _pending_since(self) -> float | None:
        raise NotImplementedError

    def _require_own_port(self) -> None:
        """Give up if it is another program that answers."""

    def wait_until_ready(self) -> None:
        """Return once it serves, or has ended well if it is meant to end. Otherwise raise EngineFault."""
        if self.has_served:
            return
        if self.signs.runs_to_an_end:
            self.watch.wait_until_ended()
            self.has_served = True
            self.shut_down()
        elif self.signs.health_path is None:
            self.watch.begin_serving(None)
        else:
            self._wait_until_healthy(self.signs.health_path)
            self._require_own_port()
            self.has_served = True
            self.watch.death.healthy_until = self.running.log.stat().st_size
            self.watch.begin_serving(
                StallWatch(
                    self.address.port,
                    self._conditions.hang_seconds,
                    pending_since=self._pending_since,
                    read_progress=lambda timeout: self.signs.read_progress(
                        lambda path: self._get(path, timeout).text
                    ),
                    start_probe=lambda: [*map(in_thread, self.probes[:1])],
                )
            )

    def _wait_until_healthy(self, path: str) -> None:
        broken_since = None
        while True:
            self.raise_any_fault()
            self.watch.show_progress()
            status = None
            with suppress(OSError):
                status = self._get(path, 1).status
            if status == 200:
                return
            broken_since = (broken_since or time.monotonic()) if status == 500 else None
            if broken_since and time.monotonic() - broken_since > BROKEN_SERVER_SECONDS:
                self._give_up(broken_server(self.running.log))
            time.sleep(TICK)

    def send(self, step: Step) -> Reply:
        """Return the reply to a recorded request. Raise EngineFault if an engine dies or hangs meanwhile."""
        reply = self._wait_for(in_thread(self._exchange, step)).result()
        if reply.status is None and step.get("leaves_after") is None:
            self._notice_death(NOTICE_DEATH_SECONDS)
        elif (reply.status or 0) >= 500:
            self._notice_death(0)
        self.raise_any_fault()
        return reply

    def prove_alive(self) -> None:
        """Raise EngineFault unless the engine generates now."""
        self.watch.look()
        self.raise_any_fault()
        if self.stopped or not self.has_served:
            return
        log_size, refusal = self.running.log.stat().st_size, self._refusal_of_probes()
        self._notice_death(NOTICE_DEATH_SECONDS if refusal or not self.probes else 0)
        self.raise_any_fault()
        if refusal:
            self._give_up(mute_fault(self.name, str(refusal), self.running.log))
        if self.probes:
            self.watch.death.healthy_until = log_size

    def _refusal_of_probes(self) -> Reply | None:
        refusals: list[Reply] = []
        for probe in self.probes:
            reply = self._wait_for(in_thread(probe)).result()
            if lack := self.signs.lacks(reply):
                self._give_up(Fault(FaultKind.INTERFERENCE, lack, log=self.running.log))
            if not reply.is_refusal:
                return None if self.signs.shows_life(reply) else reply
            refusals.append(reply)
        return next(iter(refusals), None)

    def raise_any_fault(self) -> None:
        if fault := self._first_fault.fault:
            raise EngineFault(fault)

    def shut_down(self) -> None:
        self.stopped = True
        self.watch.end()
        self.running.tree.stop()

    def _wait_for(self, pending: futures.Future[T]) -> futures.Future[T]:
        while not futures.wait([pending], TICK).done:
            self.raise_any_fault()
        return pending

    def _notice_death(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.watch.look()
        while self._first_fault.fault is None and time.monotonic() < deadline:
            time.sleep(TICK)

    def _give_up(self, fault: Fault) -> NoReturn:
        self._first_fault.record(lambda: fault)
        raise EngineFault(self._first_fault.fault or fault)

    def _get(self, path: str, timeout: float) -> Reply:
        """Ask the engine's own port, so that nothing is recorded. Raise OSError if it does not answer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.address.port, timeout=timeout)
        with closing(connection):
            try:
                connection.request("GET", path, headers=dict(self.address.headers))
                reply = connection.getresponse()
                return Reply(reply.status, reply.read().decode(errors="replace"))
            except http.client.HTTPException as error:
                raise ConnectionError from error
