"""Runs a user's own command in a build, on the terminal, under the supervisor that an engine has."""

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pytest_vllm_repro.process.environment import ALWAYS, left_out_for_engines, merge
from pytest_vllm_repro.process.launcher import Command, Launcher
from pytest_vllm_repro.process.tree import TICK, ProcessTree, scratch_dir
from pytest_vllm_repro.support.errors import BadInput, Blocked

_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SENT_BY_THE_TERMINAL = 0x80  # SI_KERNEL
_SECONDS_TO_END = 10
# These would point the build's interpreter at another one's packages.
_OF_OUR_PYTHON = ("PYTHONHOME", "VIRTUAL_ENV")


class _AttachedTree(ProcessTree):
    """Its root has our standard streams and our process group, so the terminal treats it as it treats us."""

    def _start_supervisor(self, plan: dict[str, Any], descriptors: Sequence[int]) -> int:
        streams = [os.dup(stream) for stream in range(3)]
        try:
            plan = {**plan, "terminal": {"streams": streams, "group": os.getpgrp()}}
            return super()._start_supervisor(plan, [*descriptors, *streams])
        finally:
            for stream in streams:
                os.close(stream)


def run_attached(
    launcher: Launcher, words: Sequence[str], env: dict[str, str], on_tick: Callable[[], None]
) -> int:
    """Return the command's exit status, as a shell gives it. Whatever the command leaves running is ended."""
    own = {name: value for name, value in left_out_for_engines().items() if name not in _OF_OUR_PYTHON}
    defaults = {name: value for name, value in ALWAYS.items() if name not in (*os.environ, "NO_COLOR")}
    chosen = merge(defaults, launcher.lease.env(), own, env)
    command = Command("exec", words[0], words[1:], chosen, scratch_dir(launcher.lease))
    environment = launcher.with_simulator(launcher.environment(command), command)
    if launcher.extras:
        first, _, others = environment["PATH"].partition(os.pathsep)
        environment["PATH"] = os.pathsep.join([first, str(launcher.extras / "bin"), others])
    if shutil.which(words[0], path=environment["PATH"]) is None:
        raise BadInput(f"{words[0]} is no program in the build or on PATH. If a package has it, add --with.")
    sys.stdout.flush()
    log = launcher.folder / "supervisor.log"
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        tree = _AttachedTree(words, env=environment, log=log, lease=launcher.lease, scratch=command.scratch)
        status = _wait(tree, on_tick)
        tree.stop()
        return status
    finally:
        while signal.sigtimedwait(_PASSED_ON, 0):
            pass  # These were meant for the command.
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _wait(tree: ProcessTree, on_tick: Callable[[], None]) -> int:
    give_up_at = float("inf")
    while time.monotonic() < give_up_at:
        is_lost = tree.supervisor_lost
        for end in tree.exits():
            if end.root and end.code is not None:
                return end.code if end.code >= 0 else 128 - end.code
        if is_lost:
            raise Blocked("something outside killed the command's supervisor, so the command was ended")
        on_tick()
        if arrived := signal.sigtimedwait(_PASSED_ON, TICK):
            if arrived.si_code != _SENT_BY_THE_TERMINAL or arrived.si_signo == signal.SIGHUP:
                with suppress(ProcessLookupError):
                    os.kill(tree.pid, arrived.si_signo)
            if arrived.si_signo in (signal.SIGTERM, signal.SIGHUP):
                give_up_at = min(give_up_at, time.monotonic() + _SECONDS_TO_END)
    return 128 + signal.SIGKILL
