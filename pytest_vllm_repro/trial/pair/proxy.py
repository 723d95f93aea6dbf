"""The HTTP server in front of a prefill/decode pair."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx

from pytest_vllm_repro.engine.values import note_values_read
from pytest_vllm_repro.guest.replay.player import OWN_AGENT
from pytest_vllm_repro.support.errors import ReproError
from pytest_vllm_repro.verdict.faults import EngineFault

Forward = Callable[[str, dict[str, Any]], httpx.Response]


class Proxy(ThreadingHTTPServer):
    """Hands each POST's path and JSON to `forward`. A streamed reply is passed on whole, at its end."""

    request_queue_size = 1024

    def __init__(self, forward: Forward) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.forward = forward
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.05], name="vllm-proxy", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Proxy

    def do_POST(self) -> None:
        reply = self._reply()
        if reply.is_success and self.headers.get("User-Agent") != OWN_AGENT:
            note_values_read()
        with suppress(ConnectionError):  # The client gave up.
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers.get("Content-Type", "application/json"))
            self.send_header("Content-Length", str(len(reply.content)))
            self.end_headers()
            self.wfile.write(reply.content)

    def _reply(self) -> httpx.Response:
        try:
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return _error(400, "the proxy takes a JSON object, with a Content-Length")
        try:
            return self.server.forward(self.path, body)
        except (EngineFault, ReproError, httpx.HTTPError) as error:
            return _error(502, str(error))

    def log_message(self, format: str, *args: Any) -> None:
        """The engines' own records hold every request."""


def _error(status: int, message: str) -> httpx.Response:
    return httpx.Response(status, json={"error": {"message": message}})
