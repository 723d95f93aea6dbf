"""Humming's products are checked and launched, but not compiled in full and not run."""

from __future__ import annotations

from typing import Any

from . import vllm_operators
from .card import replace

# The simulator does not translate this instruction, so the empty kernel can never pass for the real one.
_EMPTY_KERNEL = '\n__global__ void humming_product() { asm("pmevent 0;"); }'


def compile_only_constants(module: Any) -> None:
    """A layer has dozens of kernels, which take seconds each. The launcher reads only their constants."""
    compile_whole = module.Compiler.compile.__func__

    def compile_constants(compiler: Any, /, code: str, *, kernel_expr: str | None, **options: Any) -> Any:
        if kernel_expr and kernel_expr.startswith("humming<"):
            code, kernel_expr = code + _EMPTY_KERNEL, "humming_product"
            options["postprocess_cubin"] = None
        return compile_whole(compiler, code, kernel_expr=kernel_expr, **options)

    replace(module.Compiler, "compile", classmethod(compile_constants))


def follow_launches(module: Any) -> None:
    """torch.compile traces Humming's Python, so its launches are followed in its operator."""
    load_operators = module.init_humming_launcher

    def load_and_follow() -> None:
        if not module._launcher_inited:
            load_operators()
            vllm_operators.install(module)

    module.init_humming_launcher = load_and_follow
