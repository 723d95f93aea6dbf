"""Takes a scenario with one engine apart."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pytest_vllm_repro.engine.programs import program_type
from pytest_vllm_repro.scenario.launch import BACKEND
from pytest_vllm_repro.scenario.scenario import FIRST_ENGINE, Request, Scenario, Step
from pytest_vllm_repro.scenario.sizes import DEVICE_SIZES, device_count
from pytest_vllm_repro.support.command_line import flag_of, split_options
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.trial.pair.pair import common_launch

# Without these a request is refused before it reaches the engine.
_ESSENTIAL_FIELDS = ("model", "prompt", "messages", "input")


class Part(NamedTuple):
    """One thing that can be left out."""

    kind: Literal["request", "field", "flag", "argument", "variable", "cluster", "timing"]
    name: str = ""
    request: int = 0

    def __str__(self) -> str:
        return {
            "request": f"request {self.request}",
            "field": f"{self.name} in request {self.request}",
            "flag": flag_of(self.name),
            "cluster": "the Ray cluster",
            "timing": "the requests' pauses and overlap",
        }.get(self.kind, self.name)


def reducible(scenario: Scenario) -> Scenario:
    """Return it with only the test's own requests, and with its config file and sizes as flags."""
    for program in map(program_type, scenario.starts.values()):
        if not program.takes_vllm_options:
            raise BadInput(
                f"this test runs a {program.folder_name}, which reduce cannot shrink; "
                "it needs a test that starts a vLLM server"
            )
    if scenario.pairs and len(scenario.engines) == 2:
        launch = common_launch(scenario.engines[scenario.pairs[0][0]])
        scenario = replace(scenario, engines={FIRST_ENGINE: launch}, starts={})
    if len(scenario.engines) != 1:
        raise BadInput(
            f"this test started {len(scenario.engines)} engines; reduce needs one engine, or one pair"
        )
    scenario = replace(scenario, engines=dict.fromkeys(scenario.engines, scenario.launch.inlined()))
    args: list[str] = []
    flags: dict[str, Any] = {}
    for option in split_options(scenario.launch.args, has_model=True):
        if option.name in (*DEVICE_SIZES, BACKEND) and len(option.values) == 1:
            [value] = option.values
            flags[option.name] = int(value) if value.isdecimal() else value
        else:
            args += option.words
    flags |= {name: value for name, value in scenario.launch.flags.items() if value is not None}
    steps = tuple(step for step in scenario.steps if step.number)
    return with_launch(replace(scenario, steps=steps), args=tuple(args), flags=flags)


def requests_of(scenario: Scenario) -> list[Part]:
    return [Part("request", request=step.number) for step in scenario.steps]


def timing_of(scenario: Scenario) -> list[Part]:
    return [Part("timing")] if len(scenario.steps) > 1 and any(step.sent for step in scenario.steps) else []


def fields_of(scenario: Scenario) -> list[Part]:
    bodies = (
        (step.number, step.body)
        for step in scenario.steps
        if isinstance(step, Request) and isinstance(step.body, dict)
    )
    return [
        Part("field", name, number)
        for number, body in bodies
        for name in body
        if name not in _ESSENTIAL_FIELDS
    ]


def settings_of(scenario: Scenario) -> list[Part]:
    # On a cluster the backend goes only with it: vLLM would otherwise start a Ray of its own.
    return [
        *(Part("variable", name) for name in scenario.launch.env),
        *(Part("argument", " ".join(words)) for words in _options(scenario.launch.args)),
        *(Part("flag", name) for name in scenario.launch.flags if not (scenario.nodes and name == BACKEND)),
        *([Part("cluster")] if scenario.nodes else []),
    ]


def without(scenario: Scenario, parts: Sequence[Part]) -> Scenario:
    gone, launch = set(parts), scenario.launch
    if Part("cluster") in gone:
        gone.add(Part("flag", BACKEND))
        scenario = replace(scenario, ray_nodes={})
    steps = [step for step in scenario.steps if Part("request", request=step.number) not in gone]
    if Part("timing") in gone or len(steps) == 1:
        steps = [_untimed(step) for step in steps]
    options = (words for words in _options(launch.args) if Part("argument", " ".join(words)) not in gone)
    return with_launch(
        replace(scenario, steps=tuple(_without_fields(step, gone) for step in steps)),
        args=tuple(word for words in options for word in words),
        flags={name: value for name, value in launch.flags.items() if Part("flag", name) not in gone},
        env={name: value for name, value in launch.env.items() if Part("variable", name) not in gone},
    )


def with_launch(scenario: Scenario, **changes: Any) -> Scenario:
    """Return it with a changed launch, and a Ray cluster that is shrunk to fit."""
    launch = replace(scenario.launch, **changes)
    nodes = {name: math.gcd(size, device_count(launch.options)) for name, size in scenario.ray_nodes.items()}
    return replace(scenario, engines=dict.fromkeys(scenario.engines, launch), ray_nodes=nodes)


def _untimed(step: Step) -> Step:
    """Return the step without its timing. A client that gave up waiting keeps its patience."""
    gave_up = isinstance(step, Request) and step.leaves_after == 0
    return replace(step, sent=0, ended=(step.ended or 0) - step.sent if gave_up else 0)


def _without_fields(request: Step, gone: set[Part]) -> Step:
    if not (isinstance(request, Request) and isinstance(request.body, dict)):
        return request
    kept = (name for name in request.body if Part("field", name, request.number) not in gone)
    return replace(request, body={name: request.body[name] for name in kept})


def _options(words: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each option with its values."""
    return [option.words for option in split_options(words, has_model=True)]
