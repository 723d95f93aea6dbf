"""Questions that a build's own parser answers, with no engine."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytest_vllm_repro.builds.build import Build, digest
from pytest_vllm_repro.process.environment import merge
from pytest_vllm_repro.process.launcher import Command
from pytest_vllm_repro.process.tree import TICK
from pytest_vllm_repro.support.errors import Blocked
from pytest_vllm_repro.support.paths import GUEST_DIR, cache_dir, replace_file
from pytest_vllm_repro.support.spelling import did_you_mean
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.verdict.faults import Fault, FaultKind

# A folder of its own, so that nothing else of ours can shadow one of the build's modules.
_GUEST_ENV = {"PYTHONPATH": str(GUEST_DIR / "preflight"), "PYTHONSAFEPATH": "1"}


def ask(engines: TrialEngines, command: Command, question: str, *, may_fork: bool = True) -> Any:
    """Return the build's answer to one of the questions of guest/preflight/vllm_repro_preflight.py."""
    report = engines.launcher.folder / f"{command.name}.json"
    report.touch()  # A container sees only the paths that exist.
    args, env = [str(report), question, *command.args], merge(command.env, _GUEST_ENV)
    asking = replace(command, module="vllm_repro_preflight", args=args, env=env)
    running = engines.launcher.start(asking, may_fork=may_fork)
    deadline = time.monotonic() + engines.deadlines.start
    while not any(end.root for end in running.tree.exits()) and time.monotonic() < deadline:
        time.sleep(TICK)
    running.tree.stop()
    try:
        return json.loads(report.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        last_words = running.log.read_text(encoding="utf-8", errors="replace")[-500:]
        raise Blocked(
            f"the build died, or took over {engines.deadlines.start:g} s (--vllm-start-timeout), "
            f"before it answered. Its last words: {last_words}"
        ) from None


def serve_flags(build: Build, packages: tuple[str, ...], lease: Callable[[], TrialEngines]) -> list[str]:
    """Return the options of `vllm serve`. It takes an import of vLLM, so each build is asked once."""
    cached = cache_dir() / "flags" / digest(build.id, packages)
    with suppress(OSError):
        return cached.read_text(encoding="utf-8").split()
    engines = lease()
    engines.launcher.progress(f"{build.spec.label}: asking for its options")
    command = engines.launcher.command("flags", "", ["serve", "model"], engines.launcher.lease.env(None))
    flags: list[str] = ask(engines, command, "flags", may_fork=False)
    with suppress(OSError):
        replace_file(cached, "\n".join(flags).encode())
    return flags


def with_near_flags(fault: Fault, engines: TrialEngines, packages: tuple[str, ...]) -> Fault:
    """For a command line that vLLM refused, add what its unknown options may have been meant to be."""
    unknown = re.findall(r"(?<!\S)--[\w-]+", fault.summary.partition("unrecognized arguments:")[2])
    is_vllms = all(server.program.takes_vllm_options for server in engines.servers)
    if fault.kind is not FaultKind.REJECTED or not (unknown and is_vllms):
        return fault
    try:
        known = serve_flags(engines.launcher.build, packages, lambda: engines)
    except Blocked:
        return fault
    advice = "".join(did_you_mean(flag, known) for flag in unknown if flag not in known)
    return replace(fault, summary=f"{fault.summary}.{advice}") if advice else fault
