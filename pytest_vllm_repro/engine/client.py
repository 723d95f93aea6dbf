"""HTTP to one engine. What goes to `url` is recorded, whoever sends it."""

import difflib
import re
from concurrent.futures import Future
from typing import Any

import httpx

from pytest_vllm_repro.engine.traffic.recording import PROBE_AGENT
from pytest_vllm_repro.engine.traffic.relay import Relay
from pytest_vllm_repro.guest.replay.endpoint import loopback_client, prepare
from pytest_vllm_repro.guest.replay.player import in_thread
from pytest_vllm_repro.guest.replay.rules import metric_samples


class Client:
    def __init__(self, port: int, api_key: str | None) -> None:
        self.port = port
        """The engine's own."""
        self._relay = Relay(port)
        self.url = f"http://127.0.0.1:{self._relay.port}"
        self.public_ports = [self._relay.port]
        """Where a test reaches it: `url`, and any proxy in front."""
        self.recording = self._relay.recording
        self.headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = loopback_client(self.url, self.headers)

    def get(self, path: str, *, timeout: float) -> httpx.Response:
        """Ask the engine's own port, so that nothing is recorded."""
        return self._http.get(f"http://127.0.0.1:{self.port}{path}", timeout=timeout)

    def start_post(
        self, path: str, *, probe: bool = False, method: str = "POST", **options: Any
    ) -> Future[httpx.Response]:
        """Send from a thread, so that the caller can give up on an engine that will never answer."""
        if probe:
            options["headers"] = {**options.get("headers", {}), "user-agent": PROBE_AGENT}
        return in_thread(prepare(self._http, method, path, **options))

    def is_busy(self) -> bool:
        self._relay.catch_up()
        return self.recording.is_busy

    def close(self) -> None:
        self._relay.close()
        self._http.close()


def metric_value(page: str, name: str) -> float:
    """Return a metric, summed over its labels. One that is declared, but has had no labels yet, is 0."""
    if samples := metric_samples(page, name):
        return sum(samples)
    endings = {"histogram": ("_bucket", "_count", "_sum"), "summary": ("_count", "_sum")}
    families = re.findall(r"(?m)^# TYPE (\S+) (\w+)", page)
    known = {family + ending for family, kind in families for ending in endings.get(kind, [""])}
    if name in known:
        return 0.0
    known.update(re.findall(r"(?m)^[A-Za-z_:][\w:]*", page))
    near = ", ".join(difflib.get_close_matches(name, known, n=5, cutoff=0.5))
    advice = (
        f"the nearest names are {near}" if near else "see its /metrics, and remove any --disable-log-stats"
    )
    raise LookupError(f"the engine exports no metric {name!r}; {advice}")
