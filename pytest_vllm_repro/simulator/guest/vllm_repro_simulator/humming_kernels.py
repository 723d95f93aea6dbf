"""Humming's products are checked and launched, but not compiled in full and not run."""

from __future__ import annotations

from typing import Any

from .card import replace
from .library_functions import Function, after_launch
from .references.flashinfer_products import not_computed


def compile_only_constants(module: Any) -> None:
    """A layer has dozens of kernels, which take seconds each. The launcher reads only their constants."""
    compile_whole = module.Compiler.compile.__func__

    def compile_constants(compiler: Any, /, code: str, *, kernel_expr: str | None, **options: Any) -> Any:
        if kernel_expr and kernel_expr.startswith("humming<"):
            code, kernel_expr = code + "\n__global__ void humming_product() {}", "humming_product"
            options["postprocess_cubin"] = None
        return compile_whole(compiler, code, kernel_expr=kernel_expr, **options)

    replace(module.Compiler, "compile", classmethod(compile_constants))


def follow_launches(module: Any) -> None:
    module.launch_kernel = after_launch(module.launch_kernel, Function(not_computed), "Humming's product")
