"""The requests that a test can send, in pytest and in `repro.sh` alike. Only this module needs httpx."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, cast

import httpx

from .player import OWN_AGENT
from .rules import EventScanner, event_data

Reader = Callable[[httpx.Response], httpx.Response]


class Stream(httpx.Response):
    """A reply of server-sent events, as far as the client read it."""

    arrivals: Sequence[float] = ()
    """The seconds from the sending of the request to each event."""

    @property
    def events(self) -> list[Any]:
        """The JSON of each, without the closing `[DONE]`."""
        return [json.loads(data) for data in event_data(self.content) if data != b"[DONE]"]

    @property
    def done(self) -> bool:
        return event_data(self.content)[-1:] == [b"[DONE]"]

    @property
    def choices(self) -> list[dict[str, Any]]:
        return [choice for event in self.events for choice in event.get("choices") or ()]

    @property
    def answer(self) -> str:
        """The text of the first choice."""
        first = (choice for choice in self.choices if not choice.get("index"))
        return "".join(
            choice.get("text") or (choice.get("delta") or {}).get("content") or "" for choice in first
        )

    @property
    def finish_reasons(self) -> list[str]:
        return [choice["finish_reason"] for choice in self.choices if choice.get("finish_reason")]

    @property
    def usage(self) -> dict[str, Any] | None:
        return next((event["usage"] for event in reversed(self.events) if event.get("usage")), None)

    @property
    def error(self) -> str | None:
        """The first event that reports one."""
        return EventScanner(self.content).error or None


class Endpoint:
    """An engine, or a prefill/decode pair."""

    @property
    def url(self) -> str:
        raise NotImplementedError

    @property
    def model(self) -> str:
        raise NotImplementedError

    @property
    def _headers(self) -> Mapping[str, str]:
        return {}

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """`options` are those of `prepare`."""
        raise NotImplementedError

    def get(self, path: str, **httpx_kwargs: Any) -> httpx.Response:
        return self._request("GET", path, **httpx_kwargs)

    def post(self, path: str, **httpx_kwargs: Any) -> httpx.Response:
        return self._request("POST", path, **httpx_kwargs)

    def complete(self, prompt: object, **fields: Any) -> httpx.Response:
        return self.post("/v1/completions", json={"model": self.model, "prompt": prompt, **fields})

    def chat(self, messages: Sequence[Mapping[str, Any]], **fields: Any) -> httpx.Response:
        return self.post("/v1/chat/completions", json={"model": self.model, "messages": messages, **fields})

    def embed(self, input: object, **fields: Any) -> httpx.Response:
        return self.post("/v1/embeddings", json={"model": self.model, "input": input, **fields})

    def stream(
        self, prompt: object = None, *, path: str | None = None, leave_after: int | None = None, **fields: Any
    ) -> Stream:
        """Stream a completion, or a chat for a list of messages. Hang up after `leave_after` events."""
        if leave_after is not None and (type(leave_after) is not int or leave_after < 1):
            raise ValueError(f"leave_after={leave_after!r}: give a number of events, 1 or more")
        if isinstance(prompt, (list, tuple)) and prompt and isinstance(prompt[0], Mapping):
            fields["messages"] = prompt
        elif prompt is not None:
            fields["prompt"] = prompt
        path = path or ("/v1/chat/completions" if "messages" in fields else "/v1/completions")
        body = {"model": self.model, "stream": True, **fields}
        read = partial(_read_events, leave_after, time.monotonic())
        return cast(Stream, self._request("POST", path, json=body, read=read))

    @cached_property
    def openai(self) -> Any:
        """An `openai.OpenAI` with this address and key, which neither retries nor times out."""
        try:
            import openai
        except ImportError:
            raise self._lacking("engine.openai needs the openai package: pip install openai") from None
        key = self._headers.get("authorization", "none").removeprefix("Bearer ")
        http = openai.DefaultHttpxClient(trust_env=False, headers={"connection": "close"})
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=None, http_client=http
        )

    _lacking: Callable[[str], Exception] = ImportError


def loopback_client(url: str, headers: Mapping[str, str] | None = None) -> httpx.Client:
    # With no idle connection, none can be closed under a request, or be taken for a waiting one.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    # It is plain HTTP, and loading certificates would cost 20 ms.
    headers = {"user-agent": OWN_AGENT, **(headers or {})}
    return httpx.Client(
        base_url=url, headers=headers, timeout=None, limits=limits, trust_env=False, verify=False
    )


def prepare(
    client: httpx.Client, method: str, path: str, *, read: Reader | None = None, **httpx_kwargs: Any
) -> Callable[[], httpx.Response]:
    """Check the arguments now, and return the function that sends the request."""
    sending = {name: httpx_kwargs.pop(name) for name in ("auth", "follow_redirects") if name in httpx_kwargs}
    send = partial(client.send, client.build_request(method, path, **httpx_kwargs), **sending)
    return send if read is None else lambda: read(send(stream=True))


def _read_events(most: int | None, sent: float, reply: httpx.Response) -> Stream:
    kept, scanner = bytearray(), EventScanner()
    arrivals: list[float] = []
    try:
        for line in (line for data in reply.iter_bytes() for line in data.splitlines(keepends=True)):
            kept += line
            scanner.feed(line)
            arrivals += [time.monotonic() - sent] * (scanner.events - len(arrivals))
            if scanner.events == most:
                break
    finally:
        reply.close()
    stream = Stream(reply.status_code, headers=reply.headers, content=bytes(kept), request=reply.request)
    stream.arrivals = arrivals
    return stream
