"""The ways into fused attention: PyTorch's function, attention written out by hand, FlexAttention, and packed sequences."""

from warpweld.attention import packed, scaled_dot_product
from warpweld.attention.function import drop_copies_of_results
from warpweld.attention.rewriting import fusing_attention

__all__ = [
    "drop_copies_of_results",
    "fusing_attention",
    "packed",
    "scaled_dot_product",
]
