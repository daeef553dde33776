"""A layout on a parameter says where its elements lie. On a tile it is a hint, since the compiler chooses."""

from warpweld.tile.hints import ignored_hint
from warpweld.tile.layout import Layout

__all__ = ["Fragment", "Layout", "make_swizzled_layout"]

Fragment = make_linear_layout = make_swizzled_layout = make_wgmma_swizzled_layout = ignored_hint
make_full_bank_swizzled_layout = make_half_bank_swizzled_layout = ignored_hint
make_quarter_bank_swizzled_layout = ignored_hint
