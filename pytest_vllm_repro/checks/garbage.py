"""Tells answers that come from broken numbers from answers that are merely poor.

NaN logits make the sampler pick one token for ever, usually id 0, which many vocabularies spell "!".
Small healthy models also repeat themselves, but in words and phrases, so those loops are left alone.
"""

from __future__ import annotations

import json
from collections import deque
from typing import TYPE_CHECKING

from pytest_vllm_repro.guest.replay.rules import answers, garbage_in
from pytest_vllm_repro.verdict.faults import EngineFault, Fault, FaultKind

if TYPE_CHECKING:
    import httpx

# A reply's id is in its first bytes.
_TELLING_BYTES = 256

_judged: deque[int] = deque(maxlen=1000)


def assert_no_garbage(reply: httpx.Response) -> None:
    """Raise the `Garbage` symptom if an answer in this completion or chat reply is degenerate."""
    # `repro.sh` loads this module where httpx may be missing.
    from pytest_vllm_repro.engine.values import note_values_read

    note_values_read()
    require_no_garbage(reply.raise_for_status().content)


def require_no_garbage(reply: bytes) -> None:
    _judged.append(hash(reply[:_TELLING_BYTES]))
    if garbage := garbage_in(json.loads(reply)):
        raise EngineFault(Fault(FaultKind.GARBAGE, garbage))
    # Silence must not pass: in some vocabularies token 0 is a special one, which prints as nothing.
    if not any(answers(json.loads(reply))):
        raise AssertionError(f"the reply has no text to judge: {reply.decode(errors='replace')[:300]}")


def was_judged(reply: bytes) -> bool:
    return hash(reply[:_TELLING_BYTES]) in _judged
