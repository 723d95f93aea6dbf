"""Installs a build in the background. A process of its own can be stopped, unlike a thread."""

import os
import signal
import subprocess
import sys

from pytest_vllm_repro.builds.install import ensure_build
from pytest_vllm_repro.builds.spec import Spec, parse_spec
from pytest_vllm_repro.support.errors import Blocked

# Not an argument, because a spec may hold credentials.
_SPEC_VARIABLE = "PYTEST_VLLM_REPRO_PREFETCH"
_SIMULATED, _CONFIRM = "--simulated", "--confirm-import"
_BLOCKED_STATUS = 3
_STOP_SECONDS = 10


class Prefetch:
    """It prints nothing: whoever first needs the build reports any trouble."""

    def __init__(self, spec: Spec, *, confirms_import: bool = True) -> None:
        self.spec = spec
        options = [_SIMULATED] * spec.simulated + [_CONFIRM] * confirms_import
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *options],
            env={**os.environ, _SPEC_VARIABLE: spec.text},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def succeeded(self) -> bool:
        return self._process.poll() == 0

    @property
    def was_blocked(self) -> bool:
        return self._process.poll() == _BLOCKED_STATUS

    def wait(self) -> None:
        self._process.wait()

    def stop(self) -> None:
        """An interrupted install cleans up after itself."""
        if self.is_running:
            os.killpg(self._process.pid, signal.SIGTERM)
            try:
                self._process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a half-made build is removed
    os.nice(10)  # the trial that runs meanwhile has deadlines
    try:
        wanted = parse_spec(os.environ[_SPEC_VARIABLE], simulated=_SIMULATED in sys.argv)
        ensure_build(wanted, lambda _: None, confirms_import=_CONFIRM in sys.argv)
    except Blocked:
        sys.exit(_BLOCKED_STATUS)
