"""Imports vLLM ahead of time, and knows which environments those imports are good for."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import threading

from . import keeper_procfs as procfs
from .keeper_journal import TOKEN_VARIABLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

# Every tree has its own, and `warm_process.set_environment` makes them take effect.
_PER_TREE = frozenset({"TMPDIR", TOKEN_VARIABLE})
# NVML opens /dev/nvidiactl too, and is harmless. These are opened by cuInit and hipInit.
_DRIVER_FILES = ("/dev/nvidia-uvm", "/dev/kfd")


class Preloaded:
    def __init__(self, before: dict[str, str], read: set[str], unfit: str | None) -> None:
        self._before = before
        self.after = dict(os.environ)
        self.read = read
        """The variables that Python code looked up during the imports."""
        self._unfit = unfit

    def refusal(self, env: Mapping[str, str]) -> dict[str, Any] | None:
        """Native code reads variables unseen, so only vLLM's own may differ, and only unread ones."""
        differs = [
            name
            for name in differences(self._before, env)
            if name in self.read or not name.startswith("VLLM_")
        ]
        if differs:
            return {"differs": differs}
        return {"unfit": self._unfit} if self._unfit else None

    def environment_for(self, env: Mapping[str, str]) -> dict[str, str]:
        """`env`, as the imports would have left it."""
        result = dict(env)
        for name in differences(self._before, self.after):
            if name in self.after:
                result[name] = self.after[name].replace(self._before["TMPDIR"], env["TMPDIR"])
            else:
                result.pop(name, None)
        return result


def differences(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return sorted(name for name in {*one, *other} - _PER_TREE if one.get(name) != other.get(name))


def preload(env: dict[str, str], required: Sequence[str], optional: Sequence[str]) -> Preloaded:
    read: set[str] = set()
    plain = type(os.environ)

    class Watched(plain):  # type: ignore[misc, valid-type]
        def __getitem__(self, name: str) -> Any:
            read.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Watched
    # Collections take a fifth of the imports' time, and in a child they would copy every shared page.
    gc.disable()
    try:
        unfit = _import_all(required, optional) or _unsafe_to_fork()
    finally:
        os.environ.__class__ = plain
    gc.freeze()
    gc.enable()
    sys.stdout.flush()
    return Preloaded(env, read, unfit)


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


def _unsafe_to_fork() -> str | None:
    cuda = sys.modules.get("torch.cuda")
    files = procfs.open_files(os.getpid()).values()
    if (cuda and cuda.is_initialized()) or any(target.startswith(_DRIVER_FILES) for target in files):
        return "importing vLLM initialised CUDA or HIP, which a forked process cannot use"
    if others := [each.name for each in threading.enumerate() if each is not threading.main_thread()]:
        return f"importing vLLM started a thread ({others[0]}), which a forked process would lack"
    return None
