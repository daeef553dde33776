"""Finds the calls of `bincount` whose size is known: they count positions along an axis that `minlength` covers.

That is how a router counts each expert's tokens. It must be seen before PyTorch traces a size that depends on data.
"""

import operator
from typing import Any

import torch
from torch import fx

from warpweld import compat
from warpweld.attention.spelling import arguments, name_of, subject, writes_in_place
from warpweld.lowering.own_operators import ops

_KEEP_VALUES = {
    "flatten",
    "view",
    "reshape",
    "ravel",
    "squeeze",
    "unsqueeze",
    "contiguous",
    "clone",
    "t",
    "long",
}

# Their parameters, and the default of `dim`.
_FINDERS = {
    "topk": ("input k dim largest sorted", -1),
    "sort": ("input dim descending stable", -1),
    "argsort": ("input dim descending stable", -1),
    "argmax": ("input dim keepdim", None),
    "argmin": ("input dim keepdim", None),
}


def _searched_extent(finder: fx.Node) -> Any:
    parameters, default = _FINDERS[name_of(finder)]
    if (given := arguments(finder, parameters)) is None:
        return None
    x, dim = compat.value_of(given["input"]), given.get("dim", default)
    return x.shape[dim] if isinstance(dim, int) and x.ndim else None


def _finder_of(node: Any) -> fx.Node | None:
    """The call whose positions are all that `node` holds."""
    value = compat.value_of(node) if isinstance(node, fx.Node) else None
    if not isinstance(value, torch.Tensor) or value.dtype != torch.int64 or compat.is_transformed(value):
        return None
    if name_of(node) in ("argsort", "argmax", "argmin"):
        return node  # type: ignore[no-any-return]
    source = subject(node)
    if node.target in (operator.getitem, getattr) and name_of(source) in ("topk", "sort"):
        if node.args[1] in (1, "indices"):
            return source  # type: ignore[no-any-return]
        return _finder_of(subject(source)) if node.args[1] in (0, "values") else None
    return _finder_of(source) if name_of(node) in _KEEP_VALUES or node.target is operator.getitem else None


def fix_sizes(module: torch.nn.Module) -> None:
    if not isinstance(module, fx.GraphModule):
        return
    nodes = list(module.graph.nodes)
    for place, node in enumerate(nodes):
        given = arguments(node, "input weights minlength") if name_of(node) == "bincount" else None
        if not given or given.get("weights") is not None or not (finder := _finder_of(given["input"])):
            continue
        bins, extent = given.get("minlength", 0), _searched_extent(finder)
        least = compat.value_of(bins) if isinstance(bins, fx.Node) else bins
        may_change = any(map(_may_write, nodes[nodes.index(finder) : place]))
        is_vector = compat.value_of(given["input"]).ndim == 1
        if extent is not None and is_vector and not may_change and compat.surely(extent <= least):
            node.op, node.target = "call_function", ops.count_positions.default
            node.args, node.kwargs = (given["input"], bins), {}
            module.recompile()


def _may_write(node: fx.Node) -> bool:
    """To a tensor of positions."""
    values = map(compat.value_of, node.all_input_nodes)
    if not any(isinstance(each, torch.Tensor) and not each.is_floating_point() for each in values):
        return False
    is_plain = name_of(node) or node.target is getattr
    return not is_plain or writes_in_place(node) or node.target is operator.setitem
