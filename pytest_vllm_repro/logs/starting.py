"""Follows the log of an engine that is starting. `repro.sh` runs this too, so it needs only Python."""

from __future__ import annotations

import re
import time
from pathlib import Path

from pytest_vllm_repro.facts.lines import STAGES

_BAR = (
    r"(?:^|(?<=[\r\n])|(?<=\d\) ))(?P<title>[A-Za-z][\w ().,/-]{0,80}): +\d+%"
    r"(?:\|[^|\r\n]*\|| Completed \|) *(?P<done>[\w.]+)/(?P<of>[\w.]+) \["
)
_SIGNS = re.compile("|".join([_BAR, *(f"({sign})" for sign in STAGES.values())]))
_LONGEST_SIGN = 300
# A start that is over within this time says nothing.
_QUIET_SECONDS = 20
_SECONDS_BETWEEN_NEWS, _SECONDS_BETWEEN_REMINDERS = 10, 60


class StartWatch:
    """Only a step that is new counts as progress, so an engine that repeats itself has made none."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._offset = 0
        self._unfinished = ""
        self._seen: set[tuple[str, str]] = set()
        self._stage = self._shown = ""
        self._began = time.monotonic()
        self._shown_at = self._began + _QUIET_SECONDS - _SECONDS_BETWEEN_NEWS
        self.step = "importing vLLM"

    def has_advanced(self) -> bool:
        """Read what the log has gained, and return whether that shows a new step."""
        with self._log.open("rb") as file:
            file.seek(self._offset)
            gained = file.read()
        if not gained:
            return False
        self._offset += len(gained)
        text, known = self._unfinished + gained.decode(errors="replace"), len(self._seen)
        # A progress bar's latest state has no line end yet, so it is read now and again with the next part.
        self._unfinished = re.split(r"[\r\n]", text[-_LONGEST_SIGN:])[-1]
        for sign in _SIGNS.finditer(text):
            if not sign["title"]:
                self._stage = list(STAGES)[(sign.lastindex or 0) - len(_SIGNS.groupindex) - 1]
            if (self._stage, _step_key(sign)) not in self._seen:
                self._seen.add((self._stage, _step_key(sign)))
                self.step = _describe_bar(sign) if sign["title"] else self._stage
        return len(self._seen) > known

    def news(self) -> str | None:
        """Return the step and the time so far, if a user who is waiting should hear of them now."""
        now = time.monotonic()
        pause = _SECONDS_BETWEEN_REMINDERS if self.step == self._shown else _SECONDS_BETWEEN_NEWS
        if now - self._shown_at < pause:
            return None
        self._shown, self._shown_at = self.step, now
        return f"{self.step} ({now - self._began:.0f} s)"


def _step_key(sign: re.Match[str]) -> str:
    return _describe_bar(sign) if sign["title"] else sign[0]


def _describe_bar(sign: re.Match[str]) -> str:
    title = sign["title"]
    lowered = title if title[:2].isupper() else title[0].lower() + title[1:]
    if sign["done"] == sign["of"]:
        return f"after {lowered}"
    return f"{lowered}: {sign['done']} of {sign['of']}"
