"""Where `warpweld.tilelang` and `warpweld.tile` give the same words different meanings.

A kernel follows the rules of the module whose `T.Kernel` opens it. docs/tilelang.md spells each one out.
"""

from dataclasses import dataclass

from warpweld._core import tile as ir


@dataclass(frozen=True)
class Rules:
    adapts_literals: bool = False  # An integer takes the other operand's dtype, if it fits.
    prefers_unsigned: bool = False  # Beside a signed integer that is no wider.
    skips_nan: bool = False  # In a reduction's maximum or minimum, unless it is told otherwise.
    copies_whole_tiles: bool = False  # The side of a copy that is nearer the registers gives its extents.
    multiplies_in_tf32: bool = False  # T.gemm takes float32 for tfloat32.
    heeds_arguments: bool = False  # None that may change a result is taken for a hint.

    # These are described in tile/ir.h.
    wraps_negative_indices: bool = False
    repeats_atomics: bool = False
    saturates_e5m2: bool = False

    def record(self) -> ir.Rules:
        return ir.Rules(self.wraps_negative_indices, self.repeats_atomics, self.saturates_e5m2)


WARPWELD = Rules()
TILELANG = Rules(**dict.fromkeys(Rules.__dataclass_fields__, True))
