"""Scatters that reduce: `scatter_reduce`, `index_reduce` and `scatter` with `reduce`."""

import math
from collections.abc import Callable

import torch

from warpweld._core import Reducer, ScalarOp
from warpweld.lowering.indexing import advanced_index, along, first_along, placed, repeated_axes, with_an_axis
from warpweld.lowering.overwrites import Index
from warpweld.lowering.scatters import combined_into, corner, replacing, require_atomics, scatter_add
from warpweld.lowering.table import Operation, aten, lowers
from warpweld.lowering.value import Operand, Shape, Unsupported, Value, apply, is_float8, where

_REDUCERS = {
    "sum": Reducer.sum, "mean": Reducer.sum, "prod": Reducer.product, "amax": Reducer.max, "amin": Reducer.min,
}  # fmt: skip


def _neutral(reducer: Reducer, dtype: torch.dtype) -> float:
    if reducer in (Reducer.sum, Reducer.product):
        return int(reducer == Reducer.product)
    if dtype.is_floating_point:
        return math.inf if reducer == Reducer.min else -math.inf
    if dtype == torch.bool:
        return reducer == Reducer.min
    return torch.iinfo(dtype).max if reducer == Reducer.min else torch.iinfo(dtype).min


def _reduced(
    op: Operation,
    x: Value,
    index: Index,
    values: Value,
    name: str,
    include_self: bool,
    count: Callable[[], Value],
) -> Value:
    """`count` gives how many values land on each element."""
    if name not in _REDUCERS or is_float8(x.dtype) or (x.dtype == torch.bool and name == "mean"):
        raise Unsupported(f"eager has no {name} of {x.dtype}")
    reducer = _REDUCERS[name]
    if reducer in (Reducer.sum, Reducer.product):
        require_atomics(op)
    start = x if include_self else op.graph.value(_neutral(reducer, x.dtype), x.dtype, x.shape)
    result = combined_into(start, reducer, index, values, op.first.strides if op.shape else None)
    if include_self and name != "mean":
        return result if op.shape else result.select(0, 0)
    landed = count()
    if name == "mean":
        divisor = (landed + 1 if include_self else landed.at_least(1)).to(result.dtype)
        total = result if x.dtype.is_floating_point else result.to(x.dtype).to(result.dtype)
        result = apply(ScalarOp.div if x.dtype.is_floating_point else ScalarOp.floor_div, total, divisor)
    return where(landed > 0, result.to(x.dtype), x).reshape(op.shape)


def _counted(shape: Shape, index: Index, indices: Value) -> Value:
    graph = indices.graph
    return combined_into(
        graph.value(0, torch.int32, shape), Reducer.sum, index, graph.value(1, torch.int32, indices.shape)
    )


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    op: Operation, x: Value, dim: int, indices: Value, source: Operand, reduce: str, include_self: bool = True
) -> Value:
    if reduce == "sum" and include_self:
        return scatter_add(op, x, dim, indices, source)
    if 0 in indices.shape:
        return x
    base, spread = with_an_axis(x), with_an_axis(indices)

    def count() -> Value:
        """An index that is expanded over features is counted once for all of them."""
        alike = [
            axis
            for axis in repeated_axes(indices)
            if axis != x.axis(dim) and spread.shape[axis] == base.shape[axis]
        ]
        once = first_along(spread, alike)
        shape = tuple(1 if axis in alike else size for axis, size in enumerate(base.shape))
        return _counted(shape, replacing(x, dim, once, once.shape), once)

    index = replacing(x, dim, spread, spread.shape)
    return _reduced(op, base, index, corner(op, source, spread.shape), reduce, include_self, count)


@lowers(aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_by(op: Operation, x: Value, dim: int, indices: Value, source: Operand, reduce: str) -> Value:
    if reduce not in ("add", "multiply"):
        raise Unsupported(f"eager cannot {reduce}")
    return scatter_reduce(op, x, dim, indices, source, "sum" if reduce == "add" else "prod")


@lowers(aten.index_reduce.default)
def index_reduce(
    op: Operation, x: Value, dim: int, indices: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    if not x.shape or reduce == "sum" or source.dtype != x.dtype:
        raise Unsupported("eager refuses it, or it indexes a tensor without axes")
    if 0 in source.shape:
        return x
    axis, vector = x.axis(dim), with_an_axis(indices)
    index = advanced_index(x.rank, along(axis, indices), source.shape)
    source.require_shape((*x.shape[:axis], *vector.shape, *x.shape[axis + 1 :]))

    def count() -> Value:
        return placed(_counted((x.shape[axis],), [vector], vector), x.shape, axis + 1)

    return _reduced(op, x, index, source, reduce, include_self, count)
