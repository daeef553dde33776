"""Cuts a graph so that the Python after it sees the whole gradient of each of its results.

To autograd, a compiled graph is one step. If one result is computed from another, then a hook on the earlier one, or its
`grad`, misses what flows back through the later one.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from warpweld import compat


def results_with_dependents(graph: fx.Graph) -> set[fx.Node]:
    """The differentiable results from which another is computed."""
    results = {
        node
        for node in graph.output_node().all_input_nodes
        if node.op != "placeholder" and getattr(compat.value_of(node), "requires_grad", False)
    }
    sources: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node in results or node in sources:
            sources.update(node.all_input_nodes)
    return results & sources


def switches_modes(graph: fx.Graph) -> bool:
    """As autocast does, with a call that takes no tensor and gives none. A cut might fall inside such a region."""
    calls = (node for node in graph.nodes if node.op == "call_function" and not node.all_input_nodes)
    return any(not isinstance(compat.value_of(node), torch.Tensor) for node in calls)


def cut_after(
    module: fx.GraphModule, nodes: set[fx.Node], compile_part: Callable[[fx.GraphModule], Callable[..., Any]]
) -> Callable[..., Any]:
    parts, count = {}, 0
    for node in module.graph.nodes:
        parts[node] = count
        count += node in nodes
    whole = split_module(module, torch.nn.Module(), parts.__getitem__, keep_original_order=True)
    for name, part in list(whole.named_children()):
        if isinstance(part, fx.GraphModule) and name.startswith("submod_"):
            delattr(whole, name)
            setattr(whole, name, compile_part(part))
    return cast(Callable[..., Any], whole.forward)
