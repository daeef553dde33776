"""Higher-order operators that only say how their graph may be compiled. Traced through, it fuses like any other code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from warpweld import compat


def call_graph(graph: Callable[..., Any], *operands: Any) -> Any:
    return graph(*operands)


def inline_graphs(root: torch.nn.Module) -> None:
    """For a graph of Dynamo's, whose meaning stays the same."""
    for module in (each for each in root.modules() if isinstance(each, fx.GraphModule)):
        nodes = [node for node in module.graph.nodes if compat.is_foreach_map(node.target)]
        for node in nodes:
            node.target, node.kwargs = call_graph, {}
        if nodes:
            module.recompile()
