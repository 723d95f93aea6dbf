"""Compares two builds' replies to one request, and tells a change from rounding."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import httpx

from pytest_vllm_repro.engine.values import note_values_read
from pytest_vllm_repro.guest.replay.endpoint import Stream
from pytest_vllm_repro.support.errors import BadInput
from pytest_vllm_repro.support.text import one_line
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind

# Between 32 and 64, bfloat16 logits lie 0.25 apart, and two of them make a margin.
NEAR_TIE = 0.5
_LEAST_COSINE = 0.999
_SCORE_NOISE = 0.05
_ABOUT_THE_API = ("status", "shape")


@dataclass(frozen=True)
class Difference:
    kind: str
    summary: str
    """The same wherever this change shows."""
    detail: str = ""
    breaks: bool = True
    """Whether it harms a client. Other changes are only worth knowing."""

    def as_fault(self, status: int | None = None) -> Fault:
        kind = FaultKind.SLOW if self.kind == "speed" else FaultKind.CHANGED
        text = f"{self.summary}\n{self.detail}".strip()
        return Fault(kind, text, status=status if self.kind in _ABOUT_THE_API else None)


_UNDECIDED = Difference("undecided", "the answer differs, and no logprobs show why", breaks=False)


def assert_same_reply(reply: httpx.Response, reference: httpx.Response, *, values: bool = True) -> None:
    """Raise the `ChangedReply` symptom. Without `values`, only the status and the shape count."""
    __tracebackhide__ = True
    for difference in reply_differences(reply, reference, values=values):
        if difference.breaks:
            raise EngineFault(difference.as_fault(reply.status_code))
        if difference.kind == "undecided":
            raise BadInput(f"{difference.summary}; ask for the logprobs of the 5 likeliest tokens")


def reply_differences(
    reply: httpx.Response, reference: httpx.Response, *, values: bool = True
) -> list[Difference]:
    old, new = _Reading(reference), _Reading(reply)
    if old.status != new.status:
        breaks = new.status // 100 > old.status // 100
        detail = one_line(new.error or old.error, 300)
        return [Difference("status", f"the status is {new.status}, and was {old.status}", detail, breaks)]
    request = _parsed(reply.request.content)
    request = request if isinstance(request, dict) else {}
    found = [_changed_prompt(old, new)]
    if values and not found[0] and old.status < 300:
        note_values_read()
        found = [
            _changed_answer(request, old, new) or _changed_vectors(old, new) or _changed_scores(old, new)
        ]
    # What a choice holds depends on what was generated.
    is_same_answer = not any(found) and old.tokens == new.tokens and old.answer == new.answer
    return [*filter(None, found), *_changed_shape(old, new, is_same_answer or _generates_nothing(request))]


class _Reading:
    """A reply, with the events of a stream joined. Of several choices, it reads the first."""

    def __init__(self, reply: httpx.Response) -> None:
        self.status, self.error, self.is_cut_off = reply.status_code, "", False
        parts = [_parsed(reply.content)]
        if reply.content.startswith((b"data:", b"event:")):
            stream = Stream(reply.status_code, content=reply.content)
            parts, self.error, self.is_cut_off = stream.events, stream.error or "", not stream.done
            self.status = 500 if self.error else self.status
        elif reply.is_error:
            self.error = reply.text
        self.shape = {entry for part in parts for entry in _shape(part, "")}
        parts = [part for part in parts if isinstance(part, dict)]
        choices = [
            choice for part in parts for choice in part.get("choices") or () if not choice.get("index")
        ]
        messages = [choice.get("message") or choice.get("delta") or choice for choice in choices]
        self.prompt = _first("prompt_token_ids", parts + choices)
        self.prompt_length = _first("prompt_tokens", [part.get("usage") or {} for part in parts])
        items = _first("data", parts) or _first("results", parts) or ()
        items = sorted(items, key=lambda item: item.get("index", 0))
        self.vectors = [item["embedding"] for item in items if "embedding" in item]
        self.scores = [item[name] for item in items for name in ("score", "relevance_score") if name in item]
        self.scores += [score for item in items for score in item.get("probs") or ()]
        self.steps = [step for choice in choices for step in _steps(choice.get("logprobs") or {})]
        self.tokens = [token for token, _ in self.steps]
        self.answer: dict[str, Any] = {
            "text": "".join(
                message.get("content") or message.get("text") or "" for message in messages
            ).strip(),
            "reasoning": "".join(
                message.get("reasoning") or message.get("reasoning_content") or "" for message in messages
            ).strip(),
            "tool calls": _tool_calls(messages),
            "finish reason": _first("finish_reason", choices),
        }


def _parsed(text: str | bytes) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return None


def _first(name: str, parts: list[dict[str, Any]]) -> Any:
    return next((part[name] for part in parts if part.get(name)), None)


def _steps(logprobs: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, float]]]:
    """Return each generated token, with the logprobs of the likeliest ones."""
    for step in logprobs.get("content") or ():
        yield step["token"], {likely["token"]: likely["logprob"] for likely in [*step["top_logprobs"], step]}
    columns = (logprobs.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs"))
    for token, logprob, likeliest in zip(*columns, strict=False):
        yield token, (likeliest or {}) | {token: logprob or 0.0}


def _tool_calls(messages: list[dict[str, Any]]) -> list[tuple[str, object]]:
    calls: dict[int, dict[str, str]] = {}
    for message in messages:
        for place, call in enumerate(message.get("tool_calls") or ()):
            joined = calls.setdefault(call.get("index", place), {"name": "", "arguments": ""})
            for name in joined:
                joined[name] += (call.get("function") or {}).get(name) or ""
    return [(call["name"], _parsed(call["arguments"])) for call in calls.values()]


def _shape(data: object, path: str) -> Iterator[tuple[str, str]]:
    """Return the fields that hold something, with their types."""
    if isinstance(data, dict) and not path.endswith(("top_logprobs[]", "prompt_logprobs[]")):
        for name, value in data.items():
            yield from _shape(value, f"{path}.{name}".lstrip("."))
    elif isinstance(data, list):
        for value in data:
            yield from _shape(value, f"{path}[]")
    elif data not in (None, ""):
        yield path, {int: "number", float: "number", str: "text"}.get(type(data), type(data).__name__)


def _generates_nothing(request: Mapping[str, Any]) -> bool:
    return "prompt" not in request and "messages" not in request


def _changed_shape(old: _Reading, new: _Reading, with_choices: bool) -> Iterator[Difference]:
    def named(fields: set[tuple[str, str]]) -> str:
        kept = (entry for entry in sorted(fields) if with_choices or not entry[0].startswith("choices"))
        return ", ".join(f"{path} ({kind})" for path, kind in kept)

    if new.is_cut_off and not old.is_cut_off:
        yield Difference("shape", "the stream ends without [DONE]")
    if lost := named(old.shape - new.shape):
        yield Difference("shape", f"replies no longer have {lost}")
    if added := named(new.shape - old.shape):
        yield Difference("shape", f"replies now have {added}", breaks=False)


def _changed_prompt(old: _Reading, new: _Reading) -> Difference | None:
    summary = "the same request becomes other prompt tokens, so the chat template or the tokenizer changed"
    if old.prompt and new.prompt and old.prompt != new.prompt:
        place = _shared_length(old.prompt, new.prompt) + 1
        detail = f"{len(old.prompt)} tokens became {len(new.prompt)}, and they part at token {place}"
        return Difference("prompt", summary, detail)
    if old.prompt_length and new.prompt_length and old.prompt_length != new.prompt_length:
        return Difference("prompt", summary, f"{old.prompt_length} tokens became {new.prompt_length}")
    return None


def _shared_length(first: list[Any], second: list[Any]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def _changed_answer(request: Mapping[str, Any], old: _Reading, new: _Reading) -> Difference | None:
    is_greedy = request.get("temperature") == 0
    tokens = _changed_tokens(old, new) if is_greedy else None
    by_chance = not is_greedy or (old.tokens != new.tokens and not tokens)
    shown = next((_both(name, old, new) for name in old.answer if old.answer[name] != new.answer[name]), "")
    owed, was_given, is_given = _owed(request), _gives(request, old), _gives(request, new)
    # Another answer may need more tokens than the request allows.
    ran_out = by_chance and "length" in (old.answer["finish reason"], new.answer["finish reason"])
    if owed and was_given != is_given and not ran_out:
        return Difference("answer", f"{owed} is {'now' if is_given else 'no longer'} given", shown, was_given)
    if not shown:
        return None if owed else tokens  # A grammar may spell one answer in other tokens.
    if tokens or by_chance:
        return tokens
    if not (old.tokens and new.tokens):
        return replace(_UNDECIDED, detail=shown)
    return Difference("answer", "the same tokens are parsed into another answer", shown)


def _both(name: str, old: _Reading, new: _Reading) -> str:
    def told(reading: _Reading) -> str:
        return one_line(repr(reading.answer["tool calls"] or reading.answer[name]), 160)

    return f"before: {told(old)}\nnow:    {told(new)}"


def _owed(request: Mapping[str, Any]) -> str | None:
    """Return what the request obliges any model to give."""
    if request.get("tools") and request.get("tool_choice") not in (None, "auto", "none"):
        return "the tool call that tool_choice demands"
    wants_json = str((request.get("response_format") or {}).get("type")).startswith("json")
    return "the JSON that response_format demands" if wants_json else None


def _gives(request: Mapping[str, Any], reading: _Reading) -> bool:
    if "tool" in (_owed(request) or ""):
        calls = reading.answer["tool calls"]
        return bool(calls) and all(isinstance(arguments, dict) for _, arguments in calls)
    return _parsed(reading.answer["text"]) is not None


def _changed_tokens(old: _Reading, new: _Reading) -> Difference | None:
    """After the first token that differs, the two continue different texts and nothing can be compared."""
    for place, ((was, before), (now, after)) in enumerate(zip(old.steps, new.steps, strict=False), 1):
        if was != now:
            if min(len(before), len(after)) < 2:
                return replace(_UNDECIDED, detail=f"token {place} was {was!r}, and is {now!r}")
            # A token that is not among the likeliest is at most as likely as the last of them.
            margins = (
                before[was] - before.get(now, min(before.values())),
                after[now] - after.get(was, min(after.values())),
            )
            if max(margins) <= NEAR_TIE:
                return None
            detail = f"token {place} was {was!r} by {margins[0]:.2f} nats, and is {now!r} by {margins[1]:.2f}"
            return Difference("tokens", "greedy decoding picks another token, and it was no near tie", detail)
        if not abs(before[was] - after[now]) <= NEAR_TIE:
            detail = f"the logprob of token {place}, {was!r}, went from {before[was]:.2f} to {after[now]:.2f}"
            return Difference("logprobs", "the logprobs moved by more than rounding explains", detail)
    return None


def _changed_scores(old: _Reading, new: _Reading) -> Difference | None:
    """Compare the scores of a reranker or a classifier."""
    for before, after in zip(old.scores, new.scores, strict=False):
        if not math.isclose(before, after, rel_tol=_SCORE_NOISE, abs_tol=_SCORE_NOISE):
            return Difference("score", "the scores changed", f"{before:.3g} became {after:.3g}")
    return None


def _changed_vectors(old: _Reading, new: _Reading) -> Difference | None:
    for before, after in zip(old.vectors, new.vectors, strict=False):
        if isinstance(before, list) and isinstance(after, list) and before != after:
            changed = Difference("embedding", "the embeddings changed, so stored ones no longer fit")
            if len(before) != len(after):
                return replace(changed, detail=f"{len(before)} dimensions became {len(after)}")
            distance = math.dist(before, after) / (math.hypot(*before) or 1)
            # For vectors of length 1, this is the same as a bound on the cosine.
            if not distance <= math.sqrt(2 * (1 - _LEAST_COSINE)):
                return replace(changed, detail=f"a vector moved by {distance:.0%} of its length")
    return None
