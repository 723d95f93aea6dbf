"""Failures that come from the host's resources, network, CUDA toolkit or driver, and not from vLLM."""

import re
import shutil
from contextlib import suppress

from pytest_vllm_repro.verdict.faults import Fault
from pytest_vllm_repro.verdict.remedy import Remedy, remedies_for

_COMPILING = re.compile(
    r"(?i)ninja|nvcc|nvrtc|ptxas|flashinfer/(jit/|compilation_context)|triton/runtime/build|_inductor/cpp"
)
_LOG_TAIL_BYTES = 1 << 22
# vLLM's executor for several devices takes 160 MiB for its queue alone.
_LEAST_SHARED_MEMORY = 256 << 20


def host_trouble(fault: Fault) -> str | None:
    """Return the fix, if this fault is the host's."""
    if fault.cause:
        said, frames = "\n".join((str(fault.cause), *fault.reasons)), fault.cause.frames
    else:
        # A refusal may quote the request, which can say anything.
        said, frames = fault.reply if (fault.status or 0) >= 500 else "", ()
    groups = ["host", *["host_at_start"] * (fault.phase == "start"), *["small_shm"] * _lacks_shared_memory()]
    for group in groups:
        if remedy := next(remedies_for(said, frames, with_group=group), None):
            return remedy.advice({})
    if not any(map(_COMPILING.search, (said, *(frame.file for frame in frames)))):
        return None
    # The compiler's own words come after commands that are longer than a cause's message may be.
    remedy = next(remedies_for(f"{said}\n{_log_tail(fault)}", frames, with_group="compiler"), None)
    return f"Compiling a kernel failed: {_rest_of_line(remedy)}\n{remedy.advice({})}" if remedy else None


def _lacks_shared_memory() -> bool:
    with suppress(OSError):
        return shutil.disk_usage("/dev/shm").free < _LEAST_SHARED_MEMORY
    return False


def _rest_of_line(remedy: Remedy) -> str:
    found = remedy.found
    return found.string[found.start() : found.end() + 100].partition("\n")[0].strip()


def _log_tail(fault: Fault) -> str:
    if fault.log is None or not fault.log.exists():
        return ""
    with fault.log.open("rb") as log:
        log.seek(max(0, fault.log.stat().st_size - _LOG_TAIL_BYTES))
        return log.read().decode(errors="replace")
