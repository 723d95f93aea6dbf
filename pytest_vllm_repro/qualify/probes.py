"""The requests that exercise what a deployment's flags turn on, and the user's own."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.reading import parse_json, read_text
from pytest_vllm_repro.support.redact import learn_secrets_of_request

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
LEFT_STREAM: dict[str, Any] = {"prompt": "1, 2, 3,", "max_tokens": 64, "ignore_eos": True, "leave_after": 2}
OWN_REQUEST = "request_"

_RERANK = "/v1/rerank"
_MOST_REQUESTS = 200  # The evidence of each holds all the earlier ones.
_LIKELIEST = 5
_SENTENCE = "The quick brown fox jumps over the lazy dog. "
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_WEATHER = {"name": "get_weather", "description": "Get the weather in a city", "parameters": _CITY}


@dataclass(frozen=True)
class Probe:
    name: str
    path: str
    body: dict[str, Any] | None = None
    """The JSON to send, or None for a GET."""
    twice: bool = False
    """The second reply counts."""
    after_cancellation: bool = False

    @property
    def has_comparable_answer(self) -> bool:
        """Whether two builds should give the same answer, in a form that the comparison reads."""
        body = self.body or {}
        is_unread = self.path in ("/v1/responses", "/v1/messages") or body.get("encoding_format") == "base64"
        return not (is_unread or body.get("temperature"))

    def send(self, engine: Engine) -> httpx.Response:
        if self.body is None:
            return engine.get(self.path)
        if self.after_cancellation:
            engine.stream(**LEFT_STREAM)
        if self.twice:
            engine.post(self.path, json=self.body)
        return engine.post(self.path, json=self.body)


class _LongText(str):
    """A repeated sentence, which takes one line in a saved test."""

    def __repr__(self) -> str:
        return f"{_SENTENCE!r} * {len(self) // len(_SENTENCE)}"


def served_models(engine: Engine) -> list[dict[str, Any]]:
    """Return the model first, and then its other names and its adapters."""
    with suppress(ValueError, LookupError, TypeError):
        return list(engine.get("/v1/models").json()["data"])
    return []


def own_probes(
    engine: Engine, flags: Mapping[str, object], longest_prompt: int, *, has_values: bool
) -> Iterator[Probe]:
    """`engine` is the reference, and says what kind of model it has."""
    model, models = {"model": engine.model}, served_models(engine)
    context = next((entry["max_model_len"] for entry in models if entry.get("max_model_len")), longest_prompt)
    long_text = _text_of(engine, min(context - 16, longest_prompt))
    yield Probe("models", "/v1/models")
    if engine.embed("Hello").is_success:
        yield Probe("embeddings", EMBEDDINGS, model | {"input": ["Paris is in France.", "Où est Paris ?"]})
        yield Probe("long_prompt", EMBEDDINGS, model | {"input": long_text})
        return
    ranking = model | {"query": "Where is Paris?", "documents": ["Paris is in France.", _SENTENCE]}
    if engine.post(_RERANK, json=ranking).is_success:
        yield Probe("rerank", _RERANK, ranking)
        return

    def complete(prompt: str = "The capital of France is", **fields: Any) -> dict[str, Any]:
        return _comparable(COMPLETIONS, {**model, "prompt": prompt, "max_tokens": 8, **fields}, flags)

    def chat(question: str = "What is the weather in Paris?", **fields: Any) -> dict[str, Any]:
        messages = [{"role": "user", "content": question}]
        return _comparable(CHAT, {**model, "messages": messages, "max_tokens": 8, **fields}, flags)

    turns = {"system": "Answer briefly.", "user": "Hi", "assistant": "Hello."}
    dialogue = [{"role": role, "content": text} for role, text in [*turns.items(), ("user", "Name a city.")]]
    # A model that thinks first needs room for that too.
    room = 1024 if "reasoning_parser" in flags else 64
    room = min(room, context // 4) if has_values else 8
    yield Probe("completion", COMPLETIONS, complete())
    yield Probe("chat", CHAT, chat())
    yield Probe("stream", CHAT, chat(messages=dialogue, stream=True, stream_options={"include_usage": True}))
    yield Probe("cancellation", COMPLETIONS, complete(max_tokens=2), after_cancellation=True)
    yield Probe("refusal", COMPLETIONS, complete(max_tokens=-1))
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": _CITY}}
    yield Probe(
        "structured_output", CHAT, chat("Name a city, as JSON.", response_format=schema, max_tokens=room)
    )
    if "tool_call_parser" in flags:
        tools: dict[str, Any] = {"tools": [{"type": "function", "function": _WEATHER}], "max_tokens": room}
        named = {"type": "function", "function": {"name": _WEATHER["name"]}}
        yield Probe("named_tool", CHAT, chat(**tools, tool_choice=named))
        yield Probe("required_tool_stream", CHAT, chat(**tools, tool_choice="required", stream=True))
        if flags.get("enable_auto_tool_choice"):
            yield Probe("auto_tool", CHAT, chat(**tools, tool_choice="auto"))
    if "reasoning_parser" in flags:
        yield Probe("reasoning", CHAT, chat("What is 17 + 25?", max_tokens=room))
    yield Probe("long_prompt", COMPLETIONS, complete(long_text, max_tokens=4))
    if flags.get("enable_prefix_caching") is not False:
        yield Probe("prefix_cache", COMPLETIONS, complete(long_text, max_tokens=2), twice=True)
    for adapter in (entry["id"] for entry in models if entry.get("parent")):
        yield Probe(f"lora_{_identifier(adapter)}", COMPLETIONS, complete(model=adapter))


def _text_of(engine: Engine, tokens: int) -> str:
    per_sentence = len(_SENTENCE)
    with suppress(ValueError, LookupError, TypeError):
        per_sentence = engine.post("/tokenize", json={"prompt": _SENTENCE * 4}).json()["count"] / 4
    return _LongText(_SENTENCE * max(1, int(tokens / per_sentence)))


def _comparable(path: str, body: dict[str, Any], flags: Mapping[str, object]) -> dict[str, Any]:
    """Return the body, greedy unless it says otherwise, and asking for what explains a difference."""
    most = flags.get("max_logprobs")
    likeliest = most if isinstance(most, int) and 0 <= most < _LIKELIEST else _LIKELIEST
    if path not in (CHAT, COMPLETIONS) or body.get("n", 1) != 1:
        return body
    body = body | {"temperature": body.get("temperature", 0), "return_token_ids": True}
    if likeliest and body.get("top_logprobs" if path == CHAT else "logprobs") in (None, 0, 1):
        body |= {"logprobs": True, "top_logprobs": likeliest} if path == CHAT else {"logprobs": likeliest}
    return body


def users_probes(requests: list[Probe], engine: Engine, flags: Mapping[str, object]) -> Iterator[Probe]:
    """Yield the user's requests. One for a model that this server lacks goes to the one that it has."""
    names = [entry.get("id") for entry in served_models(engine)]
    for probe in requests:
        body = probe.body or {}
        body = body if body.get("model") in names else body | {"model": engine.model}
        yield Probe(probe.name, probe.path, _comparable(probe.path, body, flags))


def read_requests(path: Path) -> list[Probe]:
    """Read a file in OpenAI's batch format."""
    probes: dict[str, Probe] = {}
    lines = {number: line for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()}
    if not 0 < len(lines) <= _MOST_REQUESTS:
        raise BadInput(f"{path} holds {len(lines):,} requests. Give between 1 and {_MOST_REQUESTS:,}.")
    for number, line in lines.items():
        entry = parse_json(line, f"{path}:{number}", parse_constant=str)
        learn_secrets_of_request({}, "", line)
        url, body = (entry.get("url"), entry.get("body")) if isinstance(entry, dict) else (None, None)
        if not (isinstance(url, str) and re.fullmatch(r"(?:/[\w.-]+)+", url) and isinstance(body, dict)):
            raise BadInput(
                f'{path}:{number} is no batch request. Write {{"url": "{CHAT}", "body": {{...}}}}.'
            )
        name = f"{OWN_REQUEST}{_identifier(str(entry.get('custom_id', number)).removeprefix('request-'))}"
        name += f"_line_{number}" if name in probes else ""
        probes[name] = Probe(name, url, body)
    return list(probes.values())


def _identifier(text: str) -> str:
    return re.sub(r"\W+", "_", text, flags=re.ASCII)[:60]
