"""The requests of a drafted case: the fatal one, the batch that it was in, and batches of other sizes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytest_vllm_repro.guest.replay.player import OWN_MODEL
from pytest_vllm_repro.logs.reader import Reading
from pytest_vllm_repro.models import GeneratedModel
from pytest_vllm_repro.scenario.scenario import Request, Scenario
from pytest_vllm_repro.scenario.sizes import size_of

_COMPLETIONS = "/v1/completions"
# Each step of a simulated card takes up to seconds, so replies are kept short.
_REPLY_TOKENS = 8
# Batch sizes and prompt lengths, on both sides of the sizes at which vLLM changes kernels and graphs.
_VARIATIONS = ((2, 1), (3, 17), (9, 130), (33, 5), (130, 3), (1, 2100), (2, 9000))
_FIRST_TOKEN, _TOKENS = 100, 150


def fatal_request(reading: Reading, real_model: bool, todo: list[str]) -> tuple[Request, ...]:
    if reading.phase == "start":
        return ()
    known = (
        "Its sampling fields are from the log, its prompt is not"
        if reading.sampling
        else "This is a stand-in"
    )
    todo.append(f"Send the request that killed the engine. {known}.")
    body: dict[str, Any] = {"model": OWN_MODEL, "prompt": "Hello", "max_tokens": 16}
    body |= {name: value for name, value in reading.sampling.items() if value != "..."}
    if not (real_model or "min_tokens" in body):
        # vLLM adds the real model's own stop tokens, which a generated vocabulary lacks.
        body.pop("stop_token_ids", None)
    if reading.endpoint == "/v1/chat/completions":
        del body["prompt"]
        return (Request(1, reading.endpoint, {**body, "messages": [{"role": "user", "content": "Hello"}]}),)
    return (Request(1, _COMPLETIONS, body),)


def with_traffic(scenario: Scenario, dumped_lengths: Sequence[int]) -> Scenario:
    """Add the dumped batch, and then others. They share one start, and `reduce` drops those not needed."""
    if not scenario.steps:
        return scenario
    [first] = scenario.steps
    assert isinstance(first, Request)
    fields = {name: value for name, value in first.body.items() if name not in ("prompt", "messages")}
    fields["max_tokens"] = max(_REPLY_TOKENS, size_of(fields, "min_tokens"))
    longest = _context_length(scenario) - fields["max_tokens"]
    batches = [tuple(dumped_lengths), *((length,) * size for size, length in _VARIATIONS)]
    fitting = dict.fromkeys(tuple(min(length, longest) for length in batch) for batch in batches if batch)
    bodies = [{**fields, "prompt": _prompts(batch), "ignore_eos": True} for batch in fitting]
    adapters = (str(module).partition("=")[0] for module in scenario.launch.flags.get("lora_modules", ()))
    bodies += [{**body, "model": name} for name in [*adapters][:1] for body in bodies[:2]]
    first = replace(first, body={**first.body, "max_tokens": fields["max_tokens"]})
    more = (Request(number, _COMPLETIONS, body) for number, body in enumerate(bodies, 2))
    return replace(scenario, steps=(first, *more))


def _context_length(scenario: Scenario) -> int:
    model = scenario.launch.model
    flags = (model.flags if isinstance(model, GeneratedModel) else {}) | dict(scenario.launch.flags)
    # Where it is unknown, vLLM refuses a prompt that is too long, which does no harm.
    return stated if (stated := size_of(flags, "max_model_len")) > 1 else 1 << 20


def _prompts(lengths: Sequence[int]) -> list[list[int]]:
    """Each prompt has its own token, so that the prefix cache does not shorten it."""
    return [[_FIRST_TOKEN + (place + length) % _TOKENS] * length for place, length in enumerate(lengths)]
