"""Keeps complex values as pairs of reals from one operator to the next, so that their kernels fuse."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from warpweld import compat
from warpweld.lowering.table import aten

# Operators that only move or add elements. From their tensor's rank and their other arguments, to the arguments that
# do the same to its pairs.
_MOVES: dict[Any, Callable[..., tuple[Any, ...]]] = {
    aten.alias.default: lambda rank: (),
    aten.detach.default: lambda rank: (),
    aten.view.default: lambda rank, sizes: ([*sizes, 2],),
    aten._unsafe_view.default: lambda rank, sizes: ([*sizes, 2],),
    aten.expand.default: lambda rank, sizes: ([*sizes, 2],),
    aten.permute.default: lambda rank, order: ([*(dim % rank for dim in order), rank],),
    aten.t.default: lambda rank: (0, rank - 1),
    aten.transpose.int: lambda rank, first, second: (first % rank, second % rank),
    aten.unsqueeze.default: lambda rank, dim: (dim % (rank + 1),),
    aten.squeeze.dim: lambda rank, dim: (dim % rank,),
    aten.select.int: lambda rank, dim, index: (dim % rank, index),
    aten.slice.Tensor: lambda rank, dim=0, *bounds: (dim % rank, *bounds),
    aten.index_select.default: lambda rank, dim, indices: (dim % rank, indices),
    aten.index.Tensor: lambda rank, indices: (indices,),
    aten.slice_backward.default: lambda rank, sizes, dim, *bounds: ([*sizes, 2], dim % rank, *bounds),
    aten.sum.dim_IntList: lambda rank, dims, *keep: ([dim % rank for dim in dims or range(rank)], *keep),
}
_VIEWS = (aten.view_as_real.default, aten.view_as_complex.default, aten._conj.default)


def _is_move(z: fx.Node) -> bool:
    if z.target not in _MOVES or z.kwargs:
        return False
    source, result = compat.value_of(z.all_input_nodes[0]), compat.value_of(z)
    return source.ndim > 0 and not any(map(compat.depends_on_data, result.shape))


class _Splitter:
    """Makes its nodes just before a `view_as_real`, and like it."""

    def __init__(self, user: fx.Node) -> None:
        self.user = user

    def pairs(self, z: fx.Node, is_conjugated: bool = False) -> fx.Node:
        """Those of `z`, or of its conjugate: of the one that is not conjugated lazily."""
        source = z.all_input_nodes[0] if z.all_input_nodes else z
        if z.target is aten._conj.default and isinstance(number := z.args[0], complex):
            return self._constant(number if is_conjugated else number.conjugate(), compat.value_of(z))
        if z.target is aten._conj.default:
            return self.pairs(source, not is_conjugated)
        if z.target is aten.view_as_complex.default:
            return source
        if _is_move(z) and compat.value_of(z).is_conj() == compat.value_of(source).is_conj():
            others = _MOVES[z.target](compat.value_of(source).ndim, *z.args[1:])
            target = aten.transpose.int if z.target is aten.t.default else z.target
            return self._call(target, self.pairs(source, is_conjugated), *others)
        return self._call(
            aten.view_as_real.default, self._call(aten._conj.default, z) if is_conjugated else z
        )

    def _constant(self, number: complex, like: Tensor) -> fx.Node:
        """The gradient of a product with a number conjugates that as if it were a tensor."""
        settings = {"dtype": like.dtype.to_real(), "device": like.device}
        parts = [self._call(aten.full.default, [], each, **settings) for each in (number.real, number.imag)]
        return self._call(aten.stack.default, parts)

    def _call(self, target: Any, *args: Any, **settings: Any) -> fx.Node:
        with self.user.graph.inserting_before(self.user):
            node = self.user.graph.call_function(target, args, settings)
        examples: Any = fx.map_arg(args, compat.value_of)
        node.meta = self.user.meta | {"val": compat.untraced(target, *examples, **settings)}
        return node


def _is_complex(node: fx.Node) -> bool:
    value = compat.value_of(node)
    return isinstance(value, Tensor) and value.is_complex()


def keep_apart(graph: fx.Graph) -> None:
    if not (views := graph.find_nodes(op="call_function", target=aten.view_as_real.default)):
        return
    results = graph.output_node().all_input_nodes
    may_be_aliases = results if any(map(_is_complex, results)) else []
    for view in views:
        if view not in may_be_aliases:
            view.replace_all_uses_with(_Splitter(view).pairs(view.all_input_nodes[0]))
    for node in reversed(graph.nodes):
        if not node.users and (node.target in _VIEWS or (node.target in _MOVES and _is_complex(node))):
            graph.erase_node(node)
