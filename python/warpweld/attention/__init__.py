"""The three ways into fused attention: PyTorch's function, attention written out by hand, and FlexAttention."""

from warpweld.attention import scaled_dot_product
from warpweld.attention.recording import FusingAttention
from warpweld.attention.rewriting import fusing_attention, is_being_traced

__all__ = ["FusingAttention", "fusing_attention", "is_being_traced", "scaled_dot_product"]
