"""What a trial on simulated cards can honestly claim."""

import re

from pytest_vllm_repro.simulator.report import SimulatorReport
from pytest_vllm_repro.verdict.faults import KERNEL_FRAME, Fault, FaultKind
from pytest_vllm_repro.verdict.judge import Judgement, Verdict

_ABOUT_REPLIES = (FaultKind.BODY, FaultKind.GARBAGE, FaultKind.CHANGED)
_STRAY_ACCESSES = ("SIGSEGV", "SIGBUS")
_TIMEOUT = re.compile(r"Timeout|timed out")
# The simulator's functions that only hand on an error of torch, Triton or a real launcher.
_HANDS_ON = frozenset(
    {"launch_only", "raise_device_error", "on_card", "_require_code_for_card", "_allocate", "_load_cublas"}
)


def on_simulated_cards(
    judgement: Judgement, report: SimulatorReport, *, needs_values: bool, stacks: str
) -> Judgement:
    """`judgement` is what a real card would get for the same events. `stacks` were taken at a hang."""
    fault = judgement.fault
    if report.gaps:
        return Judgement(Verdict.BLOCKED, f"not simulated: {report.gaps[0]}", fault)
    if not judgement.is_fair:
        return judgement
    untrue = report.why_values_are_untrue
    if untrue and needs_values and (fault is None or _may_rest_on_values(fault)):
        return Judgement(Verdict.SKIPPED, f"needs true values, and {untrue}")
    if fault is None:
        return judgement
    if _may_be_slowness(judgement, fault, stacks):
        doubt = "The simulation may only have been slow. Allow it more time, or use a real card."
    elif _began_in_simulator(fault):
        doubt = "This began in the simulator's own code, so it says nothing about vLLM. Use a real card."
    elif _is_untraced_stray_access(fault):
        doubt = "No Python stack shows whether this was vLLM's code or the simulator's. Use a real card."
    elif untrue and _may_rest_on_values(fault):
        doubt = (
            f"This may rest on untrue values, since {untrue}. "
            "If the test needs true values, mark it with needs_values."
        )
    elif report.guesses and judgement.verdict is Verdict.FAILED and fault.cause:
        doubt = f"This may rest on {report.guesses[0]}, which was given zeros, since {untrue}."
    else:
        return judgement
    return Judgement(Verdict.BLOCKED, f"{judgement.reason}\n{doubt}", fault)


def _may_rest_on_values(fault: Fault) -> bool:
    """An error status, and an engine that does not generate, are what they are whatever the values."""
    return fault.is_scripts_own or (fault.kind in _ABOUT_REPLIES and fault.status is None and not fault.log)


def _began_in_simulator(fault: Fault) -> bool:
    innermost = fault.cause.frames[-1:] if fault.cause else ()
    return any(
        "vllm_repro_simulator/" in frame.file and frame.function not in _HANDS_ON for frame in innermost
    )


def _is_untraced_stray_access(fault: Fault) -> bool:
    cause = fault.cause
    return bool(
        cause
        and cause.exception in _STRAY_ACCESSES
        and not any(frame.file.endswith(".py") for frame in cause.frames)
    )


def _may_be_slowness(judgement: Judgement, fault: Fault, stacks: str) -> bool:
    if judgement.verdict is Verdict.FAILED:
        return fault.kind is FaultKind.HANG or bool(_TIMEOUT.search(fault.summary))
    return fault.kind is FaultKind.HANG and bool(re.search(KERNEL_FRAME, stacks))
