"""Performs a recorded step in place of the test's body, and raises the fault that the body would meet."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from pytest_vllm_repro.checks.memory_growth import own_bytes, parts_of_round, watch_memory
from pytest_vllm_repro.guest.replay.player import OWN_MODEL, Reply, Step, play
from pytest_vllm_repro.guest.replay.rules import arrivals
from pytest_vllm_repro.trial.playback import send_step
from pytest_vllm_repro.trial.replay.engines import ReplayedEngine
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind, mute_fault

# With one of these, the request never came near the code that had failed.
_TURNED_AWAY = (HTTPStatus.UNAUTHORIZED, HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED)


def perform(engine: ReplayedEngine, step: Step) -> Reply | None:
    if step["kind"] == "Check":
        if not own_bytes(os.getpid()):
            raise OSError("this kernel's /proc does not show the memory of processes")
        checks = {"assert_no_leak": _check_growth, "assert_memory_released": _check_release}
        checks[step["name"]](engine, step["options"])
        return None
    log_size, reply = engine.running.log.stat().st_size, send_step(engine, step, _is_failure)
    if not step["number"] and reply.status == 200:
        engine.watch.death.healthy_until = log_size
    elif not step["number"] and step["status"] == 200:
        raise EngineFault(mute_fault(engine.name, str(reply), engine.running.log))
    return reply


def _is_failure(step: Step, reply: Reply) -> bool:
    """Return whether the test would have failed on this reply, as far as the recorded one tells."""
    if step.get("number") == 0 or step.get("is_earlier"):
        return False
    was, status = step["status"], reply.status
    if status is None:
        return bool(was) and step.get("leaves_after") is None
    # An error that the test accepted is none, nor is one that has taken the place of a crash.
    is_worse = was is not None and status >= 400 and status // 100 > was // 100
    is_same_failure = bool(step.get("blamed")) and (status == was or status >= 500)
    return is_worse or is_same_failure or (status in _TURNED_AWAY and status != was)


def _check_growth(engine: ReplayedEngine, options: Mapping[str, Any]) -> None:
    asking = {"max_tokens": options["load"]["output_tokens"], "ignore_eos": True, "temperature": 0}
    request = {"path": "/v1/completions", "status": 200, "ended": None}

    def run_round(number: int, one_by_one: bool) -> dict[str, int]:
        for load in parts_of_round(options["load"], number, one_by_one):
            steps = [
                {**request, "sent": at, "body": {"model": OWN_MODEL, "prompt": prompt, **asking}}
                for at, prompt in arrivals(
                    float(load["rate"]), load["count"], load["input_tokens"], load["seed"]
                )
            ]
            play(steps, lambda step: send_step(engine, step, _is_failure))
        return {"the host": _memory(engine), **_gpu_memory()}

    if fault := watch_memory(run_round, options["load"]["count"], options["kib_per_request"])[1]:
        raise EngineFault(fault)


def _check_release(engine: ReplayedEngine, options: Mapping[str, Any]) -> None:
    engine.prove_alive()
    engine.watch.end()
    if not engine.stopped:
        os.kill(engine.running.tree.pid, signal.SIGTERM)
    deadline = time.monotonic() + options["seconds"]
    while (held := _memory(engine)) and time.monotonic() < deadline:
        time.sleep(0.1)
    engine.shut_down()
    if held:
        summary = f"{options['seconds']:g} s after SIGTERM to the server, {held >> 20} MiB are still held"
        raise EngineFault(Fault(FaultKind.LEAK, summary))


def _memory(engine: ReplayedEngine) -> int:
    return sum(own_bytes(process.pid) for process in engine.running.tree.processes())


def _gpu_memory() -> dict[str, int]:
    """Return the bytes in use on the visible cards. Other people's work on the rest is no leak."""
    if not shutil.which("nvidia-smi"):
        return {}
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    query += [f"--id={visible}"] if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) else []
    lines = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return {f"GPU {index}": int(mib) << 20 for index, mib in enumerate(lines) if mib.isdigit()}
