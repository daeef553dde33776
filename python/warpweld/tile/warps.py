"""What the lanes of a warp do together."""

import operator
from collections.abc import Callable
from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile import maths
from warpweld.tile.calls import call, value_of_call
from warpweld.tile.values import Computed, Value, cast, constant_of, dtype_of, term_of

WARP_SIZE = 32
_ALL_LANES = 0xFFFFFFFF


def _lanes(mask: Any) -> Value:
    return cast(_ALL_LANES if mask is None else mask, "uint32")


def _shuffle(lane: ir.Lane, function: str) -> Callable[..., Value]:
    def shuffle(value: Any, which: Any, width: Any = WARP_SIZE, mask: Any = _ALL_LANES) -> Value:
        """Within groups of `width` lanes. Those in `mask` take part."""
        if constant_of(width, "the width of a shuffle") not in (1, 2, 4, 8, 16, WARP_SIZE):
            raise UserError(f"the width of a shuffle is a power of two up to {WARP_SIZE}, not {width}.")
        if width != WARP_SIZE or not isinstance(mask, int) or mask != _ALL_LANES:
            dtype = dtype_of(value)
            moved = cast(value, "float32" if dtype.is_float and dtype.bytes == 1 else dtype)
            which = cast(which, "int32")
            return value_of_call(dtype, function, ir.Callee.collective, _lanes(mask), moved, which, width)
        result = Computed(ir.Term.shuffle(lane, term_of(value), term_of(which)), [value, which])
        # It happens here, where the lanes are together, and not where it is used.
        result.named("shuffled").term()
        return result

    return shuffle


shfl_sync = _shuffle(ir.Lane.numbered, "__shfl_sync")
shfl_xor = _shuffle(ir.Lane.xor, "__shfl_xor_sync")
shfl_down = _shuffle(ir.Lane.down, "__shfl_down_sync")
shfl_up = _shuffle(ir.Lane.up, "__shfl_up_sync")


def warp_reduction(combine: Callable[[Any, Any], Any]) -> Callable[[Any], Value]:
    def reduction(value: Any) -> Any:
        for distance in (16, 8, 4, 2, 1):
            value = value.named("partial") if isinstance(value, Value) else value
            value = combine(value, shfl_xor(value, distance))
        return value

    return reduction


warp_reduce_sum, warp_reduce_max, warp_reduce_min = map(warp_reduction, (operator.add, maths.max, maths.min))
warp_reduce_bitand, warp_reduce_bitor = map(warp_reduction, (operator.and_, operator.or_))


def _vote(dtype: str, function: str) -> Callable[..., Value]:
    def vote(predicate: Any, mask: Any = _ALL_LANES) -> Value:
        return value_of_call(dtype, function, ir.Callee.collective, _lanes(mask), maths.truth(predicate))

    return vote


any_sync, all_sync = _vote("int32", "__any_sync"), _vote("int32", "__all_sync")
ballot_sync = _vote("int64", "__ballot_sync")


def activemask() -> Value:
    return value_of_call("int64", "__activemask", ir.Callee.collective)


def sync_warp(mask: Any = None) -> None:
    call("__syncwarp", ir.Callee.collective, _lanes(mask))
