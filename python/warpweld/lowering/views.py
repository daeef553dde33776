"""Operators that only move elements. The result's shape is known, so each is just an index function."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from warpweld import _core
from warpweld.lowering.table import Operation, aten, lowers, lowers_cheaply, prims
from warpweld.lowering.value import (
    Graph,
    Operand,
    Shape,
    Size,
    Tensor,
    Unsupported,
    Value,
    coordinates,
    where,
)

_FAR = 2**62  # Beyond any axis, with room to add a size.


def _nearer(position: Size) -> Size:
    """For a bound such as `sys.maxsize`, which means the same anywhere past the end."""
    return max(-_FAR, min(position, _FAR)) if isinstance(position, int) else position


def from_start(position: Size, size: Size) -> Size:
    """A position that counts from the end if it is negative."""
    return position + size * _core.less(position, 0)


def _slice_start(start: Size | None, size: Size) -> Size:
    return 0 if start is None else _core.maximum(from_start(_nearer(start), size), 0)


def _slice_length(size: Size, start: Size | None, end: Size | None, step: Size) -> Size:
    stop = (
        size if end is None or _nearer(end) == _FAR else _core.minimum(from_start(_nearer(end), size), size)
    )
    return _core.maximum((stop - _slice_start(start, size) - 1) // step + 1, 0)


def holds(graph: Graph, condition: Size, shape: Shape) -> Value:
    return graph.iota(condition, shape).to(torch.bool)


@lowers_cheaply(aten.alias, aten.detach, aten.lift_fresh, aten.expand, aten.alias_copy, aten.expand_copy)
def same(op: Operation, x: Value, *sizes: Any, **implicit: Any) -> Value:
    return x


@lowers_cheaply(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.view_copy.default)
def reshape(op: Operation, x: Value, *layout: Any) -> Value:
    return x.reshape(op.shape)


@lowers_cheaply(aten.squeeze, aten.squeeze_copy)
def squeeze(op: Operation, x: Value, dims: int | Sequence[int] | None = None) -> Value:
    axes = (
        range(x.rank)
        if dims is None
        else [x.axis(dim) for dim in ([dims] if isinstance(dims, int) else dims)]
    )
    kept = iter(coordinates(op.shape))
    return x.view(
        op.shape,
        [0 if i in axes and op.graph.hint(size) == 1 else next(kept) for i, size in enumerate(x.shape)],
    )


@lowers_cheaply(aten.unsqueeze, aten.unsqueeze_copy)
def unsqueeze(op: Operation, x: Value, dim: int) -> Value:
    return x.unsqueeze([dim % (x.rank + 1)])


@lowers_cheaply(prims.broadcast_in_dim)
def broadcast_in_dim(op: Operation, x: Value, shape: Shape, axes: Sequence[int]) -> Value:
    return x.unsqueeze([axis for axis in range(len(shape)) if axis not in axes])


@lowers_cheaply(aten.permute, aten.permute_copy)
def permute(op: Operation, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([x.axis(dim) for dim in dims])


@lowers_cheaply(aten.t, aten.transpose, aten.t_copy, aten.transpose_copy)
def transpose(op: Operation, x: Value, first: int = 0, second: int = -1) -> Value:
    a, b = x.axis(first), x.axis(second)
    return x.permute([{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@lowers_cheaply(aten.slice, aten.slice_copy)
def sliced(
    op: Operation, x: Value, dim: int = 0, start: Size | None = None, end: Any = None, step: Size = 1
) -> Value:
    axis = x.axis(dim)
    return x.slice(axis, _slice_start(start, x.shape[axis]), op.shape[axis], step)


@lowers_cheaply(aten.select, aten.select_copy)
def select(op: Operation, x: Value, dim: int, index: Size) -> Value:
    return x.select(x.axis(dim), from_start(index, x.shape[dim]))


@lowers_cheaply(aten.split, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
def split(op: Operation, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    pieces = []
    start: Size = 0
    for result in op.results:
        assert result is not None
        pieces.append(x.slice(x.axis(dim), start, result.shape[dim]))
        start += result.shape[dim]
    return pieces


@lowers_cheaply(aten.unbind, aten.unbind_copy)
def unbind(op: Operation, x: Value, dim: int = 0) -> list[Value]:
    return [x.select(x.axis(dim), position) for position in range(len(op.results))]


@lowers_cheaply(aten.flip, prims.rev)
def flip(op: Operation, x: Value, dims: Sequence[int]) -> Value:
    return op.graph.wrap(op.graph.builder.flip(x.node, [x.axis(dim) for dim in dims])) if x.shape else x


@lowers_cheaply(aten.diagonal, aten.diagonal_copy)
def diagonal(op: Operation, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    *others, position = coordinates(op.shape)
    along = {x.axis(dim1): position + max(-offset, 0), x.axis(dim2): position + max(offset, 0)}
    return x.view(op.shape, [along[axis] if axis in along else others.pop(0) for axis in range(x.rank)])


@lowers_cheaply(aten.unfold, aten.unfold_copy)
def unfold(op: Operation, x: Value, dim: int, size: Size, step: Size) -> Value:
    *index, within = coordinates(op.shape)
    if index:
        index[x.axis(dim)] = index[x.axis(dim)] * step + within
    return x.view(op.shape, index)


@lowers_cheaply(aten.repeat)
def repeat(op: Operation, x: Value, repeats: Shape) -> Value:
    index = coordinates(op.shape)[len(op.shape) - x.rank :]
    return x.view(op.shape, [at % size for at, size in zip(index, x.shape, strict=True)])


def _concatenate(pieces: Sequence[Value], axis: int) -> Value:
    graph = pieces[0].graph
    return graph.wrap(graph.builder.concatenate([piece.node for piece in pieces], axis))


@lowers_cheaply(aten.cat)
def cat(op: Operation, pieces: Sequence[Value], dim: int = 0) -> Value:
    return _concatenate([op.rounded(piece) for piece in pieces if 0 not in piece.shape], dim % len(op.shape))


@lowers_cheaply(aten.stack)
def stack(op: Operation, pieces: Sequence[Value], dim: int = 0) -> Value:
    return cat(op, [unsqueeze(op, piece, dim) for piece in pieces], dim)


def pad(x: Value, before: Sequence[Size], after: Sequence[Size], fill: Operand) -> Value:
    """The amounts are those of the last axes."""
    none = [0] * (x.rank - len(before))
    filling = x.graph.value(fill, x.dtype)
    return x.graph.wrap(x.graph.builder.pad(x.node, [*none, *before], [*none, *after], filling.node))


@lowers_cheaply(aten.constant_pad_nd)
def constant_pad(op: Operation, x: Value, amounts: Sequence[Size], value: Operand = 0) -> Value:
    before, after = amounts[-2::-2], amounts[::-2]
    for size, *ends in zip(x.shape[x.rank - len(before) :], before, after, strict=True):
        left = size + sum(_core.minimum(each, 0) for each in ends)
        op.graph.require(_core.at_most(0, left), "it crops more than there is")
    return pad(x, before, after, op.checked(value))


def _reflect(position: Size, size: Size) -> Size:
    distance = _core.maximum(position, -position)
    return _core.minimum(distance, 2 * (size - 1) - distance)


def clamp(position: Size, size: Size) -> Size:
    return _core.maximum(_core.minimum(position, size - 1), 0)


def _pad_from_within(bring_inside: Any, op: Operation, x: Value, amounts: Sequence[Size]) -> Value:
    index = coordinates(op.shape)
    for axis, before in zip(reversed(range(x.rank)), amounts[::2], strict=False):
        index[axis] = bring_inside(index[axis] - before, x.shape[axis])
    return x.view(op.shape, index)


lowers_cheaply(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)(
    functools.partial(_pad_from_within, _reflect)
)
lowers_cheaply(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)(
    functools.partial(_pad_from_within, clamp)
)


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def fold_margins(op: Operation, grad: Value, x: Value, amounts: Sequence[Size]) -> Value:
    """Axis by axis, each margin's sum goes to the element that it repeats."""
    if not all(isinstance(each, int) for each in amounts) or 0 in grad.shape:
        raise Unsupported("its margins change between calls, or leave nothing")
    grad = grad.widened()
    for axis, before, after in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False):
        length, kept = grad.shape[axis], [0] * (x.rank - 1 - axis)
        folded = pad(grad, [-before, *kept], [-after, *kept], 0)
        first, last = (_core.minimum(each, length) for each in (before, after))
        for amount, start, count, edge in (
            (before, 0, first, 0),
            (after, length - last, last, x.shape[axis] - 1),
        ):
            if op.graph.hint(amount) > 0:
                is_edge = holds(op.graph, _core.equal(coordinates(folded.shape)[axis], edge), folded.shape)
                folded = where(is_edge, folded + grad.slice(axis, start, count).sum([axis]), folded)
        grad = folded
    return grad


def _assign(base: Value, patch: Value, axis: int, start: Size, step: Size = 1) -> Value:
    return base.graph.wrap(
        base.graph.builder.assign_slice(base.node, patch.to(base.dtype).node, axis, start, step)
    )


@lowers_cheaply(aten.slice_scatter)
def slice_scatter(
    op: Operation,
    base: Value,
    patch: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Any = None,
    step: Size = 1,
) -> Value:
    axis = base.axis(dim)
    count = _slice_length(base.shape[axis], start, end, step)
    patch.require_shape((*base.shape[:axis], count, *base.shape[axis + 1 :]))
    return _assign(base, patch, axis, _slice_start(start, base.shape[axis]), step)


@lowers_cheaply(aten.select_scatter)
def select_scatter(op: Operation, base: Value, patch: Value, dim: int, index: Size) -> Value:
    axis = base.axis(dim)
    patch.require_shape(base.shape[:axis] + base.shape[axis + 1 :])
    return _assign(base, patch.unsqueeze([axis]), axis, from_start(index, base.shape[axis]))


def assigned_part(
    base: Tensor,
    patch: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Any = None,
    step: Size = 1,
    *,
    selects: bool,
) -> Tensor:
    """The view of `base` that `slice_scatter` or `select_scatter` assigns to."""
    axis, strides = base.axis(dim), list(base.strides)
    first = _slice_start(start, base.shape[axis])
    strides[axis : axis + 1] = [] if selects else [strides[axis] * step]
    part = base.select(axis, first) if selects else base.slice(axis, first, patch.shape[axis], step)
    return Tensor(part, tuple(strides), base.root, base.offset + first * base.strides[axis])


@lowers_cheaply(aten.slice_backward)
def slice_backward(
    op: Operation, grad: Value, sizes: Shape, dim: int, start: Size, end: Size, step: Size
) -> Value:
    return slice_scatter(op, op.graph.value(0, op.dtype, op.shape), grad, dim, start, end, step)


@lowers_cheaply(aten.select_backward)
def select_backward(op: Operation, grad: Value, sizes: Shape, dim: int, index: Size) -> Value:
    return select_scatter(op, op.graph.value(0, op.dtype, op.shape), grad, dim, index)


@lowers_cheaply(aten.diagonal_scatter)
def diagonal_scatter(
    op: Operation, base: Value, patch: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    index, axes = coordinates(base.shape), (base.axis(dim1), base.axis(dim2))
    rows, columns = (base.shape[axis] for axis in axes)
    length = _core.maximum(_core.minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    patch.require_shape([*(size for axis, size in enumerate(base.shape) if axis not in axes), length])
    if 0 in patch.shape:
        return base
    others = [at for axis, at in enumerate(index) if axis not in axes]
    spread = patch.view(base.shape, [*others, clamp(index[dim1] - max(-offset, 0), patch.shape[-1])])
    return where(
        holds(op.graph, _core.equal(index[dim2] - index[dim1], offset), base.shape), op.rounded(spread), base
    )


def _diagonal_in_reach(graph: Graph, diagonal: Size) -> Size:
    graph.require(_core.within(_nearer(diagonal), -_FAR, _FAR + 1), "its diagonal is too far out")
    return _nearer(diagonal)


@lowers_cheaply(aten.tril)
def tril(op: Operation, x: Value, diagonal: Size = 0) -> Value:
    row, column = coordinates(x.shape)[-2:]
    diagonal = _diagonal_in_reach(op.graph, diagonal)
    return where(holds(op.graph, _core.at_most(column - row, diagonal), x.shape), x, 0)


@lowers_cheaply(aten.triu)
def triu(op: Operation, x: Value, diagonal: Size = 0) -> Value:
    row, column = coordinates(x.shape)[-2:]
    diagonal = _diagonal_in_reach(op.graph, diagonal)
    return where(holds(op.graph, _core.at_most(diagonal, column - row), x.shape), x, 0)


def _last_offset(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _offset_in_root(x: Tensor, shape: Shape, strides: Shape, storage_offset: Size | None) -> Size:
    """Of a view that `as_strided` makes. PyTorch's tracing neither checks nor guards how far that reaches."""
    root = x.root
    offset = x.offset if storage_offset is None else storage_offset - root.storage_start()
    room = _last_offset(root.shape, root.strides) - offset - _last_offset(shape, strides)
    for margin in (offset, room, *strides):
        x.graph.require(_core.at_most(0, margin), "it reaches outside the tensor that it views")
    return offset


@lowers_cheaply(aten.as_strided, aten.as_strided_copy)
def as_strided(
    op: Operation, x: Tensor, shape: Shape, strides: Shape, storage_offset: Size | None = None
) -> Value:
    offset = _offset_in_root(x, shape, strides, storage_offset)
    return op.graph.wrap(op.graph.builder.window(x.root.resident(), shape, strides, offset))


@lowers_cheaply(aten.as_strided_scatter)
def as_strided_scatter(
    op: Operation,
    base: Tensor,
    patch: Value,
    shape: Shape,
    strides: Shape,
    storage_offset: Size | None = None,
) -> Value:
    """Takes each element's place in memory apart again, by the patch's strides from the largest down."""
    if 0 in shape:
        return base
    hint = op.graph.hint
    rest = base.offset - _offset_in_root(base, shape, strides, storage_offset)
    rest += sum(at * stride for at, stride in zip(coordinates(base.shape), base.strides, strict=True))
    index: list[Size] = [0] * len(shape)
    inside: Size = 1
    axes = sorted(
        (axis for axis, size in enumerate(shape) if size != 1), key=lambda axis: -hint(strides[axis])
    )
    for done, axis in enumerate(axes, 1):
        reach = _last_offset(
            [shape[inner] for inner in axes[done:]], [strides[inner] for inner in axes[done:]]
        )
        if not _core.provably_nonnegative(strides[axis] - reach - 1):
            raise Unsupported("its strides may interleave")
        position, rest = rest // strides[axis], rest % strides[axis]
        inside *= _core.within(position, 0, shape[axis])
        index[axis] = clamp(position, shape[axis])
    spread = op.rounded(patch).view(base.shape, index)
    return where(holds(op.graph, inside * _core.equal(rest, 0), base.shape), spread, base)
