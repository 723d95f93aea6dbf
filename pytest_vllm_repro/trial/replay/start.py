"""The entry of the evidence's `replay/plugin.zip`: python plugin.zip {supervise,judge} ARGUMENT..."""

import os
import sys
import traceback

from pytest_vllm_repro.trial.replay.main import CANNOT_TELL, main
from pytest_vllm_repro.trial.replay.processes import supervise


def start() -> None:
    role, *arguments = sys.argv[1:]
    if role == "supervise":
        return supervise(*arguments)
    try:
        status = main(*arguments)
    except BaseException as error:  # Python's own status for it is 1, which would pass for the bug.
        traceback.print_exc()
        print(f"Cannot tell: the replay itself failed: {error!r}")
        status = CANNOT_TELL
    sys.stdout.flush()
    os._exit(status)  # The test's own threads may be waiting for an engine that is gone.
