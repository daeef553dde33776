"""`x.view(dtype)`: the same bytes as other elements.

Kernels take each element to an integer of its width, split or join those, and come back. The view itself
is made only for a user that needs it in memory.
"""

import functools

import torch

from warpweld._core import ScalarOp
from warpweld.lowering.table import VIEWED_VALUES, Result, aten
from warpweld.lowering.value import Tensor, Unsupported, Value, apply, coordinates

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

_FLOAT8_OF_BITS = {
    torch.float8_e4m3fn: ScalarOp.bits_as_e4m3,
    torch.float8_e5m2: ScalarOp.bits_as_e5m2,
    torch.float8_e8m0fnu: ScalarOp.bits_as_e8m0,
}

# A float16's fields, moved up by 13 bits, are those of a float32 this many times as large.
_HALF_SCALE = 2.0**-112

# A kernel holds a 16-bit float as a float32, which may change a NaN's payload, and a bool as 0 or 1.
_LOSSY = (torch.float16, torch.bfloat16, torch.bool)


def _same_bits(x: Value) -> Value:
    return apply(ScalarOp.same_bits, x)


def _to_integer(x: Value) -> Value:
    whole = _INTEGERS[x.dtype.itemsize]
    if not x.dtype.is_floating_point:
        return x.to(whole)
    wide = x.widened()
    if x.dtype == torch.float16:
        # An infinity or a NaN keeps its exponent of all ones.
        magnitude = _same_bits(wide * _HALF_SCALE) >> 13 & 0x7FFF
        return (_same_bits(wide) >> 16 & 0x8000 | magnitude).to(whole)
    return (_same_bits(wide) >> 16 if x.dtype == torch.bfloat16 else _same_bits(x)).to(whole)


def _resized(x: Value, result: Result) -> Value:
    """The least significant bytes come first in memory."""
    old, new = x.dtype.itemsize, result.dtype.itemsize
    if old == new:
        return x
    *outer, at = coordinates(result.shape)
    if new < old:
        parts = old // new
        distance = x.graph.iota(at % parts * (8 * new), result.shape).to(x.dtype)
        return (x.view(result.shape, [*outer, at // parts]) >> distance).to(_INTEGERS[new])
    parts = new // old
    pieces = (x.view(result.shape, [*outer, at * parts + k]).to(_INTEGERS[new]) for k in range(parts))
    placed = (
        apply(ScalarOp.shift_left, piece & 2 ** (8 * old) - 1, 8 * old * k) for k, piece in enumerate(pieces)
    )
    return functools.reduce(Value.__or__, placed)


def bit_cast(x: Tensor, result: Result) -> Value:
    if result.dtype in _LOSSY or (x.dtype in _LOSSY and x.root.memory is not None) or 0 in result.shape:
        raise Unsupported("only a view of memory keeps its bits")
    whole = _resized(_to_integer(x), result)
    if result.dtype in _FLOAT8_OF_BITS:
        return apply(_FLOAT8_OF_BITS[result.dtype], whole.to(torch.uint8))
    return _same_bits(whole) if result.dtype.is_floating_point else whole.to(result.dtype)


VIEWED_VALUES[aten.view.dtype] = bit_cast
