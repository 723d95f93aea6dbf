"""Calls into `guest/ray_link.py`, which runs in a build's interpreter because pytest never imports Ray."""

import contextlib
import itertools
import json
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from pytest_vllm_repro.clusters.remote.address import client_env
from pytest_vllm_repro.process.environment import ALWAYS, inherited_environment, merge
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import GUEST_DIR

_USUAL_SECONDS = 120.0


class RayCallError(Blocked):
    """The cluster or one of its nodes refused a call, or did not answer it."""


class RayConnection:
    def __init__(self, python: Path, extras: Path | None, address: str) -> None:
        own = {"PYTHONSAFEPATH": "1", **({"PYTHONPATH": str(extras)} if extras else {})}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, GUEST_DIR / "ray_link.py", address],
            env=merge(inherited_environment(), ALWAYS, client_env(address), own),
            cwd="/",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C must leave it to pytest to stop the engine first.
        )
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Any]] = {}
        self._lock = threading.Lock()
        self._ended: str | None = None
        threading.Thread(target=self._read_replies, name="vllm-ray-link", daemon=True).start()

    def start(self, method: str, *args: object) -> Future[Any]:
        reply: Future[Any] = Future()
        with self._lock:
            if self._ended:
                reply.set_exception(RayCallError(self._ended))
                return reply
            number = next(self._numbers)
            self._pending[number] = reply
            assert self._process.stdin
            with contextlib.suppress(BrokenPipeError):  # The reader then fails every pending call.
                self._process.stdin.write(json.dumps({"id": number, "method": method, "args": args}).encode())
                self._process.stdin.write(b"\n")
                self._process.stdin.flush()
        return reply

    def call(self, method: str, *args: object, timeout: float = _USUAL_SECONDS) -> Any:
        return wait(self.start(method, *args), timeout)

    def close(self) -> None:
        """Disconnect, after which Ray drops this job's actors and placement group."""
        self._process.kill()
        self._process.wait()

    def _read_replies(self) -> None:
        assert self._process.stdin
        assert self._process.stdout
        with self._process.stdout as replies, contextlib.suppress(ValueError):  # a line that was cut short
            for reply in map(json.loads, replies):
                pending = self._pending.pop(reply["id"])
                if "error" in reply:
                    pending.set_exception(RayCallError(" ".join(reply["error"].split())[:900]))
                else:
                    pending.set_result(reply["result"])
        with self._lock, self._log, contextlib.suppress(BrokenPipeError), self._process.stdin:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines() or ["it gave no reason"]
            self._ended = f"the connection to Ray ended: {lines[-1][:300]}"
            for pending in self._pending.values():
                pending.set_exception(RayCallError(self._ended))


def wait(reply: Future[Any], timeout: float) -> Any:
    try:
        return reply.result(timeout)
    except TimeoutError:
        raise RayCallError(f"no answer in {timeout:g} s") from None
