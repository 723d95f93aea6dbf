"""What went wrong first in a trial whose body has ended."""

import time
from dataclasses import replace

from pytest_vllm_repro.trial.blame import reply_behind
from pytest_vllm_repro.trial.engines import TrialEngines
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind, body_fault, http_fault

# A death shows in the process table this long after the test can have noticed it.
_DEATH_NOTICED_SECONDS = 0.15


def observed_fault(
    engines: TrialEngines | None, error: BaseException | None, since: float, *, judges_answers: bool = False
) -> Fault | None:
    """Return the fault, or None if the body passed and every engine then generates. It began at `since`."""
    if engines is None:
        return None if error is None else body_fault(error)
    engines.test_began = since
    if error is None:
        return engines.fault() or fault_when_probed(engines)
    if isinstance(error, EngineFault):
        first = engines.fault() or error.fault
        # The body may have added to the account of the same fault, as a load does with its count.
        return error.fault if replace(error.fault, summary=first.summary) == first else first
    time.sleep(_DEATH_NOTICED_SECONDS)
    if fault := engines.fault():
        return fault
    reply = reply_behind(error, [server.client for server in engines.servers], since)
    engines.blamed = reply or engines.blamed
    own = body_fault(error)
    if reply:
        own = http_fault(
            reply.path, reply.outcome, reply.outcome_text, in_stream=reply.outcome != reply.status
        )
    if judges_answers and reply is None and isinstance(error, AssertionError) and engines.has_served:
        # Without a message of its own, pytest's account of the operands has to do.
        own = replace(own, assertion=str(error).partition("\nassert ")[0])
    elif (reply is None and isinstance(error, AssertionError | TimeoutError)) or not isinstance(
        error, Exception
    ):
        return own
    # A bad reply or a broken connection may be the first sign of a dying or hung engine.
    probed = fault_when_probed(engines)
    if probed is not None and probed.kind is FaultKind.BODY:
        return replace(probed, summary=f"{own.summary}; then {probed.summary}")
    return probed or own


def fault_when_probed(engines: TrialEngines) -> Fault | None:
    try:
        engines.prove_alive()
    except EngineFault as raised:
        return raised.fault
    return None
