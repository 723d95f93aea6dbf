"""Gives values to any other kernel whose PTX is at hand, such as the CuTe DSL's and TileLang's.

The PTX is compiled for the host, and each of a launch's threads runs it.
"""

from __future__ import annotations

import ctypes
import os

from .card import NotSimulated, errors_are_gaps, native
from .tensors import hide_from_dynamo


def _translate(kernel: int, name: bytes, ptx: bytes) -> None:
    """Hand the native half the kernel's host code. One that gets none counts as not run."""
    from .host_code import compiled
    from .ptx_to_c.kernel import translate

    try:
        with errors_are_gaps(f"the kernel {name.decode()}"):
            try:
                source = translate(ptx.decode(errors="replace"), name.decode())
            except NotImplementedError as unknown:
                os.write(2, f"vllm-repro: a kernel is not run, because of {unknown}\n".encode())
                return
            library = compiled(source)
    except NotSimulated:
        return  # An exception cannot pass through C, and the gap has been reported.
    native.simulator_give_host_code(ctypes.c_void_p(kernel), library.pack_parameters, library.run_grid)


hide_from_dynamo(_translate)
TRANSLATOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p)(_translate)
