"""`masked_scatter` and its gradient. A scan of the mask numbers the places that are filled."""

import torch

from warpweld._core import Reducer
from warpweld.lowering.indexing import first_along, repeated_axes
from warpweld.lowering.scatters import combined_into
from warpweld.lowering.table import Operation, aten, lowers
from warpweld.lowering.value import Shape, Size, Unsupported, Value, coordinates, volume, where


def _by_rows(mask: Value, shape: Shape, elements: Size) -> tuple[Value, Value, Size]:
    """A mask that is the same along the last axes chooses whole rows, as one of tokens does. Returns a vector with
    a flag for each row, each chosen row's number, and the rows' length, which divides `elements`."""
    if mask.dtype != torch.bool:
        raise Unsupported("its mask is not boolean")
    added = len(shape) - mask.rank
    alike = {*range(added), *(added + axis for axis in repeated_axes(mask))}
    outer = len(shape)
    while outer - 1 in alike and elements % volume(shape[outer - 1 :]) == 0:
        outer -= 1
    chosen = first_along(mask.expand(shape), range(outer, len(shape))).reshape((volume(shape[:outer]),))
    is_small = isinstance(chosen.shape[0], int) and chosen.shape[0] < 2**31
    numbers = chosen.to(torch.int32 if is_small else torch.int64).scan(Reducer.sum, 0) - 1
    return chosen, where(chosen, numbers, 0), volume(shape[outer:])


@lowers(aten.masked_scatter.default)
def masked_scatter(op: Operation, x: Value, mask: Value, source: Value) -> Value:
    if source.dtype != x.dtype or 0 in source.shape:
        raise Unsupported("its source is empty, or has another dtype")
    chosen, numbers, length = _by_rows(mask, op.shape, volume(source.shape))
    shape = (*chosen.shape, length)
    rows = source.reshape((volume(source.shape) // length, length))
    filling = rows.gather(shape, [numbers.unsqueeze([1]), coordinates(shape)[1]])
    return where(chosen.unsqueeze([1]), filling, x.expand(op.shape).reshape(shape)).reshape(op.shape)


@lowers(aten.masked_scatter_backward.default)
def source_gradient(op: Operation, grad: Value, mask: Value, sizes: Shape) -> Value:
    """Eager waits for the GPU to learn how many places there are."""
    if 0 in grad.shape:
        return op.rounded(0)
    chosen, numbers, length = _by_rows(mask, grad.shape, volume(op.shape))
    shape = (volume(op.shape) // length, length)
    # Counted from 1, since a scatter skips zeros.
    places = where(chosen, op.graph.iota(coordinates(chosen.shape)[0] + 1, chosen.shape).to(numbers.dtype), 0)
    place = combined_into(
        op.graph.value(0, numbers.dtype, shape[:1]), Reducer.sum, [numbers], places
    ).unsqueeze([1])
    rows = grad.reshape((*chosen.shape, length)).gather(
        shape, [(place - 1).at_least(0), coordinates(shape)[1]]
    )
    return where(place > 0, rows, 0).reshape(op.shape)
