"""Another place where TileLang's programs look for a layout."""

from warpweld.tile.intrinsics import make_mma_swizzle_layout

__all__ = ["make_mma_swizzle_layout"]
