"""How far the simulator's figures are from those that vLLM printed on real cards."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

import msgspec

REPLAYS_FILE = Path(__file__).with_name("replays.json")


class Figures(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one start printed. A figure that it did not state is None."""

    outcome: str
    weights_gib: float | None = None
    kv_cache_gib: float | None = None
    kv_cache_tokens: int | None = None
    graph_gib: float | None = None
    attention_backend: str | None = None


class Replay(msgspec.Struct, frozen=True):
    """One launch, on its real card and on the simulated one."""

    real: Figures
    simulated: Figures

    @property
    def weights_error(self) -> float | None:
        return _error(self.real.weights_gib, self.simulated.weights_gib)

    @property
    def kv_error(self) -> float | None:
        """Tokens come first, since vLLM prints them with more digits."""
        if self.real.kv_cache_tokens:
            return _error(self.real.kv_cache_tokens, self.simulated.kv_cache_tokens)
        return _error(self.real.kv_cache_gib, self.simulated.kv_cache_gib)


@dataclass(frozen=True)
class MeasuredError:
    """Errors are fractions of the real figure, without their sign."""

    launches: int
    weights: float
    """The worst."""
    kv_mean: float
    kv_worst: float
    kv_worst_gib: float


def read_replays() -> dict[str, Replay]:
    """Return what `make accuracy` stored, by the launch's name."""
    return msgspec.json.decode(REPLAYS_FILE.read_bytes(), type=dict[str, Replay])


@cache
def measured_error() -> MeasuredError:
    return error_of(read_replays().values())


def error_of(replays: Iterable[Replay]) -> MeasuredError:
    weights, kv, kv_gib = [0.0], [], []
    for replay in replays:
        weights.append(abs(replay.weights_error or 0))
        if (error := replay.kv_error) is not None:
            kv.append(abs(error))
            kv_gib.append(abs(error) / (1 + error) * (replay.simulated.kv_cache_gib or 0))
    return MeasuredError(len(kv), max(weights), fmean(kv), max(kv), max(kv_gib))


def _error(real: float | None, simulated: float | None) -> float | None:
    return simulated / real - 1 if real and simulated else None
