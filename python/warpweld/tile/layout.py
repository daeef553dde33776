"""Layouts. One on a parameter says where its elements lie. On a tile it is a hint, since the compiler chooses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warpweld._core import at_most
from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile.buffers import GlobalBuffer, contiguous_strides
from warpweld.tile.hints import ignored_hint
from warpweld.tile.translation import current
from warpweld.tile.values import DataType, Formula, size_of, term_of

make_swizzled_layout = make_mma_swizzle_layout = make_wgmma_swizzled_layout = ignored_hint


class Layout:
    """`forward_fn` takes an element's indices, and gives those that it has in a dense array in the same memory."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        self.shape, self.forward_fn = shape, forward_fn


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    """Holds for the whole kernel. A function stands for the Layout that it makes."""
    for buffer, layout in layout_map.items():
        if isinstance(buffer, GlobalBuffer):
            current().kernel.arrangements[buffer] = _arrangement(buffer, _forward_function(buffer, layout))


def _forward_function(parameter: GlobalBuffer, layout: Any) -> Callable[..., Any]:
    if callable(layout):
        return layout  # type: ignore[no-any-return]
    if not isinstance(layout, Layout):
        raise UserError(f"'{parameter.name}' is a parameter, so its layout must be a T.Layout.")
    shape = tuple(layout.shape)
    if len(shape) != len(parameter.shape) or not all(map(_are_equal, shape, parameter.shape)):
        raise UserError(f"'{parameter.name}' has the shape {parameter.shape}, but its layout has {shape}.")
    return layout.forward_fn


def _are_equal(a: Any, b: Any) -> bool:
    difference = size_of(a - b, "a size")
    return isinstance(difference, int) and difference == 0


def _arrangement(parameter: GlobalBuffer, forward: Callable[..., Any]) -> ir.Arrangement:
    def mapped(indices: Sequence[Any]) -> Sequence[Any]:
        result = forward(*indices)
        return result if isinstance(result, tuple | list) else [result]

    try:
        ranges = [_Range.of(each) for each in mapped([_Range(0, size - 1) for size in parameter.shape])]
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"the layout of '{parameter.name}' must take its {len(parameter.shape)} indices, and use only +, -, "
            f"^, and with positive constants *, //, %, <<, >> and &: {error}."
        ) from None
    if not all(_are_equal(each.lowest, 0) for each in ranges):
        raise UserError(f"each index that the layout of '{parameter.name}' gives must start at 0.")
    extents = [each.highest + 1 for each in ranges]
    _require_room(parameter, extents)

    point = [_Index() for _ in parameter.shape]
    offset = sum(i * stride for i, stride in zip(mapped(point), contiguous_strides(extents), strict=True))
    place = [
        offset // stride % size
        for size, stride in zip(parameter.shape, contiguous_strides(parameter.shape), strict=True)
    ]
    return ir.Arrangement(parameter.id, [each.variable for each in point], [term_of(each) for each in place])


def _require_room(parameter: GlobalBuffer, extents: Sequence[Any]) -> None:
    needed, available = (
        math.prod(size_of(each, "a size") for each in sizes) for sizes in (extents, parameter.shape)
    )
    layout = f"the layout of '{parameter.name}' has the shape {tuple(extents)}"
    current().insist(at_most(needed, available), f"{layout}, which is larger than the tensor")
    current().insist(
        at_most(available, 2**31 - 1), f"'{parameter.name}' has a layout, so it needs under 2^31 elements"
    )


class _Index(Formula):
    """Stands for any index along an axis. As a formula, what is made of it never becomes a statement."""

    def __init__(self) -> None:
        super().__init__(DataType("int32"), ())
        self.variable = current().variable("index", DataType("int32").core)

    def _make(self) -> ir.Term:
        return ir.Term.read(self.variable, DataType("int32").core)


def _positive(number: Any) -> int:
    if not isinstance(number, int) or number < 1:
        raise TypeError(f"{number} is no positive constant")
    return number


@dataclass(frozen=True)
class _Range:
    """What an index can be. The ends are integers or formulas of sizes."""

    lowest: Any
    highest: Any

    @staticmethod
    def of(x: Any) -> _Range:
        return x if isinstance(x, _Range) else _Range(x, x)

    def __add__(self, other: Any) -> _Range:
        return _Range(self.lowest + _Range.of(other).lowest, self.highest + _Range.of(other).highest)

    def __neg__(self) -> _Range:
        return _Range(-self.highest, -self.lowest)

    def __sub__(self, other: Any) -> _Range:
        return self + -_Range.of(other)

    def __rsub__(self, other: Any) -> _Range:
        return _Range.of(other) - self

    def __mul__(self, factor: Any) -> _Range:
        factor = factor if isinstance(factor, Formula) else _positive(factor)
        return _Range(self.lowest * factor, self.highest * factor)

    def __floordiv__(self, divisor: Any) -> _Range:
        return _Range(self.lowest // _positive(divisor), self.highest // divisor)

    def __mod__(self, divisor: Any) -> _Range:
        return self if self._lies_below(_positive(divisor)) else _Range(0, divisor - 1)

    def __lshift__(self, bits: int) -> _Range:
        return self * (1 << bits)

    def __rshift__(self, bits: int) -> _Range:
        return self // (1 << bits)

    def __and__(self, mask: Any) -> _Range:
        return _Range(0, self.highest if self._lies_below(_positive(mask)) else mask)

    def __xor__(self, other: Any) -> _Range:
        """The narrower of the two changes only the low bits of the wider."""
        narrow, wide = sorted((self, _Range.of(other)), key=lambda each: each.highest)
        return _Range(0, wide.highest | (1 << narrow.highest.bit_length()) - 1)

    __radd__, __rmul__, __rand__, __rxor__ = __add__, __mul__, __and__, __xor__

    def _lies_below(self, bound: int) -> bool:
        ends = self.lowest, self.highest
        return all(isinstance(end, int) and 0 <= end < bound for end in ends)
