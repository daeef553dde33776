"""Reads at positions that other tensors hold."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from warpweld.lowering.table import Operation, aten, lowers_cheaply
from warpweld.lowering.value import Shape, Size, Tensor, Unsupported, Value, coordinates


def placed(indices: Value, shape: Shape, end: int) -> Value:
    """`indices`, with its last axis just before axis `end` of `shape`."""
    return indices.unsqueeze(range(indices.rank, indices.rank + len(shape) - end))


def with_an_axis(x: Value) -> Value:
    return x if x.shape else x.expand((1,))


def repeated_axes(x: Value) -> list[int]:
    """Those along which it is expanded, or could be."""
    strides = x.strides if isinstance(x, Tensor) else x.shape
    return [axis for axis, size in enumerate(x.shape) if size == 1 or strides[axis] == 0]


def first_along(x: Value, axes: Collection[int]) -> Value:
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return x.view(shape, coordinates(shape))


def checked_by(is_valid: Value, x: Value) -> Value:
    """`x`. Where it is not valid the kernel stops, as at an index out of range."""
    shape = x.graph.common_shape([is_valid.shape, x.shape])
    zero = x.graph.value(0, x.dtype, (1,))
    return x + zero.gather(shape, [(~is_valid).to(torch.int32)])


def along(axis: int, indices: Value) -> list[Value | None]:
    """A vector of indices, as `x[:, :, indices]` has them."""
    if indices.rank > 1:
        raise Unsupported("its indices are not a vector")
    return [*[None] * axis, with_an_axis(indices)]


def first_indexed_axis(axes: Collection[int]) -> int:
    """The indices' axes take the place of those that they index if these are adjacent, and else come first."""
    return min(axes) if max(axes) - min(axes) < len(axes) else 0


def advanced_index(rank: int, indices: Sequence[Value | None], shape: Shape) -> list[Size | Value]:
    """The coordinates of `x[indices]`, of shape `shape`, in a tensor `x` of this rank."""
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    if any(each.dtype not in (torch.int32, torch.int64) for each in given.values()):
        raise Unsupported("it is indexed by a mask")
    start = first_indexed_axis(given)
    end = start + len(shape) - (rank - len(given))
    others = coordinates(shape)
    del others[start:end]
    return [placed(given[axis], shape, end) if axis in given else others.pop(0) for axis in range(rank)]


@lowers_cheaply(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(op: Operation, x: Value, indices: Sequence[Value | None]) -> Value:
    return x.gather(op.shape, advanced_index(x.rank, indices, op.shape), wraps_negative=True)


@lowers_cheaply(aten.embedding)
def embedding(op: Operation, table: Value, indices: Value, *for_backward: Any) -> Value:
    return table.gather(op.shape, advanced_index(table.rank, [indices], op.shape))


@lowers_cheaply(aten.index_select)
def index_select(op: Operation, x: Value, dim: int, indices: Value) -> Value:
    if not x.shape:
        return with_an_axis(x).gather((), [indices.reshape(())])
    return x.gather(op.shape, advanced_index(x.rank, along(x.axis(dim), indices), op.shape))


@lowers_cheaply(aten.gather)
def gather(op: Operation, x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    at: list[Size | Value] = [*coordinates(op.shape)] or [0]
    at[x.axis(dim)] = indices
    return with_an_axis(x).gather(op.shape, at)
