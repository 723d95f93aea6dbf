"""One build's start of the deployment: whether it serves, and with what capacity."""

from dataclasses import asdict, dataclass, field
from typing import Any

from pytest_vllm_repro.engine.model_checks import UnknownModel
from pytest_vllm_repro.logs.capacity import LOADING, Capacity, read_capacity
from pytest_vllm_repro.qualify.defaults import CONTEXT, defaults_in
from pytest_vllm_repro.qualify.probes import served_models
from pytest_vllm_repro.qualify.side import Side
from pytest_vllm_repro.verdict.faults import Fault
from pytest_vllm_repro.verdict.judge import Verdict


@dataclass(frozen=True)
class Start:
    serves: bool | None = None
    """Whether it served, or None if the start shows nothing about vLLM, as after a gap in the simulation."""
    error: str | None = None
    fault: Fault | None = None
    capacity: Capacity = field(default_factory=Capacity)
    defaults: dict[str, str] = field(default_factory=dict)
    is_marginal: bool = False
    """Whether the simulation's error in memory could turn `serves` around."""

    def capacity_json(self) -> dict[str, Any]:
        return asdict(self.capacity) | {"marginal": self.is_marginal, "error": self.error}


def start(side: Side, check: str, error_gib: float | None) -> Start:
    """Start the side's engine as a check. `error_gib` is the simulation's error, and None on real devices."""
    stated: dict[str, str] = {}
    refusals: list[UnknownModel] = []

    def serve() -> None:
        try:
            models = served_models(side.contender.engine())
        except UnknownModel as refusal:
            refusals.append(refusal)
            raise
        # The API states the context too, and its wording does not change as the log's may.
        if models and (context := models[0].get("max_model_len")):
            stated[CONTEXT] = str(context)

    judged, engines = side.check(check, serve), side.contender.engines
    log = engines.servers[-1].running.log.read_text("utf-8", "replace") if engines.servers else ""
    capacity = read_capacity(log)
    if judged.verdict is Verdict.CLEAN:
        is_marginal = _is_within(_spare_gib(capacity), error_gib)
        return Start(True, None, None, capacity, defaults_in(log) | stated, is_marginal)
    if not side.covers.every_call:
        return Start(None, judged.reason, judged.fault)
    # The judge takes a lack of memory for the host's trouble, but here it is the answer.
    is_alone = engines.launcher.simulation is not None  # On a real card, another program may hold memory.
    does_not_fit = capacity.out_of_memory and (is_alone or capacity.out_of_memory != "start")
    if not (judged.is_fair or does_not_fit or refusals):
        return Start(None, judged.reason, judged.fault)
    error = str(judged.fault.cause) if does_not_fit and judged.fault and judged.fault.cause else judged.reason
    # Weights that do not fit by themselves lack the whole KV cache too.
    lacking_gib = None if capacity.out_of_memory == LOADING else capacity.lacking_gib
    return Start(False, error, judged.fault, capacity, {}, _is_within(lacking_gib, error_gib))


def _spare_gib(capacity: Capacity) -> float | None:
    """Return the KV cache beyond the one request of full length without which vLLM does not start."""
    if capacity.kv_cache_gib is None or not capacity.max_concurrency:
        return None
    return capacity.kv_cache_gib * (1 - 1 / capacity.max_concurrency)


def _is_within(distance_gib: float | None, error_gib: float | None) -> bool:
    return distance_gib is not None and error_gib is not None and distance_gib <= error_gib
