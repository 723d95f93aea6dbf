"""Open-loop load: requests leave on schedule, however many are still unanswered."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

import httpx

from pytest_vllm_repro.guest.replay.endpoint import Endpoint
from pytest_vllm_repro.guest.replay.rules import arrivals
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.verdict.faults import EngineFault


@dataclass(frozen=True)
class LoadReport:
    finished: int
    output_tokens: int
    seconds: float
    most_in_flight: int


@dataclass(frozen=True, kw_only=True)
class Load:
    """`count` completions that arrive at random, `rate` a second on average; `math.inf` sends all at once."""

    rate: float
    count: int
    input_tokens: int
    output_tokens: int
    seed: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.rate, bool) or not isinstance(self.rate, int | float) or not self.rate > 0:
            raise BadInput(f"Load(rate={self.rate!r}): give requests per second, above 0")
        for name in ("count", "input_tokens", "output_tokens"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise BadInput(f"Load({name}={value!r}): give a whole number, at least 1")

    def schedule(self) -> Iterator[tuple[float, list[int]]]:
        """Yield each request's seconds from the start, and its prompt. One seed gives one schedule."""
        return arrivals(self.rate, self.count, self.input_tokens, self.seed)

    def run(self, target: Endpoint) -> LoadReport:
        """Return when all are answered. Raise at the first fault or error reply, saying how far it got."""
        flight = _Flight(target, self)
        started = time.monotonic()
        for at, prompt in self.schedule():
            if flight.over.wait(max(0.0, started + at - time.monotonic())):
                break
            flight.send(prompt)
        flight.over.wait()
        if flight.error is not None:
            progress = f"{flight.finished} of {self.count} requests had finished, {flight.sent} were sent"
            raise _with_progress(flight.error, progress) from None
        return LoadReport(flight.finished, flight.tokens, time.monotonic() - started, flight.most_in_flight)


class _Flight:
    """The counts stand still from the first error on."""

    def __init__(self, target: Endpoint, load: Load) -> None:
        self._target = target
        self._load = load
        self._lock = threading.Lock()
        self.over = threading.Event()
        self.error: BaseException | None = None
        self.sent = self.finished = self.tokens = self.most_in_flight = 0

    def send(self, prompt: list[int]) -> None:
        with self._lock:
            if self.error is not None:
                return
            self.sent += 1
            self.most_in_flight = max(self.most_in_flight, self.sent - self.finished)
        threading.Thread(target=self._request, args=[prompt], name="vllm-load", daemon=True).start()

    def _request(self, prompt: list[int]) -> None:
        try:
            reply = self._target.complete(
                prompt, max_tokens=self._load.output_tokens, ignore_eos=True, temperature=0
            )
            if not reply.is_success:
                message = f"a request got {reply.status_code}: {reply.text[:300]}"
                raise httpx.HTTPStatusError(message, request=reply.request, response=reply)
            tokens = reply.json()["usage"]["completion_tokens"]
        except BaseException as error:
            with self._lock:
                self.error = self.error or error
                self.over.set()
            return
        with self._lock:
            if self.error is None:
                self.finished += 1
                self.tokens += tokens
            if self.finished == self._load.count:
                self.over.set()


def _with_progress(error: BaseException, progress: str) -> BaseException:
    if isinstance(error, EngineFault):
        return EngineFault(replace(error.fault, summary=f"{error.fault.summary} ({progress})"))
    if isinstance(error, httpx.HTTPStatusError):
        return httpx.HTTPStatusError(f"{error} ({progress})", request=error.request, response=error.response)
    error.add_note(progress)
    return error
