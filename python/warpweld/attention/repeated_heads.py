"""Keys and values that a program repeats for each head of queries, which the kernels can read as grouped heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from warpweld import compat
from warpweld.attention.elementwise import is_copy, only_computes
from warpweld.attention.function import are_plain
from warpweld.attention.spelling import arguments, has_shape, name_of


@dataclass(frozen=True)
class _Repeat:
    source: fx.Node
    spare_axis: int | None  # The source's axis of size 1 that was expanded.
    # From the repeated tensor to attention. None of these minds how many heads there are.
    path: Sequence[fx.Node]
    heads: Any


def _axis_before(node: fx.Node, axis: int) -> int | None:
    """Where an axis of the result lies in the first argument, if the node only casts or permutes."""
    rank, name, settings = compat.value_of(node).ndim, name_of(node), node.args[1:]
    if is_copy(node):
        return axis
    if node.target is getattr and settings == ("mT",):
        name, settings = "transpose", (-2, -1)
    axes: Any = settings[0] if settings and isinstance(settings[0], list | tuple) else settings
    if node.kwargs or not all(isinstance(each, int) for each in axes):
        return None
    if name == "transpose":
        first, second = (each % rank for each in axes)
        return int({first: second, second: first}.get(axis, axis))
    return int(axes[axis] % rank) if name == "permute" else None


def _merges_expansion(node: fx.Node, axis: int) -> bool:
    """Whether the node is x.expand(...).reshape(...), where x has the heads on `axis` and then an axis of size 1."""
    expansion: Any = node.args[0]
    if name_of(node) not in ("reshape", "flatten") or name_of(expansion) != "expand":
        return False
    wide = compat.value_of(expansion).shape
    if len(wide) != compat.value_of(node).ndim + 1:
        return False
    before, (heads, copies), after = wide[:axis], wide[axis : axis + 2], wide[axis + 2 :]
    return has_shape(expansion.args[0], (*before, heads, 1, *after)) and has_shape(
        node, (*before, heads * copies, *after)
    )


def _find_repeat(node: Any) -> _Repeat | None:
    path: list[fx.Node] = []
    axis: int | None = compat.value_of(node).ndim - 3
    while axis is not None and axis >= 0 and node.args and isinstance(node.args[0], fx.Node):
        path.insert(0, node)
        operand, rank = node.args[0], compat.value_of(node).ndim
        if _merges_expansion(node, axis):
            source: Any = operand.args[0]
            return _Repeat(source, axis + 1, path, compat.value_of(source).shape[axis])
        if name_of(node) == "repeat_interleave":
            given = arguments(node, "input repeats dim", "output_size") or {}
            is_even = isinstance(given.get("repeats"), int)
            is_along_heads = given.get("dim") in (axis, axis - rank)
            heads = compat.value_of(operand).shape[axis] if is_even and is_along_heads else None
            return None if heads is None else _Repeat(operand, None, path, heads)
        axis, node = _axis_before(node, axis), operand
    return None


def _call(node: fx.Node, method: str, *arguments: Any) -> fx.Node:
    result = node.graph.call_method(method, (node, *arguments))
    compat.set_value(result, getattr(compat.value_of(node), method)(*arguments))
    return result


def _is_undisturbed(repeat: _Repeat, attention: fx.Node) -> bool:
    node: Any = repeat.path[0] if repeat.spare_axis is None else repeat.path[0].args[0]
    while node is not attention and only_computes(node):
        node = node.next
    return node is attention


def _without_repeat(repeat: _Repeat) -> fx.Node:
    node = repeat.source if repeat.spare_axis is None else _call(repeat.source, "squeeze", repeat.spare_axis)
    for original in repeat.path[1:]:
        operand, node = node, node.graph.node_copy(original)
        node.update_arg(0, operand)
    return node


def has_repeated_keys(node: fx.Node) -> bool:
    """Whether it is a call of scaled_dot_product_attention whose keys the program repeats."""
    if name_of(node) != "scaled_dot_product_attention" or len(node.args) < 3:
        return False
    return are_plain(compat.value_of(node)) and _find_repeat(node.args[1]) is not None


def read_as_groups(attention: fx.Node) -> bool:
    """Takes the repetition out of a call whose first arguments are queries, keys and values."""
    given: Any = attention.args
    q, k, v = map(compat.value_of, given[:3])
    if min(x.ndim for x in (q, k, v)) < 3 or not q.shape[-3] == k.shape[-3] == v.shape[-3]:
        return False
    keys, values = map(_find_repeat, given[1:3])
    if keys is None or values is None or keys.heads != values.heads:
        return False
    if not _is_undisturbed(keys, attention) or not _is_undisturbed(values, attention):
        return False
    with attention.graph.inserting_before(attention):
        attention.args = (given[0], _without_repeat(keys), _without_repeat(values), *given[3:])
    return True


def keep_layout(node: fx.Node, order: Sequence[int]) -> None:
    """Gives the node's users its result in this order of axes, whichever the node itself now gives."""
    users = list(node.users)
    with node.graph.inserting_before(node.next):
        dense = _call(_call(node, "permute", *order), "contiguous")
        result = _call(dense, "permute", *map(order.index, range(len(order))))
    for user in users:
        user.replace_input_with(node, result)
