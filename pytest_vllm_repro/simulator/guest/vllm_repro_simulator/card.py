"""The native half of the card, as Python sees it, and the ways in which a simulated kernel can end badly."""

from __future__ import annotations

import contextlib
import ctypes
import os
import types
from collections.abc import Iterator
from typing import Any

# These calls are short, so they keep the GIL.
native = ctypes.PyDLL("libcuda.so.1")
_ADDRESS, _SIZE = ctypes.c_void_p, ctypes.c_size_t
native.simulator_set_memory.argtypes = (_ADDRESS, ctypes.c_int, _SIZE)
for _name in ("is_mapped", "lacks_values", "give_values", "drop_values"):
    getattr(native, f"simulator_{_name}").argtypes = (_ADDRESS, _SIZE)
native.simulator_keep_parameters.argtypes = (_ADDRESS, ctypes.c_char_p)
native.simulator_latest_parameters.restype = _ADDRESS
native.simulator_capture_id.argtypes = native.simulator_count_kernel.argtypes = (_ADDRESS,)
native.simulator_submit.argtypes = (_ADDRESS, _ADDRESS, _SIZE)
context_error = ctypes.c_int.in_dll(native, "context_error")
missing_ranges = _SIZE.in_dll(native, "simulator_missing_ranges")

_reported: set[tuple[int, str, str]] = set()


class NotSimulated(RuntimeError):
    """A gap in the simulation. The trial is blocked even if somebody catches this."""

    def __init__(self, what: str) -> None:
        super().__init__(f"not simulated: {what}")
        report("gap", what)


class DeviceFault(Exception):
    """What a kernel would have done to a real card."""

    code: int

    @classmethod
    def with_code(cls, code: int) -> DeviceFault:
        fault = cls()
        fault.code = code
        return fault


class IllegalAccess(DeviceFault):
    code = 700


class FailedAssertion(DeviceFault):
    code = 710


def report(kind: str, text: str) -> None:
    if (line := (os.getpid(), kind, text)) not in _reported:
        _reported.add(line)
        native.simulator_report(kind.encode(), " ".join(text.split()).encode(errors="replace"))


def report_unrun(kernel: str, *, loses_values: bool) -> None:
    report("unrun", kernel)
    if loses_values and native.simulator_refuses_unrun(kernel.encode()):
        raise NotSimulated(f"the values of the kernel {kernel}")


@contextlib.contextmanager
def errors_are_gaps(what: str) -> Iterator[None]:
    """The simulator's own mistakes must never look like vLLM's."""
    try:
        yield
    except (NotSimulated, DeviceFault):
        raise
    except Exception as error:
        raise NotSimulated(f"{what} ({type(error).__name__}: {str(error)[:300]})") from error


def replace(owner: Any, name: str, replacement: Any) -> None:
    """Patch an attribute. One that is gone raises, since a plain assignment would be passed over."""
    getattr(owner, name)
    setattr(owner, name, replacement)


def share_memory_with_host(module: Any) -> None:
    """On a card with unified memory, such as a GB10, vLLM takes the host's free memory for the card's."""
    if "unified_memory=1" not in os.environ["SIMULATED_CARD"]:
        return
    psutil = module.psutil

    def virtual_memory() -> Any:
        available, total = ctypes.c_size_t(), ctypes.c_size_t()
        native.cudaMemGetInfo(ctypes.byref(available), ctypes.byref(total))
        return psutil.virtual_memory()._replace(total=total.value, available=available.value)

    module.psutil = types.SimpleNamespace(**{**vars(psutil), "virtual_memory": virtual_memory})
