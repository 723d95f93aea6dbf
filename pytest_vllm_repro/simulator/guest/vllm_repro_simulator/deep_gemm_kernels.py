"""DeepGEMM checks its arguments, picks a kernel and launches it as always. References give the values."""

from __future__ import annotations

from typing import Any

from .library_functions import Function, after_launch
from .references import deep_gemm, indexer
from .references.flash_attention import share_out_work

_PRODUCT = Function(deep_gemm.product, "d")
_CONTIGUOUS = Function(deep_gemm.product_by_rows, "d")
_MASKED = Function(deep_gemm.product_by_counts, "d")
_FUNCTIONS = {
    **{f"{formats}_gemm_nt": _PRODUCT for formats in ("fp8", "fp8_fp4")},
    **{f"m_grouped_{formats}_gemm_nt_contiguous": _CONTIGUOUS for formats in ("fp8", "fp8_fp4")},
    **{f"m_grouped_{formats}_gemm_nt_masked": _MASKED for formats in ("fp8", "fp8_fp4")},
    **{f"{formats}_mqa_logits": Function(indexer.of_ragged_keys) for formats in ("fp8", "fp8_fp4")},
    **{f"{formats}_paged_mqa_logits": Function(indexer.of_paged_keys) for formats in ("fp8", "fp8_fp4")},
    "get_paged_mqa_logits_metadata": Function(share_out_work),
    "tf32_hc_prenorm_gemm": Function(deep_gemm.product_and_squares, "d sqr_sum"),
    "transform_sf_into_required_layout": Function(deep_gemm.arrange_scales),
    "get_mn_major_tma_aligned_tensor": Function(deep_gemm.arrange_scales),
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": Function(deep_gemm.arrange_scales),
}


def install(module: Any) -> None:
    """A function that has no reference, or a new name, launches a kernel that is reported as not run."""
    for name in _FUNCTIONS.keys() & vars(module).keys():
        setattr(module, name, after_launch(getattr(module, name), _FUNCTIONS[name]))
