"""Tells answers that come from broken numbers from answers that are merely poor.

NaN logits make the sampler pick one token for ever, usually id 0, which many vocabularies spell "!".
Small healthy models also repeat themselves, but in words and phrases, so those loops are left alone.
"""

from collections import deque

import httpx

from pytest_vllm_repro.engine.values import note_values_read
from pytest_vllm_repro.guest.replay.rules import answers, garbage_in
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind

# A reply's id is in its first bytes.
_TELLING_BYTES = 256

_judged: deque[int] = deque(maxlen=1000)


def assert_no_garbage(reply: httpx.Response) -> None:
    """Raises the `Garbage` symptom if an answer in this completion or chat reply is degenerate."""
    note_values_read()
    reply.raise_for_status()
    _judged.append(hash(reply.content[:_TELLING_BYTES]))
    if garbage := garbage_in(reply.json()):
        raise EngineFault(Fault(FaultKind.GARBAGE, garbage))
    # Silence must not pass: in some vocabularies token 0 is a special one, which prints as nothing.
    if not any(answers(reply.json())):
        raise AssertionError(f"the reply has no text to judge: {reply.text[:300]}")


def was_judged(reply: bytes) -> bool:
    return hash(reply[:_TELLING_BYTES]) in _judged
