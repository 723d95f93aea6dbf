"""Imports vLLM ahead of time, and knows which environments those imports are good for."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import threading

from . import procfs
from .journal import TOKEN_VARIABLE
from .warm_heap import never_collected

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from typing import Any

# The simulator looks it up at its first use of a card, which a fork server never makes.
SIMULATOR_STATE = "SIMULATED_CARD_STATE"
# Every tree has its own, and `warm_process.set_environment` makes them take effect.
_PER_TREE = frozenset({"TMPDIR", TOKEN_VARIABLE, SIMULATOR_STATE})
# Ray and gRPC look these up when they connect.
_PER_CLUSTER = frozenset({"RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_TMPDIR", "no_grpc_proxy"})
# CUDA looks it up when it is initialised, which a fork server never does.
_PER_CONTEXT = frozenset({"CUDA_LAUNCH_BLOCKING"})
# By the loader, the interpreter and native libraries, where no look-up can be seen.
_READ_AT_LOAD = ("LD_", "GLIBC_", "MALLOC_", "PYTHON", "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_")
# It holds only our runner of scripts, so no import is changed by its being on the path.
SCRIPT_RUNNER_DIR = os.path.join(os.path.dirname(__file__), "script")
_LIBRARY_PATH = "LD_LIBRARY_PATH"
_WORKER_SETTING = re.compile(r"""os\.environ\[["']((?:KMP|TORCHINDUCTOR)_\w+)["']\] = ["']([\w,]*)["']""")
# NVML opens /dev/nvidiactl too, and is harmless. These are opened by cuInit and hipInit.
_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd")


class Preloaded:
    def __init__(
        self, before: dict[str, str], ahead: dict[str, str], read: set[str], unfit: str | None
    ) -> None:
        self._before = before
        self._for_workers = dict(os.environ)
        self._after = {name: value for name, value in os.environ.items() if ahead.get(name) != value}
        self.read = read  # the variables that Python code looked up during the imports
        self.unfit = unfit

    def refusal(self, env: Mapping[str, str]) -> dict[str, Any] | None:
        """Return why `env` does not suit. Only some variables may differ, if no import has read them."""
        changed = differences(self._before, env)
        may_differ = {
            name for name in changed if name.startswith("VLLM_") or name in _PER_CLUSTER | _PER_CONTEXT
        }
        if differs := [name for name in changed if name in self.read or name not in may_differ]:
            return {"differs": differs}
        return {"unfit": self.unfit} if self.unfit else None

    def environment_for(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return `env`, as the imports would have left it."""
        result = dict(env)
        for name in differences(self._before, self._after):
            if name in self._after:
                result[name] = self._after[name].replace(self._before["TMPDIR"], env["TMPDIR"])
            else:
                result.pop(name, None)
        return result

    def too_late_for(self, env: Mapping[str, str], *, worker: bool) -> list[str]:
        """Return the variables that the engine set for a child, which only a new interpreter would heed."""
        had = self._for_workers if worker else self._after
        had = {
            name: value.replace(self._before["TMPDIR"], env.get("TMPDIR", "")) for name, value in had.items()
        }
        late = [name for name in differences(had, env) if name in self.read or name.startswith(_READ_AT_LOAD)]
        # The loader has not seen a folder that the imports themselves added, as vLLM does for cuda-compat.
        unseen = _library_folders(env) - _library_folders(self._before)
        return sorted({*late, _LIBRARY_PATH}) if unseen else late

    def too_late_for_outsider(self, env: Mapping[str, str]) -> list[str]:
        """Return the variables that a forked Ray worker would miss.

        Those of before the imports are no loss.
        """
        return [
            name for name in self.too_late_for(env, worker=False) if env.get(name) != self._before.get(name)
        ]


def _library_folders(env: Mapping[str, str]) -> set[str]:
    return set(filter(os.path.isdir, env.get(_LIBRARY_PATH, "").split(os.pathsep)))


def differences(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*one, *other} - _PER_TREE if _value(one, name) != _value(other, name))


def _value(env: Mapping[str, str], name: str) -> str | None:
    if name != "PYTHONPATH":
        return env.get(name)
    return os.pathsep.join(
        entry for entry in env.get(name, "").split(os.pathsep) if entry != SCRIPT_RUNNER_DIR
    )


def preload(
    env: dict[str, str],
    required: Sequence[str],
    optional: Sequence[str],
    read: set[str],
    earlier_unfit: str | None = None,
) -> Preloaded:
    """Import the modules. The names of the variables that they look up are added to `read`."""
    ahead = {name: value for name, value in _workers_settings().items() if name not in env}
    os.environ.update(ahead)
    plain = type(os.environ)

    listed: dict[int, str] = {}

    class Watched(plain):  # type: ignore[misc, valid-type]
        def __iter__(self) -> Iterator[str]:
            return (listed.setdefault(id(name), name) for name in super().__iter__())

        def __getitem__(self, name: str) -> Any:
            # Many libraries copy or scan all variables, which is not asking for one by name.
            if id(name) not in listed:
                read.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Watched
    try:
        with never_collected():
            unfit = earlier_unfit or _import_all(required, optional) or unsafe_to_fork()
    finally:
        os.environ.__class__ = plain
    sys.stdout.flush()
    return Preloaded(env, ahead, read, unfit)


def _workers_settings() -> dict[str, str]:
    """Return the constants that vLLM's CPU platform sets for its workers' imports.

    This is a guess from its source. Where it is wrong, `too_late_for` has the workers start cold.
    """
    spec = importlib.util.find_spec("vllm")
    if "VLLM_CPU_OMP_THREADS_BIND" not in os.environ or not (spec and spec.origin):
        return {}
    source = procfs.read(os.path.join(os.path.dirname(spec.origin), "platforms", "cpu.py"))
    return dict(_WORKER_SETTING.findall(source.decode(errors="replace")))


def _import_all(required: Sequence[str], optional: Sequence[str]) -> str | None:
    for name in (*required, *optional):
        try:
            importlib.import_module(name)
        except BaseException as error:
            is_absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            # Half an import may have left anything behind, and its failure may be the very bug.
            if name in required or not is_absent:
                return f"importing {name} raised {type(error).__name__}: {error}"
    for name in required:
        del sys.modules[name]  # It is to run as `__main__`.
    return None


def unsafe_to_fork() -> str | None:
    cuda = sys.modules.get("torch.cuda")
    files = procfs.open_files(os.getpid()).values()
    if (cuda and cuda.is_initialized()) or any(target.startswith(_DRIVER_FILES) for target in files):
        return "importing vLLM initialised CUDA or HIP, which a forked process cannot use"
    if others := [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]:
        return f"importing vLLM started a thread ({others[0]}), which a forked process would lack"
    return None
