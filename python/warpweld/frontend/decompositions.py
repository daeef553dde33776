"""Which operators are split into others while PyTorch traces."""

import functools
from collections.abc import Callable
from typing import Any

from warpweld import compat
from warpweld.frontend.calls import LIBRARY_OPERATORS
from warpweld.lowering.table import DECOMPOSITIONS, aten, lowering_of

_BEYOND_CORE = """native_batch_norm _native_batch_norm_legit _batch_norm_with_update _batch_norm_no_update
    _batch_norm_with_update_functional batch_norm_backward dist narrow_copy ldexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d"""

# One call of ATen is better than the several that these would become.
_KEPT_WHOLE = (
    """_scaled_dot_product_flash_attention_for_cpu col2im max_unpool2d max_unpool3d isin _euclidean_dist"""
)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """An operator with a lowering is not decomposed: it traces faster whole, and keeps eager's strides."""
    whole = LIBRARY_OPERATORS | {getattr(aten, name) for name in _KEPT_WHOLE.split()}
    stock = compat.stock_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()])
    kept = {
        op: rule
        for op, rule in stock.items()
        if not lowering_of(op) and getattr(op, "overloadpacket", op) not in whole
    }
    return kept | DECOMPOSITIONS
