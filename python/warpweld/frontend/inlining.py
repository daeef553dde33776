"""Higher-order operators that are traced through, so that they fuse like any other code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from warpweld import compat
from warpweld.frontend.associative_scans import make_differentiable


def call_graph(graph: Callable[..., Any], *operands: Any) -> Any:
    return graph(*operands)


def inline_graphs(root: torch.nn.Module) -> None:
    """For a graph of Dynamo's, whose meaning stays the same."""
    for module in (each for each in root.modules() if isinstance(each, fx.GraphModule)):
        nodes = [node for node in module.graph.nodes if compat.is_foreach_map(node.target)]
        for node in nodes:
            node.target, node.kwargs = call_graph, {}
        scans = [node for node in module.graph.nodes if node.target is compat.associative_scan]
        nodes += [node for node in scans if make_differentiable(module, node)]
        if nodes:
            module.recompile()
