"""What a running script says of itself, and when that is a hang, for the plugin and for `repro.sh` alike."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any


class ScriptProgress:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: list[dict[str, Any]] = []
        self._since = time.monotonic()

    def look(self) -> None:
        now = [json.loads(file.read_bytes()) for file in sorted(self._folder.glob("*.json"))]
        if now != self._seen:
            self._seen = now
            self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def get(self, fact: str) -> Any:
        """Return a fact from whichever of the script's processes has stated it."""
        return next((facts[fact] for facts in self._seen if facts.get(fact)), None)

    @property
    def owes_progress(self) -> bool:
        """Otherwise it may be loading a model, or doing work of its own."""
        return bool(self.get("pending") or self.get("ended"))

    def overdue(self, start: float, hang: float) -> str | None:
        # Stopping an engine gives no tokens, and on a busy host it can take as long as starting one.
        allowed = max(start, hang) if self.get("ended") else hang if self.get("pending") else start
        if time.monotonic() - self._since <= allowed:
            return None
        if self.get("ended"):
            return f"hung: its process was still there {allowed:g} s after its code had ended"
        if self.get("pending"):
            return f"hung: no token for {hang:g} s with a request pending"
        return f"neither sent a request nor ended for {start:g} s (--vllm-start-timeout)"
