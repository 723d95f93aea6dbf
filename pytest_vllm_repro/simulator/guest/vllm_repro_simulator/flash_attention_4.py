"""FlashAttention 4 is compiled and launched. Its PTX reads tensor maps, so a reference gives its values."""

from __future__ import annotations

import functools
from typing import Any

from .library_functions import Function, after_launch
from .references.flash_attention import flash_attention_4


def install(module: Any) -> None:
    forward = module._flash_attn_fwd
    # It keeps its compiled kernels in an attribute of its own.
    module._flash_attn_fwd = functools.wraps(forward)(after_launch(forward, Function(flash_attention_4)))
