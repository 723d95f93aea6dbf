"""Sends the steps of `scenario.json` in their recorded order, with their pauses, overlap and disconnects."""

from __future__ import annotations

import http.client
import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from .rules import EventScanner

OWN_MODEL = "<the engine's model>"
"""A body's `model` that stands for whichever model the engine serves."""
EVIDENCE = "<the evidence folder>"
"""Begins the path of a file that the engine was given."""
OWN_AGENT = "pytest-vllm-repro"
"""The user agent of the clients that the plugin gives to a test."""

Step = Mapping[str, Any]
T = TypeVar("T")

_LONGEST_REPLY = 16 << 20


@dataclass(frozen=True)
class Address:
    port: int
    model: str
    headers: Mapping[str, str]
    """The engine's key, if it has one."""


@dataclass(frozen=True)
class Reply:
    status: int | None
    """The status, or the code of an error event in its stream. None: the connection ended first."""
    text: str = ""
    in_stream: bool = False

    @property
    def is_refusal(self) -> bool:
        return 400 <= (self.status or 0) < 500

    def __str__(self) -> str:
        return f"{self.status or 'no reply'} {self.text[:300]}".strip()


def send(step: Step, to: Address, folder: Path, on_data: Callable[[], None] = lambda: None) -> Reply:
    body, headers = step.get("body"), {"user-agent": OWN_AGENT, **to.headers, **step.get("headers", {})}
    if body is not None:
        headers.setdefault("content-type", "application/json")
        is_own = isinstance(body, dict) and body.get("model") == OWN_MODEL
        text = json.dumps({**body, "model": to.model} if is_own else body)
        content = text.replace(EVIDENCE, json.dumps(str(folder))[1:-1]).encode()
    else:
        content = (folder / step["file"]).read_bytes() if step.get("file") else step.get("content") or b""
        content = content.encode() if isinstance(content, str) else content
    leaves_after = step.get("leaves_after")
    patience = max(step["ended"] - step["sent"], 0.001) if leaves_after == 0 else None
    scanner, kept, status = EventScanner(), bytearray(), None
    connection = http.client.HTTPConnection("127.0.0.1", to.port, timeout=patience)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        sent = {name: value for name, value in headers.items() if value}
        connection.request(step.get("method", "POST"), step["path"], content or None, sent)
        with connection.getresponse() as response:
            while data := response.read1(1 << 16):
                kept += data[: _LONGEST_REPLY - len(kept)]
                scanner.feed(data)
                if not data.startswith(b":"):
                    on_data()
                if leaves_after is not None and scanner.events >= leaves_after:
                    break
            status = response.status
    if scanner.error:
        return Reply(scanner.error_code, scanner.error, in_stream=True)
    return Reply(status, kept.decode(errors="replace"))


def play(steps: Sequence[Step], perform: Callable[[Step], Reply | None]) -> None:
    """Perform the steps, each once those that had ended before it have. The first exception ends the play."""
    running: dict[Future[Reply | None], Step] = {}
    prefills: dict[str, Future[Reply | None]] = {}
    clock, ticked = steps[0]["sent"] if steps else 0, time.monotonic()
    followed = {step.get("follows") for step in steps}
    for step in steps:
        before = [future for future, its in running.items() if its["ended"] is not None]
        before = [future for future in before if running[future]["ended"] <= step["sent"]]
        if not all(future.done() for future in before):
            _await(before, list(running))
            clock, ticked = max(clock, *(running[future]["ended"] for future in before)), time.monotonic()
        for future in before:
            del running[future]
            future.result()
        ticked, clock = ticked + step["sent"] - clock, step["sent"]
        time.sleep(max(0, ticked - time.monotonic()))
        started = in_thread(_after_prefill, step, prefills.pop(step.get("follows", ""), None), perform)
        running[started] = step
        request_id = step.get("headers", {}).get("x-request-id")
        if request_id and request_id in followed and not step.get("follows"):
            prefills[request_id] = started
    _await(list(running), list(running))


def _after_prefill(
    step: Step, prefill: Future[Reply | None] | None, perform: Callable[[Step], Reply | None]
) -> Reply | None:
    """Perform a step. As a pair's proxy does, tell a consumer where the producer has put the KV."""
    if prefill is not None:
        reply = prefill.result()
        if reply is None or reply.status != 200:
            return None
        if "kv_transfer_params" in step["body"]:
            where = json.loads(reply.text).get("kv_transfer_params")
            step = {**step, "body": {**step["body"], "kv_transfer_params": where}}
    return perform(step)


def _await(wanted: Sequence[Future[Any]], watched: Sequence[Future[Any]]) -> None:
    left = set(watched)
    while not left.isdisjoint(wanted):
        done, left = wait(left, return_when=FIRST_COMPLETED)
        for future in done:
            future.result()


def in_thread(function: Callable[..., T], *args: object) -> Future[T]:
    """Call the function in a daemon thread, as the engine may never answer."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="vllm-replay", daemon=True).start()
    return future
