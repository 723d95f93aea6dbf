"""The Python half of a simulated card: it gives values to kernels whose launches the native half checks.

Nothing is imported ahead of time. Each library is adapted just after the process itself has imported it.
"""

from __future__ import annotations

import importlib
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The modules to wait for, and the function of this package that is then called with each.
_ADAPTERS = {
    r"torch": "torch_operators.install",
    r"vllm\.(?!third_party)(\w+\.)*_\w*C\w*": "vllm_operators.install",
    r"triton\.compiler\.compiler": "triton_kernels.run_on_host",
    r"triton\.runtime\.autotuner": "triton_kernels.take_first_config",
    r"torch\._inductor\.runtime\.triton_heuristics": "triton_kernels.skip_inductors_timing",
    r"flashinfer\.(sampling|prefill|decode|norm|rope|gdn_prefill)": "flashinfer_modules.install",
    r"flashinfer\.fused_moe\.(core|cute_dsl\.sm90_fused_moe)": "flashinfer_modules.install",
    r"flashinfer\.(gemm\.gemm_base|mla|mla\._core)": "flashinfer_modules.install",
    r"flashinfer\.quantization\.fp4_quantization": "flashinfer_modules.install",
    r"(vllm\.third_party\.)?deep_gemm\._C": "deep_gemm_kernels.install",
    r"flashinfer\.jit\.core": "flashinfer_modules.skip_long_compiles",
    r"vllm\.vllm_flash_attn\.cute\.interface": "flash_attention_4.install",
    r"humming\.jit\.compiler": "humming_kernels.compile_only_constants",
    r"humming\.ops\.utils": "humming_kernels.follow_launches",
    r"flashinfer\.comm\.allreduce": "flashinfer_modules.deny_multicast",
    r"vllm\.model_executor\.model_loader\.dummy_loader": "weights.leave_out_values",
    r"vllm\.utils\.mem_utils": "card.share_memory_with_host",
}
_AWAITED = re.compile("|".join(f"(?:{pattern})" for pattern in _ADAPTERS))


def install() -> None:
    sys.meta_path.insert(0, _AfterImport())


class _AfterImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not _AWAITED.fullmatch(name):
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            _adapt(name, module)

        spec.loader.exec_module = execute_and_adapt
        return spec  # type: ignore[no-any-return]


def _adapt(name: str, module: ModuleType) -> None:
    from .card import errors_are_gaps

    adapter = next(adapter for pattern, adapter in _ADAPTERS.items() if re.fullmatch(pattern, name))
    home, function = adapter.split(".")
    with errors_are_gaps(f"this version of {name}"):
        getattr(importlib.import_module(f"{__name__}.{home}"), function)(module)
