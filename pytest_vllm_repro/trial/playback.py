"""The one interpreter of a scenario, for reduce, hunt and `repro.sh`. It needs only Python.

Its callers differ in how they launch an engine and measure memory, and in which replies fail their test.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from pytest_vllm_repro.checks.garbage import require_no_garbage
from pytest_vllm_repro.engine.serving import WatchedServer
from pytest_vllm_repro.guest.replay.player import Reply, Step, play
from pytest_vllm_repro.guest.replay.promises import require_promises
from pytest_vllm_repro.verdict.faults import Fault, FaultKind, http_fault

S = TypeVar("S", bound=WatchedServer)
Perform = Callable[[Step], Reply | None]


class BadReply(Exception):
    """The reply on which a step has failed."""

    def __init__(self, step: Step, reply: Reply) -> None:
        self.path, self.reply = step["path"], reply
        self.fault = Fault(FaultKind.BODY, f"{self.path} closed the connection without a reply")
        if reply.status:
            self.fault = http_fault(self.path, reply.status, reply.text, in_stream=reply.in_stream)
        super().__init__(self.fault.summary)


def send_step(server: WatchedServer, step: Step, is_failure: Callable[[Step, Reply], bool]) -> Reply:
    """Send a request and make its checks. Raise BadReply, or whatever a test's body would meet."""
    reply = server.send(step)
    if is_failure(step, reply):
        raise BadReply(step, reply)
    if reply.status == 200 and step.get("checks_garbage"):
        require_no_garbage(reply.text.encode())
    if reply.status == 200 and step.get("checks_promises"):
        require_promises(step["path"], step["body"], reply.text.encode())
    return reply


def start_in_order(
    starts: Mapping[str, Any], steps: list[Step], launch: Callable[[str], S], perform: Perform
) -> Iterator[S]:
    """Launch each engine as the test did. First, those that it replaces get their `steps` and stop."""
    started: dict[str, S] = {}
    for name, start in starts.items():
        for earlier in start["follows"]:
            started[earlier].wait_until_ready()
        for replaced in (started[earlier] for earlier in start["replaces"] if not started[earlier].stopped):
            count = max(
                (at + 1 for at, step in enumerate(steps) if step["engine"] == replaced.name), default=0
            )
            due, steps[:] = steps[:count], steps[count:]
            play(due, perform)
            replaced.prove_alive()
            replaced.shut_down()
        started[name] = launch(name)
        yield started[name]


def play_scenario(scenario: Mapping[str, Any], launch: Callable[[str], S], perform: Perform) -> None:
    """Start the engines of a scenario, which is given as JSON data, and perform its steps."""
    steps = list(scenario["steps"])
    for server in [*start_in_order(scenario["starts"], steps, launch, perform)]:
        server.wait_until_ready()
    play(steps, perform)
