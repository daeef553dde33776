"""Writes at positions that other tensors hold.

Sums are atomic. An assignment first finds which value comes last at each position, and then gathers that
one: so it repeats exactly when indices collide, and fuses with what follows. With one index to a row nothing
collides, and either is a comparison. Nor do the positions that a sort has found, which are simply written to.
`overwrites.py` has the forms that write a tensor where it lies.
"""

from collections.abc import Sequence

import torch

from warpweld import _core
from warpweld._core import Reducer, ScalarOp
from warpweld.lowering.indexing import advanced_index, along, first_indexed_axis, placed, with_an_axis
from warpweld.lowering.overwrites import Index, Target, assigned, last_of_equals, scatter_in_place
from warpweld.lowering.spikes import spike
from warpweld.lowering.table import Operation, aten, composite, lowers
from warpweld.lowering.value import (
    Graph,
    Operand,
    Shape,
    Size,
    Unsupported,
    Value,
    apply,
    coordinates,
    flat_position,
    is_float8,
    volume,
    where,
)

_FEWEST_SPARED = 1 << 21  # To clear and read so many float32 sums takes as long as two more launches.


def require_atomics(op: Operation) -> None:
    if op.dtype.is_floating_point and torch.are_deterministic_algorithms_enabled():
        raise Unsupported("atomic sums of floats are not deterministic")


def _same_order(bits: Value) -> Value:
    """From a float's bits to an integer that compares as the float does, and back."""
    return apply(ScalarOp.bit_xor, bits, (bits >> 8 * bits.dtype.itemsize - 1) & torch.iinfo(bits.dtype).max)


def combined_into(
    base: Value,
    reducer: Reducer,
    index: Index,
    values: Value,
    strides: Shape | None = None,
    wraps_negative: bool = False,
) -> Value:
    """Atomically, in a dtype of 32 bits or more. There is only a maximum of integers, so other extremes take keys."""
    is_real, is_narrow = base.dtype.is_floating_point, base.dtype.itemsize < 4
    dtype = (torch.float32 if is_real else torch.int32) if is_narrow else base.dtype
    dtype = torch.int64 if dtype == torch.uint32 else dtype
    base, values, strides = (
        base.to(dtype),
        values.to(dtype),
        strides or tuple(_core.contiguous_strides(base.shape)),
    )
    if reducer in (Reducer.sum, Reducer.product) or (reducer == Reducer.max and not is_real):
        return base.scatter(reducer, index, values, strides, wraps_negative)

    def flipped(keys: Value) -> Value:
        return ~keys if reducer == Reducer.min else keys

    def key(x: Value) -> Value:
        if not is_real:
            return flipped(x)
        number = flipped(_same_order(apply(ScalarOp.same_bits, x)))
        return where(x.equals(x), number, torch.iinfo(number.dtype).max)  # NaN wins.

    best = flipped(key(base).scatter(Reducer.max, index, key(values), strides, wraps_negative))
    return apply(ScalarOp.same_bits, _same_order(best)) if is_real else best


def _add(op: Operation, base: Value, index: Index, values: Value, wraps_negative: bool = False) -> Value:
    if 0 in values.shape:
        return base
    require_atomics(op)
    strides = op.first.strides if op.shape else None
    total = combined_into(
        op.rounded(with_an_axis(base)), Reducer.sum, index, op.rounded(values), strides, wraps_negative
    )
    return total if op.shape else total.select(0, 0)


def _has_one_per_row(x: Value, axis: int, shape: Shape) -> bool:
    return shape == (*x.shape[:axis], 1, *x.shape[axis + 1 :]) and x.rank > 0


def _put_in_rows(x: Value, axis: int, indices: Value, peak: Value, wraps_negative: bool = False) -> Value:
    """The indices are looked up in a range, which checks them."""
    extent = (x.shape[axis],)
    place = x.graph.iota(coordinates(extent)[0], extent).gather(indices.shape, [indices], wraps_negative)
    return spike(x.shape, axis, place, peak, x)


def _last_writer(
    shape: Shape, index: Index, space: Shape, rank: Size, wraps_negative: bool, graph: Graph
) -> Value:
    """For each position of `shape`, the greatest `rank` among the points of `space` that land on it, or -1."""
    count = volume(space)
    dtype = torch.int32 if isinstance(count, int) and count < 2**31 else torch.int64
    none = graph.value(-1, dtype, shape)
    ranks = graph.iota(rank, space).to(dtype)
    return none.scatter(Reducer.max, index, ranks, tuple(_core.contiguous_strides(shape)), wraps_negative)


def _put_in_place(x: Target, given: dict[int, Value], patch: Value, accumulate: bool, wraps: bool) -> Value:
    graph, start = x.graph, first_indexed_axis(given)
    space = graph.common_shape(each.shape for each in given.values())
    count, indexed = (volume(space),), tuple(x.shape[axis] for axis in given)
    vectors = {axis: each.expand(space).reshape(count) for axis, each in given.items()}
    places = list(vectors.values())
    shape = (*patch.shape[:start], *count, *patch.shape[start + len(space) :])

    def by_table() -> Value:
        return _last_writer(indexed, places, count, coordinates(count)[0], wraps, graph).gather(
            count, places, wraps
        )

    def last_writers() -> Value:
        keys = graph.iota(flat_position(coordinates(indexed), indexed), indexed).gather(count, places, wraps)
        return placed(last_of_equals(keys, 0, volume(indexed), by_table), shape, start + 1)

    index = advanced_index(x.rank, [vectors.get(axis) for axis in range(x.rank)], shape)
    return scatter_in_place(x, index, patch.reshape(shape), wraps, accumulate, start, last_writers)


def _put(
    op: Operation,
    x: Value,
    indices: Sequence[Value | None],
    values: Operand,
    accumulate: bool,
    wraps_negative: bool,
) -> Value:
    """`x[indices] = values`, or `+=`."""
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    space = op.graph.common_shape(each.shape for each in given.values())
    others = [axis for axis in range(x.rank) if axis not in given]
    start = first_indexed_axis(given)
    sizes = [x.shape[axis] for axis in others]
    shape = (*sizes[:start], *space, *sizes[start:])
    index = advanced_index(x.rank, indices, shape)
    if isinstance(values, Value) and values.shape and values.dtype != x.dtype:
        raise Unsupported("its values have another dtype")
    patch = op.checked(values)
    if 0 in shape:
        return x
    patch = (
        patch.reshape(patch.shape[patch.rank - len(shape) :]) if patch.rank > len(shape) else patch
    ).expand(shape)
    if isinstance(x, Target):
        if accumulate:
            require_atomics(op)
        return _put_in_place(x, given, patch, accumulate, wraps_negative)
    if (
        x.rank == len(given) == 2
        and op.graph.progressions.get(given[0].node) == 1
        and given[0].shape == space == x.shape[:1]
    ):
        column, patch = given[1].expand(space).unsqueeze([1]), patch.unsqueeze([1])
        return _put_in_rows(x, 1, column, x + patch if accumulate else patch, wraps_negative)
    if accumulate:
        return _add(op, x, index, patch, wraps_negative)

    rank = flat_position(coordinates(space), space)
    indexed = tuple(x.shape[axis] for axis in given)
    writer = _last_writer(indexed, list(given.values()), space, rank, wraps_negative, op.graph).unsqueeze(
        others
    )
    at: list[Size | Value] = [coordinates(x.shape)[axis] for axis in others]
    at.insert(start, writer.at_least(0))
    written = patch.reshape((*sizes[:start], volume(space), *sizes[start:])).gather(x.shape, at)
    return where(writer >= 0, written, x)


@lowers(aten.index_put, aten._unsafe_index_put)
def index_put(
    op: Operation, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False
) -> Value:
    *skipped, mask = indices
    if mask is not None and mask.dtype == torch.bool and not any(skipped) and volume(values.shape) == 1:
        mask.require_shape(x.shape[len(skipped) : len(skipped) + mask.rank])
        value = op.rounded(values).reshape(())
        return where(placed(mask, x.shape, len(skipped) + mask.rank), x + value if accumulate else value, x)
    return _put(op, x, indices, values, accumulate, wraps_negative=True)


def _put_along(
    op: Operation, x: Value, dim: int, index: Value, values: Operand, accumulate: bool, wraps: bool = False
) -> Value:
    if not x.shape:
        raise Unsupported("it indexes a tensor without axes")
    axis = x.axis(dim)
    if isinstance(values, Value) and values.shape:
        values.require_shape((*x.shape[:axis], volume(index.shape), *x.shape[axis + 1 :]))
    return _put(op, x, along(axis, index), values, accumulate, wraps)


@lowers(aten.index_add)
def index_add(op: Operation, x: Value, dim: int, index: Value, source: Value, alpha: Operand = 1) -> Value:
    is_plain = isinstance(alpha, int) and alpha == 1 and source.dtype == op.dtype
    return _put_along(op, x, dim, index, source if is_plain else source * op.checked(alpha), accumulate=True)


@lowers(aten.index_copy)
def index_copy(op: Operation, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _put_along(op, x, dim, index, source, accumulate=False)


@lowers(aten.index_fill)
def index_fill(op: Operation, x: Value, dim: int, index: Value, value: Operand) -> Value:
    return _put_along(op, x, dim, index, value, accumulate=False, wraps=True)


@composite(aten.index_fill.int_Tensor)
def fill_with_tensor(x: torch.Tensor, dim: int, index: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """PyTorch's gradient for `value` lists the distinct indices, and its tracer takes them to be one."""
    shape = [size if axis == dim % x.ndim else 1 for axis, size in enumerate(x.shape)]
    chosen = x.new_zeros(x.size(dim) if shape else 1, dtype=torch.bool).index_fill(0, index, True)
    return torch.where(chosen.view(shape), value.to(x.dtype), x)


def replacing(x: Value, dim: int, indices: Value, shape: Shape) -> list[Size | Value]:
    """The coordinates of `shape`, with `indices` in the place of one."""
    at: list[Size | Value] = [*coordinates(shape)]
    at[x.axis(dim)] = indices
    return at


def corner(op: Operation, source: Operand, shape: Shape) -> Value:
    """`scatter` reads only as much of its source as it has indices."""
    value = op.checked(source)
    return value.view(shape, coordinates(shape)) if value.shape else value.expand(shape)


def _scatter_in_place(x: Target, dim: int, indices: Value, values: Value, accumulate: bool) -> Value:
    axis, space = x.axis(dim), indices.shape
    index = replacing(x, dim, indices, space)

    def by_table() -> Value:
        return _last_writer(x.shape, index, space, coordinates(space)[axis], False, x.graph).gather(
            space, index
        )

    def last_writers() -> Value:
        return last_of_equals(indices, axis, volume(x.shape), by_table)

    return scatter_in_place(x, index, values, False, accumulate, axis, last_writers)


@lowers(aten.scatter_add)
def scatter_add(op: Operation, x: Value, dim: int, indices: Value, source: Operand) -> Value:
    if 0 in indices.shape:
        return x
    indices = with_an_axis(indices)
    values = corner(op, source, indices.shape)
    if isinstance(x, Target) and x.shape:
        require_atomics(op)
        return _scatter_in_place(x, dim, indices, values, accumulate=True)
    if _has_one_per_row(x, x.axis(dim), indices.shape):
        return _put_in_rows(x, x.axis(dim), indices, x + values)
    return _add(op, x, replacing(x, dim, indices, indices.shape), values)


def _put_distinct(op: Operation, x: Value, index: Index, values: Value) -> Value:
    """A scattered store of less than a word is slow, so a tensor that gets many is widened meanwhile."""
    are_many = op.graph.hint(2 * volume(values.shape)) >= op.graph.hint(volume(x.shape))
    if not are_many or x.dtype.itemsize >= 4 or is_float8(x.dtype):
        return assigned(x, op.first.strides, index, values)
    word = torch.float32 if x.dtype.is_floating_point else torch.int32
    return assigned(x.to(word), op.first.strides, index, values.to(word)).to(x.dtype)


@lowers(aten.scatter.src, aten.scatter.value)
def scatter(op: Operation, x: Value, dim: int, indices: Value, source: Operand) -> Value:
    if 0 in indices.shape:
        return x
    base, indices = with_an_axis(x), with_an_axis(indices)
    space = indices.shape
    if isinstance(x, Target) and x.shape:
        return _scatter_in_place(x, dim, indices, corner(op, source, space), accumulate=False)
    if _has_one_per_row(x, x.axis(dim), space):
        return _put_in_rows(x, x.axis(dim), indices, corner(op, source, space))
    if x.shape and op.graph.distinct_along.get(indices.node) == x.axis(dim):
        return _put_distinct(op, x, replacing(x, dim, indices, space), corner(op, source, space))
    writer = _last_writer(
        base.shape, replacing(x, dim, indices, space), space, coordinates(space)[dim], False, op.graph
    )
    at: list[Size | Value] = [
        _core.minimum(each, size - 1) for each, size in zip(coordinates(base.shape), space, strict=True)
    ]
    at[dim] = writer.at_least(0)
    return where(writer >= 0, corner(op, source, space).gather(base.shape, at), base).reshape(x.shape)


def _sums_of_few_rows(op: Operation, indices: Value, rows: Value) -> Value:
    """Only the rows that get any have float32 sums, each at the place of the last index that names it."""
    graph, count = op.graph, indices.shape
    require_atomics(op)
    graph.require(_core.less(0, count[0]), "it has no indices")
    owners = _last_writer(op.shape[:1], [indices], count, coordinates(count)[0], False, graph)
    slots = advanced_index(2, [owners.gather(count, [indices])], rows.shape)
    sums = combined_into(graph.value(0, op.dtype, rows.shape), Reducer.sum, slots, op.rounded(rows))
    owners = owners.unsqueeze([1])
    return where(owners >= 0, sums.gather(op.shape, [owners.at_least(0), coordinates(op.shape)[1]]), 0)


@lowers(aten.embedding_dense_backward)
def embedding_backward(
    op: Operation, grad: Value, indices: Value, rows: Size, padding_index: Size, scale_by_frequency: bool
) -> Value:
    if scale_by_frequency:
        raise Unsupported("it scales by frequency")
    if padding_index != -1:
        grad = where(indices.differs(padding_index).unsqueeze([indices.rank]), grad, 0)
    hint, count = op.graph.hint, volume(indices.shape)
    unused = (hint(rows) - 2 * hint(count)) * hint(op.shape[1])
    if op.dtype.itemsize < 4 and unused > _FEWEST_SPARED and 0 not in grad.shape:
        return _sums_of_few_rows(op, indices.reshape((count,)), grad.reshape((count, op.shape[1])))
    return _add(op, op.graph.value(0, op.dtype, op.shape), advanced_index(2, [indices], grad.shape), grad)
