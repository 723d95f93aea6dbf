"""Builds the host code of FlashInfer's FA2 attention without its kernels, so that its plans and checks run.

The whole module takes many minutes to compile, nearly all of them for device code that could not run here.
"""

from __future__ import annotations

import copy
import hashlib
import os
import re
from typing import Any

_INSTANCE = re.compile(r"batch_prefill_(?:paged|ragged)_kernel_mask_\d\.cu")


def can_be_built(spec: Any) -> bool:
    has_compiler = os.path.exists(os.path.join(os.environ.get("CUDA_HOME", ""), "bin", "nvcc"))
    return has_compiler and any(_INSTANCE.fullmatch(source.name) for source in getattr(spec, "sources", ()))


def without_kernels(spec: Any) -> Any:
    """Return a module of one source file, so that FlashInfer's headers are parsed once."""
    from flashinfer.jit.utils import write_if_different

    # The binding is last in the list. It must come before the definitions, which add default arguments.
    # Each instance of the kernel defines a constant of the same name.
    parts = [
        f'#define use_custom_mask mask_{place}\n#include "{source}"\n#undef use_custom_mask\n'
        if _INSTANCE.fullmatch(source.name)
        else f'#include "{source}"\n'
        for place, source in enumerate(reversed(spec.sources))
    ]
    launchers = copy.copy(spec)
    launchers.name = f"launchers_{hashlib.sha256(spec.name.encode()).hexdigest()[:16]}"
    launchers.sources = [spec.sources[0].with_name("launchers.cu")]
    # Without line numbers the empty kernels carry no PTX, so nothing can run them.
    launchers.extra_cuda_cflags = [
        flag for flag in spec.extra_cuda_cflags if flag not in ("-O3", "-lineinfo")
    ]
    launchers.extra_cuda_cflags.append("-fdevice-syntax-only")
    write_if_different(launchers.sources[0], "".join(parts))
    return launchers
