"""Finds attention in Dynamo's graphs before autograd takes it apart."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import fx

from warpweld import compat
from warpweld.attention import flex, scaled_dot_product, written_out
from warpweld.attention.elementwise import name_of
from warpweld.attention.function import planned_device
from warpweld.attention.repeated_heads import has_repeated_keys


def _fuser_of(node: fx.Node) -> Callable[[fx.GraphModule, fx.Node], bool] | None:
    if node.target is compat.FLEX_OPERATORS[0]:
        return flex.fuse
    if has_repeated_keys(node):
        return scaled_dot_product.fuse
    return written_out.fuse if name_of(node) == "softmax" else None


def _candidates(graph: fx.Graph) -> list[fx.Node]:
    return list(filter(_fuser_of, graph.nodes))


def _rewrite(module: fx.GraphModule, stack: ExitStack) -> None:
    as_it_was = fx.Graph()
    as_it_was.output(as_it_was.graph_copy(module.graph, {}))
    stack.callback(setattr, module, "graph", as_it_was)
    for node in _candidates(module.graph):
        if fuse := _fuser_of(node):
            fuse(module, node)
    module.recompile()


@contextmanager
def fusing_attention(module: torch.nn.Module, device: str | None) -> Iterator[None]:
    """For as long as the module is traced. Afterwards it can run in eager PyTorch again."""
    with ExitStack() as stack:
        stack.callback(planned_device.reset, planned_device.set(device))
        for each in list(module.modules()):
            if isinstance(each, fx.GraphModule) and _candidates(each.graph):
                _rewrite(each, stack)
        yield
