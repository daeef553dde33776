"""Scatters of rows by the order that a sort gives, as a mixture of experts makes them, become lookups.

That order is a permutation, so each place gets a known number of rows, and its inverse says which. No atomics are
needed, and the sums repeat bit for bit. Only the joint graph shows this: a backward pass gets the order as any tensor.
"""

import itertools
import operator
from typing import Any

import torch
from torch import fx

from warpweld import compat
from warpweld.frontend.node_writer import NodeWriter
from warpweld.lowering.table import aten
from warpweld.lowering.value import math_dtype

_SORTS = (aten.sort.default, aten.sort.stable)
_INVERSE = "warpweld_is_inverse"
_LONGEST_SORTED_AGAIN = 512  # That takes one launch, where a scatter takes two.


def _original(node: fx.Node) -> fx.Node:
    while node.target in (aten.detach.default, aten.alias.default):
        node = node.all_input_nodes[0]
    return node


def _as_order(index: Any) -> tuple[fx.Node, int] | None:
    """The permutation and the `count` if the index is `permutation // count`."""
    if not isinstance(index, fx.Node):
        return None
    index, count = _original(index), 1
    is_division = index.target is aten.floor_divide.default or (
        index.target is aten.div.Tensor_mode and index.kwargs.get("rounding_mode") is not None
    )
    if is_division and type(index.args[1]) is int and index.args[1] > 0:
        index, count = _original(index.all_input_nodes[0]), index.args[1]
    is_order = (
        index.target is operator.getitem and index.args[1] == 1 and index.all_input_nodes[0].target in _SORTS
    )
    is_permutation = (is_order or _INVERSE in index.meta) and len(compat.shape_of(index)) == 1
    return (index, count) if is_permutation else None


def _index_of_rows(node: fx.Node) -> Any:
    """The one index of a lookup or a scatter, if it is along the first axis."""
    args: Any = node.args
    if node.target in (aten.index.Tensor, aten.index_put.default):
        return args[1][0] if len(args[1]) == 1 else None
    is_along_axis = node.target in (
        aten.index_select.default,
        aten.index_add.default,
        aten.index_copy.default,
    )
    return args[2] if is_along_axis and args[1] == 0 else None


def permutes_rows(node: fx.Node) -> bool:
    """Such a lookup costs a kernel no more than reading its result would."""
    is_lookup = node.target in (aten.index.Tensor, aten.index_select.default)
    return is_lookup and _as_order(_index_of_rows(node)) is not None


def _inverse(writer: NodeWriter, order: fx.Node) -> fx.Node:
    like = compat.value_of(order)
    if compat.is_known(like.shape[0] <= _LONGEST_SORTED_AGAIN):
        with writer.mode:
            results = aten.sort.default(like)
        return writer.giving(
            results[1], operator.getitem, writer.giving(results, aten.sort.default, order), 1
        )
    positions = writer.call(aten.arange.default, *writer.sizes(order), dtype=like.dtype, device=like.device)
    inverse = writer.call(
        aten.index_add.default, writer.call(aten.zeros_like.default, order), 0, order, positions
    )
    inverse.meta[_INVERSE] = True
    return inverse


def _rewrite(scatter: fx.Node, order: fx.Node, count: int, inverses: dict[fx.Node, fx.Node]) -> None:
    args: Any = scatter.args
    is_put = scatter.target is aten.index_put.default
    base, rows = args[0], args[2 if is_put else 3]
    adds = scatter.target is aten.index_add.default or (is_put and any(args[3:]))
    result, given = compat.value_of(scatter), compat.value_of(rows)
    is_alike = given.dtype == result.dtype and given.device == result.device == compat.value_of(order).device
    fits = (
        compat.shape_of(rows) == (*compat.shape_of(order), *compat.shape_of(base)[1:])
        and result.ndim == given.ndim
        and compat.is_known(result.shape[0] * count == given.shape[0])
        and is_alike
    )
    if not fits or scatter.kwargs or not result.is_floating_point() or not (adds or count == 1):
        return
    if result.itemsize == 1 or not result.is_contiguous():
        return
    writer = NodeWriter(scatter)
    if order not in inverses:
        inverses[order] = _inverse(writer, order)
    moved = writer.call(aten.index_select.default, rows, 0, inverses[order])
    if adds:
        places, *rest = writer.sizes(base)
        wide = math_dtype(result.dtype)
        moved = writer.cast(moved, wide)
        if count > 1:
            moved = writer.call(
                aten.sum.dim_IntList, writer.call(aten.view.default, moved, [places, count, *rest]), [1]
            )
        moved = writer.cast(writer.call(aten.add.Tensor, moved, writer.cast(base, wide)), result.dtype)
    scatter.replace_all_uses_with(moved)
    scatter.graph.erase_node(scatter)


def _sum_in_sorted_order(total: fx.Node, orders: dict[fx.Node, fx.Node]) -> None:
    """`(rows[inverse] * repeated).sum(-1)` is the gradient of the shares by which rows are weighed. That of the rows
    themselves is needed in sorted order, so in that order one kernel makes both from the same loads."""
    args: Any = total.args
    product = args[0]
    if product.target is not aten.mul.Tensor or len(product.all_input_nodes) != 2 or len(product.users) > 1:
        return
    shape = compat.shape_of(product)
    if total.kwargs or args[1] not in ([-1], [len(shape) - 1]) or not compat.value_of(total).is_contiguous():
        return
    for repeated, viewed in itertools.permutations(product.all_input_nodes):
        if repeated.target is not aten.expand.default or viewed.target is not aten.view.default:
            continue
        moved = viewed.all_input_nodes[0]
        inverse = _index_of_rows(moved) if moved.target is aten.index_select.default else None
        is_alike = compat.shape_of(repeated) == compat.shape_of(viewed) == shape
        if inverse not in orders or not is_alike or compat.shape_of(moved)[1:] != shape[-1:]:
            continue
        writer, rows = NodeWriter(total), moved.all_input_nodes[0]
        dense = writer.call(aten.clone.default, repeated, memory_format=torch.contiguous_format)
        flat = writer.call(aten.view.default, dense, writer.sizes(rows))
        picked = writer.call(aten.index_select.default, flat, 0, orders[inverse])
        sums = writer.call(aten.sum.dim_IntList, writer.call(aten.mul.Tensor, picked, rows), [1])
        unsorted = writer.call(aten.index_select.default, sums, 0, inverse)
        sizes = writer.sizes(viewed)[:-1] + [1] * any(args[2:])
        total.replace_all_uses_with(writer.call(aten.view.default, unsorted, sizes))
        total.graph.erase_node(total)
        total.graph.erase_node(product)
        return


def rewrite_scatters(graph: fx.Graph) -> None:
    inverses: dict[fx.Node, fx.Node] = {}
    for node in list(graph.nodes):
        is_scatter = node.target in (aten.index_put.default, aten.index_add.default, aten.index_copy.default)
        if is_scatter and (found := _as_order(_index_of_rows(node))):
            _rewrite(node, *found, inverses)
    orders = {inverse: order for order, inverse in inverses.items()}
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList) if orders else ():
        _sum_in_sorted_order(total, orders)
