"""Notices that a test has read what the model computed, which a simulated card may have left untrue.

Everything in a generated reply counts as a value, except the few fields that are listed here.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import httpx

from pytest_vllm_repro.engine.traffic.recording import Exchange
from pytest_vllm_repro.guest.replay.endpoint import Stream
from pytest_vllm_repro.guest.replay.player import OWN_AGENT

Reply = TypeVar("Reply", bound=httpx.Response)

_COMPUTES_NOTHING = re.compile(
    r"tokenize|count_tokens|/render|lora_adapter|/(?:sleep|wake_up|reset_|\w+_profile)"
)
_HOLDERS = frozenset({"choices", "data", "delta", "message", "output", "response", "results"})
_BOOKKEEPING = frozenset(
    "created error finish_reason id index model object prompt_token_ids role status type usage".split()
)
# How many draft tokens are accepted, and how many logits are NaN.
_METRICS_OF_VALUES = re.compile(r"accept|corrupt")
# The plugin's own checks read replies too, and say for themselves when they judge values.
_OWN_READERS = ("pytest_vllm_repro.", "httpx.")

_last_read = float("-inf")


def note_values_read() -> None:
    """Tell the trial under way. A process runs one at a time, and a reply may be any client's."""
    global _last_read
    _last_read = time.monotonic()


def note_metric_read(name: str) -> None:
    if _METRICS_OF_VALUES.search(name):
        note_values_read()


def were_values_read(since: float, exchanges: Iterable[Exchange]) -> bool:
    """What a test does with another client's reply cannot be seen, so a generated one counts as read."""
    return _last_read >= since or any(
        exchange.sent >= since
        and not exchange.probe
        and exchange.headers.get("user-agent") != OWN_AGENT
        and _is_generated(exchange.method, exchange.path, exchange.status)
        for exchange in exchanges
    )


def watched(reply: Reply) -> Reply:
    """Return the same reply, which from now on tells when its values are read."""
    if _is_generated(reply.request.method, reply.request.url.path, reply.status_code):
        reply.__class__ = _WatchedStream if isinstance(reply, Stream) else _WatchedResponse  # type: ignore[assignment]
    return reply


def _is_generated(method: str, path: str, status: int | None) -> bool:
    asks_model = not _COMPUTES_NOTHING.search(path) if method == "POST" else path.startswith("/v1/responses")
    return asks_model and 200 <= (status or 0) < 300


def _note_unless_ours() -> None:
    """Call it directly from the method that hands out values."""
    if not sys._getframe(2).f_globals.get("__name__", "").startswith(_OWN_READERS):
        note_values_read()


def _telling(method: Callable[..., Any]) -> Any:
    def read(*args: Any, **kwargs: Any) -> Any:
        _note_unless_ours()
        return method(*args, **kwargs)

    return read


class _WatchedFields(dict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if _is_value(name, value):
            _note_unless_ours()
        return value

    def get(self, name: str, default: Any = None) -> Any:
        if _is_value(name, value := super().get(name, default)):
            _note_unless_ours()
        return value

    def __iter__(self) -> Any:
        # Without an iterator of its own, `dict(fields)` and `**fields` would bypass `__getitem__`.
        return super().__iter__()

    __eq__, __ne__, __repr__ = _telling(dict.__eq__), _telling(dict.__ne__), _telling(dict.__repr__)
    items, values, copy = _telling(dict.items), _telling(dict.values), _telling(dict.copy)
    pop, popitem, setdefault = _telling(dict.pop), _telling(dict.popitem), _telling(dict.setdefault)


def _is_value(name: str, value: object) -> bool:
    parts = value if isinstance(value, list) else [value]
    holds_fields = name in _HOLDERS and all(isinstance(part, _WatchedFields) for part in parts)
    return name not in _BOOKKEEPING and not holds_fields


def _watched_data(data: Any) -> Any:
    """Wrap the objects through which values are reached. The rest stays as it is."""
    if isinstance(data, list):
        return [_watched_data(item) for item in data]
    if not isinstance(data, dict):
        return data
    return _WatchedFields(
        {name: _watched_data(part) if name in _HOLDERS else part for name, part in data.items()}
    )


class _WatchedResponse(httpx.Response):
    content = property(_telling(vars(httpx.Response)["content"].fget))
    text = property(_telling(vars(httpx.Response)["text"].fget))
    read, iter_bytes = _telling(httpx.Response.read), _telling(httpx.Response.iter_bytes)
    iter_text, iter_lines = _telling(httpx.Response.iter_text), _telling(httpx.Response.iter_lines)

    def json(self, **kwargs: Any) -> Any:
        data = _watched_data(json.loads(self.content, **kwargs))
        if not isinstance(data, _WatchedFields):
            _note_unless_ours()
        return data


class _WatchedStream(_WatchedResponse, Stream):
    answer = property(_telling(vars(Stream)["answer"].fget))

    @property
    def events(self) -> list[Any]:
        return [_watched_data(event) for event in super().events]
