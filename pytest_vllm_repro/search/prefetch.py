"""Installs the build named in the environment. A process of its own can be stopped, unlike a thread."""

import os
import signal
import sys

from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import parse_spec
from pytest_vllm_repro.support.errors import Blocked

# Not an argument, because a spec may hold credentials.
SPEC_VARIABLE = "PYTEST_VLLM_REPRO_PREFETCH"
BLOCKED_STATUS = 3

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a half-made build is removed
    os.nice(10)  # the trial that runs meanwhile has deadlines
    try:
        ensure_build(parse_spec(os.environ[SPEC_VARIABLE]), lambda _: None)
    except Blocked:
        sys.exit(BLOCKED_STATUS)
