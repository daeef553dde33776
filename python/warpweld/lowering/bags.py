"""`embedding_bag` and its gradients.

Bags of one length are a lookup and a reduction. Others are cut into chunks of one length, whose results meet
atomically. Either way, ATen's bookkeeping becomes plain arithmetic, which is dropped where nothing needs it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from warpweld._core import Reducer
from warpweld.compat import is_known_empty
from warpweld.lowering.indexing import advanced_index, checked_by
from warpweld.lowering.own_operators import define, ops
from warpweld.lowering.scatters import combined_into, require_atomics
from warpweld.lowering.searching import bisect
from warpweld.lowering.table import Operation, aten, decomposes, lowers
from warpweld.lowering.value import Size, Unsupported, Value, coordinates, is_float, where

_SUM, _MEAN, _MAX = range(3)
_CHUNK = 8

# Chunks cost a few passes over the result, which only long bags repay, unless that is small.
_SHORTEST_CHUNKED, _MOST_SMALL_RESULTS = 16, 1 << 18


def _reduce_in_aten(
    table: Tensor,
    ids: Tensor,
    starts: Tensor,
    weights: Tensor | None,
    sizes: Tensor | None,
    mode: int,
    padding: int,
) -> tuple[Tensor, Tensor]:
    embed = aten._embedding_bag if mode == _MAX else aten._embedding_bag_forward_only
    values, *_, rows = embed(table, ids, starts, False, mode, False, weights, False, padding)
    return values, rows.long() if mode == _MAX else ids.new_empty(values.shape, dtype=torch.int64)


def _empty_results(table: Tensor, ids: Tensor, starts: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    shape = starts.shape[0], table.shape[1]
    return table.new_empty(shape), table.new_empty(shape, dtype=torch.int64)


# Each bag's sum, or that over its size; or its greatest number, with the row of the table that first has it.
define(
    "reduce_bags(Tensor table, Tensor ids, Tensor starts, Tensor? weights, Tensor? sizes, int mode, int padding)"
    " -> (Tensor, Tensor)",
    _reduce_in_aten,
    _empty_results,
)


def _owners(starts: Tensor, total: int) -> Tensor:
    """The bag of each id."""
    return torch.searchsorted(starts, torch.arange(total, device=starts.device), right=True) - 1


@decomposes(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    table: Tensor, ids: Tensor, offsets: Tensor, scale_grad_by_freq: bool = False, mode: int = _SUM,
    sparse: bool = False, per_sample_weights: Tensor | None = None, include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Any:  # fmt: skip
    weights, starts = per_sample_weights, offsets[:-1] if include_last_offset else offsets
    is_plain = table.ndim == 2 and is_float(table.dtype) and ids.ndim == starts.ndim == 1
    is_plain &= {ids.dtype, offsets.dtype} <= {torch.int32, torch.int64}
    if weights is not None:
        is_plain &= mode == _SUM and weights.dtype == table.dtype and weights.shape == ids.shape
    if not is_plain or scale_grad_by_freq or sparse or any(map(is_known_empty, (table, ids, starts))):
        return NotImplemented

    total = ids.shape[0]
    first = starts.long()
    end = torch.cat((first[1:], first.new_full((1,), total)))
    sizes, leaders = end - first, first
    if padding_idx >= 0:
        counted = torch.nn.functional.pad((ids != padding_idx).cumsum(0), (1, 0))
        sizes, leaders = counted[end] - counted[first], torch.searchsorted(counted, counted[first] + 1) - 1
    divisors = sizes if mode == _MEAN else None
    values, rows = ops.reduce_bags(table, ids, starts, weights, divisors, mode, padding_idx)
    if mode == _MAX:
        # Eager starts from a bag's first row, and takes only what is greater. So a NaN there stays.
        leader = ids[leaders.clamp(max=total - 1)]
        is_beaten, is_empty = values > table[leader], (sizes == 0)[:, None]
        values = values.where(is_beaten, table[leader]).masked_fill(is_empty, 0)
        rows = rows.where(is_beaten, leader[:, None]).masked_fill(is_empty, 0)
    kept = _owners(starts, total), sizes, rows if mode == _MAX else sizes.new_zeros(0)
    return values, *(each.to(ids.dtype) for each in kept)


@decomposes(aten._embedding_bag_backward.default)
def table_gradient(
    grad: Tensor, ids: Tensor, offsets: Tensor, owners: Tensor, sizes: Tensor, rows: Tensor, num_weights: int,
    scale_grad_by_freq: bool, mode: int, sparse: bool, weights: Tensor | None, padding_idx: int = -1,
) -> Any:  # fmt: skip
    if scale_grad_by_freq or sparse or not is_float(grad.dtype) or any(map(is_known_empty, (grad, ids))):
        return NotImplemented
    if mode == _MAX:
        shares = grad.masked_fill((sizes == 0)[:, None], 0)
        return grad.new_zeros(num_weights, grad.shape[1]).scatter_add(0, rows.long(), shares)
    shares = grad.to(torch.promote_types(grad.dtype, torch.float32))
    shares = (shares / sizes.clamp(min=1)[:, None] if mode == _MEAN else shares).index_select(0, owners)
    shares = shares if weights is None else shares * weights[:, None]
    return aten.embedding_dense_backward(shares, ids, num_weights, padding_idx, False).to(grad.dtype)


@decomposes(aten._embedding_bag_per_sample_weights_backward.default)
def weights_gradient(
    grad: Tensor,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    owners: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Any:
    if not is_float(grad.dtype) or any(map(is_known_empty, (grad, ids))):
        return NotImplemented
    # `owners` may be ATen's, which leaves them out on a CPU.
    owners = _owners(offsets, ids.shape[0]).clamp(max=grad.shape[0] - 1)
    shares = grad.to(torch.promote_types(grad.dtype, torch.float32))[owners]
    return (shares * table[ids]).sum(1).masked_fill(ids == padding_idx, 0).to(grad.dtype)


def _reduce_groups(
    table: Value, ids: Value, weights: Value | None, counts: Value | None, takes_max: bool
) -> list[Value]:
    """Over the second axis of `ids`, where `counts` holds. A maximum comes with its place along that axis."""
    shape = (*ids.shape, table.shape[1])
    rows = table.gather(shape, advanced_index(2, [ids], shape)).widened()
    if weights is not None:
        rows = rows * weights.widened().unsqueeze([2])
    if takes_max:
        rows = where(rows.equals(rows), rows, -math.inf)
    if counts is not None:
        rows = where(counts.unsqueeze([2]), rows, -math.inf if takes_max else 0)
    return rows.reduce(Reducer.argmax if takes_max else Reducer.sum, [1], keep=False)


def _even_bags(
    op: Operation,
    table: Value,
    ids: Value,
    weights: Value | None,
    padding: int,
    takes_max: bool,
    length: Size,
) -> list[Value]:
    shape = (op.shape[0], length)
    ids, weights = ids.reshape(shape), weights and weights.reshape(shape)
    values, *places = _reduce_groups(
        table, ids, weights, ids.differs(padding) if padding >= 0 else None, takes_max
    )
    return [values, ids.gather(op.shape, [coordinates(op.shape)[0], *places]) if takes_max else op.rounded(0)]


def _chunks(starts: Value, total: Size) -> tuple[Value, Value, Value]:
    """Each chunk's bag, the positions of its ids, and which of them are in that bag. The last chunks may have none."""
    graph, (bags,) = starts.graph, starts.shape
    count = (total + (_CHUNK - 1) * bags) // _CHUNK
    ends = graph.wrap(
        graph.builder.concatenate([starts.slice(0, 1, bags - 1).node, graph.iota(total, (1,)).node], 0)
    )
    is_valid = (starts <= ends) & (starts.equals(0) | (graph.iota(coordinates((bags,))[0], (bags,)) > 0))
    needed = (checked_by(is_valid, ends - starts) + (_CHUNK - 1)) >> _CHUNK.bit_length() - 1
    chunk, through = graph.iota(coordinates((count,))[0], (count,)), needed.scan(Reducer.sum, 0)
    bag = bisect(through, chunk, right=True).at_most(bags - 1)
    origin = starts - (through - needed) * _CHUNK
    first, end = (each.gather((count,), [bag]).unsqueeze([1]) for each in (origin, ends))
    places = first + graph.iota(
        coordinates((count, _CHUNK))[0] * _CHUNK + coordinates((count, _CHUNK))[1], (count, _CHUNK)
    )
    return bag, places.at_most(end - 1).at_least(0), places < end


def _uneven_bags(
    op: Operation,
    table: Value,
    ids: Value,
    starts: Value,
    weights: Value | None,
    padding: int,
    takes_max: bool,
) -> list[Value]:
    graph, (total,), (bags, width) = op.graph, ids.shape, op.shape
    if (
        graph.hint(total) < _SHORTEST_CHUNKED * graph.hint(bags)
        and graph.hint(bags * width) > _MOST_SMALL_RESULTS
    ):
        raise Unsupported("ATen is faster on many short bags of uneven lengths")
    if not takes_max:
        require_atomics(op)
    bag, places, counts = _chunks(starts.to(torch.int64), total)
    chosen, weights = ids.gather(places.shape, [places]), weights and weights.gather(places.shape, [places])
    if padding >= 0:
        counts &= chosen.differs(padding)
    parts, *slots = _reduce_groups(table, chosen, weights, counts, takes_max)
    index = advanced_index(2, [bag], parts.shape)
    if not takes_max:
        return [
            combined_into(graph.value(0, parts.dtype, op.shape), Reducer.sum, index, parts),
            op.rounded(0),
        ]

    best = combined_into(graph.value(-math.inf, parts.dtype, op.shape), Reducer.max, index, parts)
    place = places.gather(parts.shape, [coordinates(parts.shape)[0], *slots])
    last = graph.value(total - 1, torch.int64, op.shape)
    first = combined_into(
        last, Reducer.min, index, where(parts.equals(best.gather(parts.shape, index)), place, total)
    )
    return [best, ids.gather(op.shape, [first])]


@lowers(ops.reduce_bags)
def reduce_bags(
    op: Operation, table: Value, ids: Value, starts: Value, weights: Value | None, sizes: Value | None, mode: int,
    padding: int,
) -> list[Value]:  # fmt: skip
    graph, length = op.graph, op.graph.progressions.get(starts.node)
    if length is not None and graph.hint(length * op.shape[0]) == graph.hint(ids.shape[0]):
        graph.require_equal(length * op.shape[0], ids.shape[0])
        values, rows = _even_bags(op, table, ids, weights, padding, mode == _MAX, length)
    else:
        values, rows = _uneven_bags(op, table, ids, starts, weights, padding, mode == _MAX)
    return [values if sizes is None else values / sizes.at_least(1).to(values.dtype).unsqueeze([1]), rows]
