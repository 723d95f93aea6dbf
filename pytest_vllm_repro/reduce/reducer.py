"""Shrinks a scenario while a bug still shows. Of engines it knows only: try this, get a verdict."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from pytest_vllm_repro.guest.replay.player import EVIDENCE
from pytest_vllm_repro.models import GeneratedModel, like
from pytest_vllm_repro.records.record import Record
from pytest_vllm_repro.reduce.parts import (
    Part,
    fields_of,
    requests_of,
    settings_of,
    timing_of,
    with_launch,
    without,
)
from pytest_vllm_repro.scenario.scenario import Scenario
from pytest_vllm_repro.scenario.sizes import DEVICE_SIZES, generated_model_for, size_of
from pytest_vllm_repro.support.errors import ReproError
from pytest_vllm_repro.support.output import say
from pytest_vllm_repro.support.text import one_line

REAL_MODEL = "the real model"


@dataclass(frozen=True)
class Necessity:
    """What happened to the smallest scenario without one more thing. No outcome: that was never tried."""

    setting: str
    outcome: Record | None
    is_setting: bool = False
    """Whether it belongs to the launch, and not to the model or the requests."""

    @property
    def necessary(self) -> bool:
        return self.outcome is not None and self.outcome["verdict"] in ("clean", "failed")


class Reducer:
    """`attempt` gets a candidate and a few words on what changed. If it raises, `best` still stands."""

    def __init__(
        self, scenario: Scenario, attempt: Callable[[Scenario, str], Record], architecture: str | None
    ) -> None:
        self.best = scenario
        self._attempt = attempt
        self._architecture = architecture
        self._known: dict[str, Record] = {}

    def shrink(self) -> None:
        """Shrink until no single change is left to make: what one part needed may have left with another."""
        before = None
        while before != self.best:
            before = self.best
            for change, candidate in self._with_generated_models().items():
                if self._adopt_if_reproduced(candidate, change):
                    break
            self._drop(requests_of(self.best))
            self._drop(timing_of(self.best))
            # Plain options are seldom the trigger, so they often go in one run.
            self._drop([part for part in settings_of(self.best) if not self._turns_on_a_feature(part)])
            self._drop([part for part in settings_of(self.best) if self._turns_on_a_feature(part)])
            self._lower_sizes()
            self._drop(fields_of(self.best))

    def findings(self) -> list[Necessity]:
        parts = settings_of(self.best) + requests_of(self.best) + timing_of(self.best) + fields_of(self.best)
        smaller = {str(part): without(self.best, [part]) for part in parts}
        if candidates := self._with_generated_models():
            smaller[REAL_MODEL] = next(iter(candidates.values()))
        settings = [*map(str, settings_of(self.best))]
        return [
            Necessity(name, self._known.get(repr(scenario)), name in settings)
            for name, scenario in smaller.items()
        ]

    def _turns_on_a_feature(self, part: Part) -> bool:
        if part.kind == "flag":
            return part.name in DEVICE_SIZES or isinstance(self.best.launch.flags[part.name], dict)
        return part.kind != "argument" or "{" in part.name

    def _with_generated_models(self) -> dict[str, Scenario]:
        """Return the scenario with each generated model, the closest to the real one first."""
        launch = self.best.launch
        if not isinstance(launch.model, str):
            if not (launch.model.is_full_size and (miniature := self._miniature)):
                return {}
            # A miniature would be eager. Whether the bug needs the compiler is then a flag like any other.
            flags = {"enforce_eager": False, **launch.flags}
            return {
                "with a miniature of the model": with_launch(self.best, model=miniature),
                "with a compiled miniature": with_launch(self.best, model=miniature, flags=flags),
            }
        folder = f"{launch.model.removeprefix(f'{EVIDENCE}/')}/"
        files = {name: content for name, content in self.best.files.items() if not name.startswith(folder)}
        choices = {
            "with a miniature of the model": self._miniature,
            "with a generated model": generated_model_for(self._architecture, launch.flags),
        }
        bare = replace(self.best, files=files)
        return {change: with_launch(bare, model=model) for change, model in choices.items() if model}

    @cached_property
    def _miniature(self) -> GeneratedModel | None:
        model = self.best.launch.model
        copied = self.best.files.get(f"{str(model).removeprefix(f'{EVIDENCE}/')}/config.json")
        try:
            if isinstance(model, GeneratedModel):
                return like(model.config)
            return like(json.loads(copied) if copied else model)
        except (ReproError, ValueError) as error:
            say(one_line(f"No miniature of the model: {error}"))
            return None

    def _drop(self, parts: list[Part]) -> None:
        """Drop all the parts at once if possible, and otherwise each half in turn."""
        if not parts or self._adopt_if_reproduced(without(self.best, parts), f"without {_names(parts)}"):
            return
        if len(parts) > 1:
            self._drop(parts[: len(parts) // 2])
            self._drop(parts[len(parts) // 2 :])

    def _lower_sizes(self) -> None:
        for name in (*DEVICE_SIZES, "decode_context_parallel_size"):
            current = size_of(self.best.launch.flags, name)
            for size in (size for size in range(2, current) if size == 2 or current % size == 0):
                smaller = with_launch(self.best, flags={**self.best.launch.flags, name: size})
                if self._adopt_if_reproduced(smaller, f"with {Part('flag', name)} {size}"):
                    break

    def _adopt_if_reproduced(self, candidate: Scenario, change: str) -> bool:
        key = repr(candidate)
        if key not in self._known:
            self._known[key] = self._attempt(candidate, change)
        if self._known[key]["verdict"] != "reproduced":
            return False
        self.best = candidate
        return True


def _names(parts: list[Part]) -> str:
    shown = ", ".join(map(str, parts[:3]))
    return shown if len(parts) <= 3 else f"{shown} and {len(parts) - 3} more"


def what_was_dropped(original: Scenario, reduced: Scenario) -> list[str]:
    requests, fields = requests_of(original), fields_of(original)
    left = {*settings_of(reduced), *requests_of(reduced), *fields_of(reduced)}
    # The fields of a dropped request went with it.
    fields = [part for part in fields if Part("request", request=part.request) in left]
    gone = [part for part in requests if part not in left]
    dropped = [f"{len(gone)} of {len(requests)} requests"] if gone else []
    dropped += [str(part) for part in settings_of(original) + fields if part not in left]
    dropped += [
        f"{Part('flag', name)} {original.launch.flags[name]} (now {value})"
        for name, value in reduced.launch.flags.items()
        if value != original.launch.flags[name]
    ]
    return dropped + ([REAL_MODEL] if reduced.launch.model != original.launch.model else [])
