"""Compares the speed of two engines in alternating runs, so that the host's moods fall on both."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise

import httpx

from pytest_vllm_repro.checks.load import Load
from pytest_vllm_repro.checks.replies import Difference
from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.verdict.faults import EngineFault

THROUGHPUT, FIRST_TOKEN, BETWEEN_TOKENS = "throughput", "time to first token", "time between tokens"
_FEWEST_ROUNDS = 4
_OVERTIME = 3  # While the throughput looks worse than the limit, it is too early to give up.
# One-sided 99.75%. The rounds are looked at again and again, and each look is a chance to be fooled.
_DEVIATIONS = 2.8


@dataclass(frozen=True)
class Run:
    tokens_per_second: float
    seconds: dict[str, list[float]]
    """The times of each request, or each token, by the name of the measure."""

    def cost(self, measure: str) -> float:
        return (
            1 / self.tokens_per_second if measure == THROUGHPUT else statistics.fmean(self.seconds[measure])
        )


@dataclass(frozen=True)
class SpeedChange:
    """Losses are shares of the reference's speed: 0.2 is a fifth slower, and -0.2 a fifth faster."""

    measure: str
    reference: dict[str, float]
    candidate: dict[str, float]
    """Percentiles, in tokens a second or in seconds."""
    loss: float
    least_loss: float
    most_loss: float

    def exceeds(self, limit: float) -> bool:
        """Two starts of one build differ a little too, so it is not enough to be above zero."""
        return self.loss > limit and self.least_loss > limit / 2

    def may_exceed(self, limit: float) -> bool:
        return self.loss > limit and self.least_loss > 0

    def stays_near(self, limit: float) -> bool:
        return self.loss <= limit and self.most_loss < 1.5 * limit

    def as_difference(self, rounds: int) -> Difference:
        detail = f"between {self.least_loss:.0%} and {self.most_loss:.0%}, from {rounds} runs of each in turn"
        return Difference("speed", f"it is {self.loss:.0%} slower in {self.measure}", detail)


@dataclass(frozen=True)
class SpeedComparison:
    rounds: int
    changes: list[SpeedChange]
    """Throughput comes first."""


def compare_speed(
    reference: Callable[[], Engine],
    candidate: Callable[[], Engine],
    load: Load,
    *,
    limit: float,
    seconds: float,
    embeds: bool = False,
    measures: Sequence[str] = (THROUGHPUT, FIRST_TOKEN, BETWEEN_TOKENS),
) -> SpeedComparison:
    """Go on until the noise is small enough to decide, or the runs have taken `seconds`.

    The first two give a serving engine, and may have to start it again.
    """
    runs: tuple[list[Run], list[Run]] = ([], [])
    warmed: list[Engine] = []
    spent = 0.0
    while True:
        rounds = len(runs[0]) + 1
        for side in (1, 0) if rounds % 2 else (0, 1):
            with nullcontext() if side else _blaming_the_reference():
                if (engine := (reference, candidate)[side]()) not in warmed:
                    warmed.append(engine)
                    _run(engine, load, embeds)
                began = time.monotonic()
                # New prompts, or the prefix cache would answer.
                runs[side].append(_run(engine, replace(load, seed=load.seed + rounds), embeds))
                spent += time.monotonic() - began
        if rounds >= _FEWEST_ROUNDS:
            timed = [
                measure for measure in measures if measure == THROUGHPUT or _have(measure, runs[0] + runs[1])
            ]
            changes = [speed_change(measure, *runs) for measure in timed]
            is_decided = changes[0].exceeds(limit) or all(change.stays_near(limit) for change in changes)
            if is_decided or spent > seconds * (_OVERTIME if changes[0].loss > limit else 1):
                return SpeedComparison(rounds, changes)


@contextmanager
def _blaming_the_reference() -> Iterator[None]:
    try:
        yield
    except (EngineFault, httpx.HTTPError) as error:
        raise Blocked(f"the reference build did not get through the load: {error}") from None


def _have(measure: str, runs: list[Run]) -> bool:
    return all(run.seconds[measure] for run in runs)


def speed_change(measure: str, reference: Sequence[Run], candidate: Sequence[Run]) -> SpeedChange:
    """Return the change in one measure, from a paired t-test on the logarithms."""
    pairs = zip(reference, candidate, strict=True)
    ratios = [math.log(new.cost(measure) / old.cost(measure)) for old, new in pairs]
    mean, freedom = statistics.fmean(ratios), len(ratios) - 1
    # This is within 3% of Student's quantile from 3 degrees of freedom on.
    quantile = math.sqrt(freedom * math.expm1(_DEVIATIONS**2 * (freedom - 1.5) / (freedom - 1) ** 2))
    noise = quantile * statistics.stdev(ratios) / math.sqrt(len(ratios))
    losses = (-math.expm1(-ratio) for ratio in (mean, mean - noise, mean + noise))
    return SpeedChange(measure, _percentiles(measure, reference), _percentiles(measure, candidate), *losses)


def _percentiles(measure: str, runs: Sequence[Run]) -> dict[str, float]:
    if measure == THROUGHPUT:
        return {"p50": statistics.median(run.tokens_per_second for run in runs)}
    cuts = statistics.quantiles(
        [value for run in runs for value in run.seconds[measure]], n=100, method="inclusive"
    )
    return {f"p{percent}": cuts[percent - 1] for percent in (50, 90, 99)}


def _run(engine: Engine, load: Load, embeds: bool) -> Run:
    began = time.monotonic()

    def request(arrival: tuple[float, list[int]]) -> list[float]:
        """When it left, and when each token came."""
        time.sleep(max(0.0, began + arrival[0] - time.monotonic()))
        times = [time.monotonic()]

        def read(reply: httpx.Response) -> httpx.Response:
            lines = []
            for line in reply.iter_lines():
                lines.append(line)
                times.extend([time.monotonic()] if line.startswith("data: {") else [])
            status = 500 if any('{"error":' in line for line in lines) else 200
            status = status if reply.is_success else reply.status_code
            return httpx.Response(status, text="\n".join(lines), request=reply.request)

        body = {"prompt": arrival[1], "max_tokens": load.output_tokens, "ignore_eos": True, "temperature": 0}
        if embeds:
            engine.embed(arrival[1]).raise_for_status()
        else:
            body |= {"model": engine.model, "stream": True}
            engine.post("/v1/completions", json=body, read=read).raise_for_status()
        return times

    pool = ThreadPoolExecutor(load.count)
    try:
        requests = list(pool.map(request, load.schedule()))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, they end with the engine.
    tokens = load.count * (load.input_tokens if embeds else load.output_tokens)
    waits = [[later - earlier for earlier, later in pairwise(times)] for times in requests]
    gaps = [gap for pauses in waits for gap in pauses[1:]]
    seconds = {FIRST_TOKEN: [pauses[0] for pauses in waits if pauses], BETWEEN_TOKENS: gaps}
    return Run(tokens / (time.monotonic() - began), seconds)
