"""What every successful reply of the OpenAI API promises, whatever was asked."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from .rules import EventScanner, event_data

if TYPE_CHECKING:
    import httpx

_COMPLETIONS = ("/v1/completions", "/v1/chat/completions")


def assert_keeps_promises(reply: httpx.Response) -> None:
    """Assert that a completion ends, gives each choice a finish reason, and has a usage that adds up."""
    if reply.is_success and reply.request.url.path in _COMPLETIONS:
        require_promises(reply.request.url.path, json.loads(reply.request.content), reply.content)


def require_promises(path: str, body: dict[str, Any], reply: bytes) -> None:
    if path not in _COMPLETIONS or EventScanner(reply).error:
        return
    *parts, end = event_data(reply) if reply.startswith(b"data:") else (reply, b"[DONE]")
    _require(end == b"[DONE]", "the stream has no end")
    events = [json.loads(part) for part in parts if part != end]
    choices = [choice for event in events for choice in event.get("choices") or ()]
    usage = next((event["usage"] for event in reversed(events) if event.get("usage")), None)
    finished = {choice["index"] for choice in choices if choice.get("finish_reason")}
    _require(finished == {choice["index"] for choice in choices}, "a choice has no finish reason")
    if usage:
        made = usage["completion_tokens"] or 0
        _require(usage["total_tokens"] == usage["prompt_tokens"] + made, "the usage does not add up")
        limit = _token_limit(body)
        _require(not limit or made <= limit * len(finished), "the usage counts more tokens than were allowed")


def _token_limit(body: dict[str, Any]) -> int | None:
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    return limit if type(limit) is int else None


def _require(is_kept: bool, otherwise: str) -> None:
    if not is_kept:
        raise AssertionError(otherwise)
