"""The three ways into fused attention: PyTorch's function, attention written out by hand, and FlexAttention."""

from warpweld.attention import scaled_dot_product
from warpweld.attention.function import drop_copies_of_results
from warpweld.attention.rewriting import fusing_attention

__all__ = [
    "drop_copies_of_results",
    "fusing_attention",
    "scaled_dot_product",
]
