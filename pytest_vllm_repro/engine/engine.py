"""An engine, as a test sees it."""

from collections.abc import Mapping
from typing import Any

import httpx

from pytest_vllm_repro.engine.client import metric_value
from pytest_vllm_repro.engine.server import Server
from pytest_vllm_repro.engine.values import note_metric_read
from pytest_vllm_repro.guest.replay.endpoint import Endpoint
from pytest_vllm_repro.support.errors import BadInput


class Engine(Endpoint):
    """Requests return the `httpx.Response`, whatever its status, and raise if the engine dies or hangs."""

    _lacking = BadInput

    def __init__(self, server: Server) -> None:
        self._server = server

    def __repr__(self) -> str:
        return f"<Engine {self.model} at {self.url}>"

    @property
    def url(self) -> str:
        return self._server.client.url

    @property
    def model(self) -> str:
        """The name under which the model is served."""
        return self._server.signs.model

    @property
    def log(self) -> str:
        """Everything that the engine's processes have written so far."""
        return self._server.running.log.read_text(encoding="utf-8", errors="replace")

    @property
    def _headers(self) -> Mapping[str, str]:
        return self._server.client.headers

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        return self._server.for_test(self._server.post(path, method=method, **options))

    def metric(self, name: str) -> float:
        """Return a sample from `/metrics`, summed over its labels. An unknown name is a `LookupError`."""
        note_metric_read(name)
        return metric_value(self._server.client.get("/metrics", timeout=30).text, name)

    def stop(self) -> None:
        """End the engine before the test does, to free its devices. It must still generate first."""
        try:
            self._server.prove_alive()
        finally:
            self._server.shut_down()
