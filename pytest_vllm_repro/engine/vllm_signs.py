"""How vLLM shows that it has died or is at work. `repro.sh` runs this too, so it needs only Python."""

from __future__ import annotations

import re
import signal
from typing import TYPE_CHECKING, NamedTuple

from pytest_vllm_repro.facts.names import (
    CACHE_USAGE,
    MODEL_FOLDERS,
    PREEMPTIONS,
    TOKEN_COUNTERS,
    VITAL_TITLES,
)
from pytest_vllm_repro.guest.replay.rules import metric_samples
from pytest_vllm_repro.verdict.faults import KERNEL_FRAME

if TYPE_CHECKING:
    from pytest_vllm_repro.process.tree import Exit

# vLLM also starts helpers that are meant to end: compilers, model inspection, API probes.
# Of one that dies just after it gets its title, the kernel keeps only 15 letters.
_VITAL_PROCESS = re.compile("|".join(f"VLLM::{title}"[:15].removeprefix("VLLM") for title in VITAL_TITLES))
# Before 0.10.1 the vital ones have no title, and differ from helpers only in ending badly.
_UNTITLED_CHILD = "--multiprocessing-fork"

# Kernels outside the model, such as the sampler's, can take as long to compile or to simulate.
_WORKING_FRAME = re.compile("|".join([*MODEL_FOLDERS, KERNEL_FRAME]))
# A rank that waits for its peers, and one that runs an empty batch to keep in step with them.
_WAITING_FRAME = re.compile(r"/distributed/|_dummy_")


class Progress(NamedTuple):
    done: float
    """Rises to a new height whenever work on a request advances."""
    setbacks: float = 0
    """Rises whenever work is thrown away, to be done again."""


def progress_in(page: str) -> Progress | None:
    """Read the progress from a `/metrics` page. Return None if the page has no token counters."""
    tokens = [value for name in TOKEN_COUNTERS for value in metric_samples(page, name)]
    if not tokens:
        return None
    # A prompt's tokens are counted only once all are computed, but each chunk takes more of the KV cache.
    shares = [value for name in CACHE_USAGE for value in metric_samples(page, name)]
    # The cache's share is at most 1, so one more token outweighs all the blocks that it frees.
    return Progress(sum(tokens) + sum(shares) / (len(shares) + 1), sum(metric_samples(page, PREEMPTIONS)))


def is_vital(child: Exit) -> bool:
    """Return whether the end of this descendant is a server's death."""
    by_name = _VITAL_PROCESS.search(child.name) or (_UNTITLED_CHILD in child.name and child.code)
    return bool(by_name) and not child.fork


def is_vital_to_script(child: Exit) -> bool:
    """Return the same for a script, which may stop its engines."""
    return is_vital(child) and child.code not in (None, 0, -signal.SIGTERM)


def computing_threads(stacks: str) -> list[str]:
    """Return the stacks, from py-spy or faulthandler, of the threads in a model's layers or a kernel."""
    threads = re.split(r"(?m)^(?:Current t|T)hread .*", stacks)
    return [stack for stack in threads if _WORKING_FRAME.search(stack) and not _WAITING_FRAME.search(stack)]
