"""Memory that keeps growing under load, or stays held after the server is gone."""

import time
from contextlib import suppress
from dataclasses import asdict

import psutil

from pytest_vllm_repro.checks.load import Load
from pytest_vllm_repro.checks.memory_growth import own_bytes, parts_of_round, watch_memory
from pytest_vllm_repro.engine.engine import Engine
from pytest_vllm_repro.engine.server import Server
from pytest_vllm_repro.hardware.device import MIB
from pytest_vllm_repro.hardware.inventory import usage
from pytest_vllm_repro.hardware.leases.recovery import unrecovered
from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind


def assert_no_leak(engine: Engine, load: Load, *, kib_per_request: float = 32) -> dict[str, list[int]]:
    """Repeat `load` with new prompts until memory settles, and raise the `Leak` symptom if it never does.

    Returns the bytes in use after each round, on the host and on each device.
    """
    if not kib_per_request > 0:
        raise BadInput(f"kib_per_request={kib_per_request!r}: give the growth to tolerate, above 0")
    server = engine._server
    server.covers.require_memory_growth()

    def run_round(number: int, one_by_one: bool) -> dict[str, int]:
        for part in parts_of_round(asdict(load), number, one_by_one):
            Load(**part).run(engine)
        return _memory(server)

    # JSON has no infinity.
    stored = asdict(load) | {"rate": str(load.rate)}
    with server.checking("assert_no_leak", load=stored, kib_per_request=kib_per_request):
        history, fault = watch_memory(run_round, load.count, kib_per_request)
    if fault:
        raise EngineFault(fault)
    return history


def assert_memory_released(engine: Engine, *, seconds: float = 60) -> None:
    """Stop the test's only engine as an operator would, with SIGTERM to its API server alone.

    Raises the `Leak` symptom if its processes or its device memory are still there after `seconds`.
    """
    server = engine._server
    with server.checking("assert_memory_released", seconds=seconds):
        server.prove_alive()
    server.watch.end()
    try:
        # Only a living member of the tree: once the server has ended, its pid may be another program's.
        for process in server.running.tree.processes():
            if process.pid == server.running.tree.pid:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
        deadline = time.monotonic() + seconds
        while (held := _still_held(server)) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        server.shut_down()
    if held:
        summary = f"{seconds:g} s after SIGTERM to the server, memory is still held by {', '.join(held)}"
        raise EngineFault(Fault(FaultKind.LEAK, summary, log=server.running.log))


def _memory(server: Server) -> dict[str, int]:
    used = {"the host": sum(own_bytes(process.pid) for process in server.running.tree.processes())}
    if not used["the host"]:
        server.prove_alive()
        raise Blocked("cannot read the memory of the engine's processes in /proc, so a leak would go unseen")
    for device in server.lease.devices:
        if now := usage(device.uuid):
            used[device.title] = now.used
    return used


def _still_held(server: Server) -> list[str]:
    lease, holders = server.lease, []
    for process in server.running.tree.processes():
        with suppress(psutil.Error):
            if size := own_bytes(process.pid):
                holders.append(f"{process.name()} ({size // MIB} MiB)")
    behind = unrecovered(lease._ticket)
    return holders + [device.title for device in lease.devices if device.uuid in behind]
