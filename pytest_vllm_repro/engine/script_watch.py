"""Watches a script. It may start and stop engines as it likes, and has to end with status 0."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_vllm_repro.engine.death import DeathWatch
from pytest_vllm_repro.engine.watch import Watch
from pytest_vllm_repro.guest.replay.progress import ScriptProgress
from pytest_vllm_repro.logs.cause import Cause, Frame
from pytest_vllm_repro.verdict.faults import Fault, FaultKind, Phase

if TYPE_CHECKING:
    from pytest_vllm_repro.process.tree import Exit


class ScriptDeathWatch(DeathWatch):
    @cached_property
    def progress(self) -> ScriptProgress:
        return ScriptProgress(Path(self._running.command.args[0]))

    @property
    def end(self) -> Exit | None:
        return next((end for end in self._running.tree.exits() if end.root), None)

    def is_dead(self) -> bool:
        # Read in the reverse of the order of writing, so that a later sign never comes without its cause.
        end = self.end
        self.progress.look()
        self._scan_log()
        said = any(map(self.progress.get, ("raised", "wants_input", "cannot_count")))
        has_failed = end is not None and (end.code != 0 or not self.progress.get("uses_vllm"))
        return bool(said or has_failed or self._has_last_words)

    @property
    def _has_last_words(self) -> bool:
        return self._last_words is not None and self._last_words["ended"] is None

    def diagnose(self, phase: Phase) -> Fault:
        name, log, end = self._signs.model, self._running.log, self.end
        phase, own = "serving" if self.progress.get("steps") else "start", self._own_cause()
        if mistake := self._mistake(own):
            return Fault(FaultKind.INTERFERENCE, f"{name} {mistake}", phase, log=log)
        if own is None and end and (end.code or 0) > 0:
            own = Cause("SystemExit", str(end.code))
        cause = own
        if own is None or self._has_last_words or any(map(self._signs.is_vital, self._running.tree.exits())):
            fault = super().diagnose(phase)
            if fault.kind is FaultKind.INTERFERENCE:
                return fault
            cause = fault.cause or own
        is_its_own = bool(cause and not any("/vllm/" in frame.file for frame in cause.frames[-1:]))
        return Fault(
            FaultKind.CRASH,
            f"{name} died: {cause or 'its log names no cause'}",
            phase,
            cause,
            log,
            engine=self._running.command.name,
            is_scripts_own=cause is own and is_its_own,
        )

    def _own_cause(self) -> Cause | None:
        raised = self.progress.get("raised")
        frames = tuple(Frame(*frame) for frame in raised["frames"]) if raised else ()
        return Cause(raised["exception"], raised["message"], frames) if raised else None

    def _mistake(self, own: Cause | None) -> str | None:
        """Return why the script's end says nothing about vLLM."""
        if self.progress.get("wants_input"):
            return "waits for input, and nobody is there to type it. Put the input in the script."
        if own and own.exception == "SystemExit" and own.frames[-1].file.endswith("/argparse.py"):
            return "refused its arguments; see its log. Give them defaults, or pass them with vllm_script."
        lacks = own and own.exception == "ModuleNotFoundError" and re.search(r"'(?!vllm\b)\w+", own.message)
        if own and lacks and not any("-packages/" in frame.file for frame in own.frames):
            return (
                f"imports {lacks[0]}', which this build lacks. Remove the import, "
                "or run the script from a test that is marked with needs_packages."
            )
        if lost := self.progress.get("cannot_count"):
            return f"cannot be watched for hangs, because this vLLM has no {lost}. Update pytest-vllm-repro."
        if not self.progress.get("uses_vllm"):
            return f"ended{f' with {own},' if own else ''} before it imported vLLM, so it shows nothing."
        return None


class ScriptWatch(Watch):
    death: ScriptDeathWatch
    _death_type = ScriptDeathWatch

    def _is_overdue(self) -> bool:
        self._compile.sample()
        if self._compile.is_compiling:
            return super()._is_overdue()
        if self.phase == "start" and self._start.has_advanced():
            self._restart_deadline()
        self.phase = "serving" if self.death.progress.owes_progress else "start"
        self._lateness = self.death.progress.overdue(
            self._conditions.start_seconds, self._conditions.hang_seconds
        )
        return self._lateness is not None and self.death.end is None

    def _restart_deadline(self) -> None:
        self.death.progress.restart()

    def _progress_mark(self) -> object:
        return self.death.progress.get("steps")

    def _describe_hang(self) -> str:
        return f"{Path(self._running.command.args[1]).name} {self._lateness}"
