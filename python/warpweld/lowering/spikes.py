"""Rows that hold one value everywhere but in one place, as the gradient of a choice among classes does.

A comparison makes one, which fuses where a scatter would not. Elementwise arithmetic keeps that form, so the
sum of such a row needs no pass over it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from warpweld.lowering.value import Operand, Shape, Value, coordinates, where

_DEEPEST = 8  # In operators, from a sum back to the values that it is made of.


@dataclass(frozen=True, slots=True)
class _Row:
    """All three have size 1 along the row. Without a place, the peak is like the rest."""

    place: Value | None
    peak: Operand
    rest: Operand


def spike(shape: Shape, axis: int, place: Value, peak: Value, rest: Operand) -> Value:
    """`peak` where the coordinate along `axis` is `place`, and else `rest`. `place` must lie within the axis."""
    result = where(place.graph.iota(coordinates(shape)[axis], shape).equals(place), peak, rest)
    place.graph.spikes[result.node, axis - len(shape)] = place, peak, rest
    return result


def _row_of(x: Operand, axis: int, depth: int = _DEEPEST) -> _Row | None:
    """The axis counts from the end, as broadcasting does."""
    if not isinstance(x, Value) or x.rank < -axis or x.shape[axis] == 1:
        return _Row(None, x, x)
    if depth == 0:
        return None
    if made := x.graph.spikes.get((x.node, axis)):
        place, *parts = made
        inner = _rows_of(parts, axis, depth)
        is_plain = inner and all(row.place is None for row in inner)
        return _Row(place, inner[0].peak, inner[1].rest) if inner and is_plain else None
    if x.node not in x.graph.formulas:
        return None
    formula, operands = x.graph.formulas[x.node]
    if (rows := _rows_of(operands, axis, depth)) is None:
        return None
    places = {row.place.node: row.place for row in rows if row.place}
    if len(places) > 1:
        return None

    def applied(parts: list[Operand]) -> Value:
        pairs = zip(parts, operands, strict=True)
        return formula(
            *(x.graph.value(part, like.dtype) if isinstance(like, Value) else part for part, like in pairs)
        )

    peak, rest = applied([row.peak for row in rows]), applied([row.rest for row in rows])
    return _Row(next(iter(places.values()), None), peak, rest)


def _rows_of(operands: Sequence[Operand], axis: int, depth: int) -> list[_Row] | None:
    rows = []
    for operand in operands:
        if (row := _row_of(operand, axis, depth - 1)) is None:
            return None
        rows.append(row)
    return rows


def sum_along(x: Value, axis: int) -> Value:
    """Widened, and in a shape that broadcasts to that of `x`."""
    row = _row_of(x, axis - x.rank) if x.shape else None
    if row is None or row.place is None:
        return x.sum([axis])
    total = x.graph.value(row.peak, x.dtype).widened()
    if isinstance(row.rest, int) and row.rest == 0:
        return total
    return total + x.graph.value(row.rest, x.dtype).widened() * (x.shape[axis] - 1)
