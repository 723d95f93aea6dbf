"""Runs a test's own code with neither pytest nor the plugin."""

from __future__ import annotations

import runpy
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NoReturn, Protocol

import httpx

from .endpoint import Endpoint, loopback_client, prepare
from .player import Address, Reply
from .promises import assert_keeps_promises
from .rules import EventScanner, metric_samples


class _Absent:
    """Any name of pytest or the plugin. It can describe a test or a model, and nothing else."""

    is_running = False

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> _Absent:
        return _Absent(f"{self._name}.{name}")

    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.is_running and not self._name.startswith("pytest_vllm_repro.models"):
            self._refuse()
        return args[0] if len(args) == 1 and hasattr(type(args[0]), "__code__") else self

    def _refuse(self, *_: object) -> NoReturn:
        raise NotImplementedError(f"the test needs {self._name}, so run it with pytest")

    __bool__ = __eq__ = __iter__ = __str__ = _refuse
    __hash__ = object.__hash__


class Served(Protocol):
    """An engine that `repro.sh` has started and watches."""

    address: Address

    @property
    def running(self) -> Any: ...
    def waiting(self) -> AbstractContextManager[object]: ...
    def prove_alive(self) -> None: ...
    def shut_down(self) -> None: ...


class _Engine(Endpoint):
    def __init__(self, served: Served, on_reply: Callable[[str, Reply], None]) -> None:
        self._served, self._address, self._on_reply = served, served.address, on_reply
        self._http = loopback_client(self.url, served.address.headers)

    def stop(self) -> None:
        self._served.prove_alive()
        self._served.shut_down()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._address.port}"

    @property
    def model(self) -> str:
        return self._address.model

    @property
    def log(self) -> str:
        return str(self._served.running.log.read_text(encoding="utf-8", errors="replace"))

    @property
    def _headers(self) -> Mapping[str, str]:
        return self._address.headers

    def metric(self, name: str) -> float:
        return sum(metric_samples(self.get("/metrics").text, name))

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._served.waiting():
            reply = prepare(self._http, method, path, **options)()
        scanner = EventScanner(reply.content)
        print(" ".join(f"{method} {path}: {reply.status_code} {reply.text[:500]}".split()), flush=True)
        self._on_reply(
            path,
            Reply(scanner.error_code or reply.status_code, scanner.error or reply.text, bool(scanner.error)),
        )
        return reply


def failed_assertion(
    test: Mapping[str, Any],
    folder: Path,
    serve: Callable[[], Served],
    on_reply: Callable[[str, Reply], None],
) -> str | None:
    """Return the message of the assertion that fails, if one does. `serve` starts the next engine."""
    for name in ("pytest", "pytest_vllm_repro"):
        sys.modules[name] = _Absent(name)  # type: ignore[assignment]
    vars(sys.modules["pytest_vllm_repro"])["assert_keeps_promises"] = assert_keeps_promises
    path = str(folder / test["file"])
    function = runpy.run_path(path)[test["function"]]
    arguments = dict(test["parameters"])
    if "vllm_engine" in test["fixtures"]:
        arguments["vllm_engine"] = _Engine(serve(), on_reply)
    if "vllm_serve" in test["fixtures"]:
        arguments["vllm_serve"] = lambda *args, **flags: _Engine(serve(), on_reply)
    _Absent.is_running = True
    try:
        function(**arguments)
    except AssertionError as error:
        # Only pytest gives a bare assertion a message, so the recorded one is known by its line.
        where = traceback.extract_tb(error.__traceback__)[-1]
        is_recorded = (where.filename, where.lineno) == (path, test["line"])
        return str(error) or (test["message"] if is_recorded else f"line {where.lineno} of the test")
    return None
