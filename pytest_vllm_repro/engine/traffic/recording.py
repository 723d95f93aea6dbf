"""What was asked and answered, kept within fixed bounds however much flows."""

import threading
from collections import deque
from dataclasses import dataclass, field

from pytest_vllm_repro.guest.replay.rules import EventScanner

PROBE_AGENT = "pytest-vllm-repro probe"

_MIB = 1 << 20
_MOST_EXCHANGES = 20_000
_REQUEST_BUDGET = 64 * _MIB
_REPLY_BUDGET = 16 * _MIB
_LONGEST_REPLY = 64 << 10
_SHORTEST_REPLY = 1 << 10
# Clients write these by themselves, and vLLM reads none of them.
_AUTOMATIC_HEADERS = (
    *("accept", "connection", "content-length", "expect", "host", "keep-alive", "transfer-encoding"),
    *("user-agent", "x-stainless-"),
)


@dataclass(eq=False)
class Exchange:
    method: str
    path: str
    headers: dict[str, str]
    sent: float
    body: bytearray | None = field(default_factory=bytearray)
    """The request's body, or None if it was too large to keep."""
    waiting_since: float | None = None
    """When the engine's turn began. It is None while the client is still sending, or is not reading."""
    is_whole: bool = False
    """Whether the request has arrived in full."""
    status: int | None = None
    reply: bytearray = field(default_factory=bytearray)
    """The beginning of the reply."""
    reply_size: int = 0
    stream: EventScanner | None = None
    ended: float | None = None
    closed_by: str | None = None
    """`client` or `engine`, if that side closed the connection before the reply was complete."""

    @property
    def probe(self) -> bool:
        """Sent by the plugin, not by the test."""
        return self.headers.get("user-agent") == PROBE_AGENT

    @property
    def own_headers(self) -> dict[str, str]:
        """The headers that a replay has to send too."""
        return {
            name: value for name, value in self.headers.items() if not name.startswith(_AUTOMATIC_HEADERS)
        }

    @property
    def outcome(self) -> int | None:
        """The status, or the code of an error event inside a stream."""
        return self.stream.error_code if self.stream and self.stream.error_code else self.status

    @property
    def outcome_text(self) -> str:
        return (self.stream and self.stream.error) or self.reply.decode(errors="replace")


class Recording:
    """The exchanges of one engine. One thread writes them, and any may read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._exchanges: deque[Exchange] = deque(maxlen=_MOST_EXCHANGES)
        self._open: set[Exchange] = set()
        self._request_bytes = self._reply_bytes = 0
        self.omissions: set[str] = set()
        """What a replay will lack."""

    def exchanges(self) -> list[Exchange]:
        with self._lock:
            return list(self._exchanges)

    def pending(self) -> dict[Exchange, float]:
        """Return the requests that wait for the engine, and since when."""
        with self._lock:
            return {
                exchange: since for exchange in self._open if (since := exchange.waiting_since) is not None
            }

    @property
    def is_busy(self) -> bool:
        return bool(self._open)

    def begin(self, exchange: Exchange) -> None:
        with self._lock:
            if len(self._exchanges) == _MOST_EXCHANGES:
                self.omissions.add(f"only the last {_MOST_EXCHANGES} requests were kept")
            self._exchanges.append(exchange)
            self._open.add(exchange)

    def end(self, exchange: Exchange, now: float, closed_by: str | None = None) -> None:
        with self._lock:
            exchange.ended, exchange.closed_by = now, closed_by
            self._open.discard(exchange)

    def add_to_request(self, exchange: Exchange, data: bytes) -> None:
        if exchange.body is None:
            return
        if self._request_bytes + len(data) > _REQUEST_BUDGET:
            self._request_bytes -= len(exchange.body)
            exchange.body = None
            self.omissions.add(f"requests beyond {_REQUEST_BUDGET // _MIB} MiB in all were not kept")
        else:
            self._request_bytes += len(data)
            exchange.body += data

    def add_to_reply(self, exchange: Exchange, data: bytes) -> None:
        exchange.reply_size += len(data)
        longest = _LONGEST_REPLY if self._reply_bytes < _REPLY_BUDGET else _SHORTEST_REPLY
        if (room := longest - len(exchange.reply)) > 0:
            exchange.reply += data[:room]
            self._reply_bytes += min(room, len(data))
        if exchange.stream:
            exchange.stream.feed(data)
