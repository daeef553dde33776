"""Moves the making of attention's masks into the regions that use them.

A model makes its mask once, from positions and a few small tensors, and hands it to each layer. As an operand it would be
a mere tensor. Inside the region, attention sees its formula, and so skips the tiles that it hides and reads no mask.
"""

import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import fx

from warpweld import compat
from warpweld.attention.operators import ATTENTION_PASSES
from warpweld.compat import aot
from warpweld.frontend.epilogues import elements_of
from warpweld.frontend.saving import with_views
from warpweld.lowering.own_operators import ops
from warpweld.lowering.table import CHEAP, aten, lowering_of

_LEAST_GROWTH = 4  # From the tensors that a mask is made of to the mask, in elements.
_LOOKUPS = (aten.index.Tensor, aten.index_select.default, aten.gather.default, aten.embedding.default)


def _is_cheap(node: fx.Node) -> bool:
    if node.op != "call_function" or node.target is ops.products.default:
        return False
    is_arithmetic = all(
        isinstance(compat.value_of(each), torch.SymInt) for each in (node, *node.all_input_nodes)
    )
    return is_arithmetic or lowering_of(node.target) in CHEAP


@dataclass(frozen=True)
class _Formula:
    """Both are in an order that depends on its structure alone."""

    nodes: list[fx.Node]  # Each after its inputs.
    sources: list[fx.Node]

    @staticmethod
    def of(results: Sequence[fx.Node]) -> "_Formula":
        formula, seen = _Formula([], []), set()
        pending = [(node, False) for node in results]
        while pending:
            node, has_inputs = pending.pop()
            if has_inputs:
                formula.nodes.append(node)
            elif node not in seen and _is_cheap(node):
                pending += [(node, True), *((each, False) for each in node.all_input_nodes)]
            elif node not in seen:
                formula.sources.append(node)
            seen.add(node)
        return formula

    def structure(self, results: Sequence[fx.Node]) -> str:
        numbers = {node: (i,) for i, node in enumerate([*self.sources, *self.nodes])}
        calls: Any = [(node.target, node.args, node.kwargs) for node in self.nodes]
        layouts = [_layout_of(compat.value_of(source)) for source in self.sources]
        return repr((layouts, fx.map_arg([calls, *results], numbers.__getitem__)))


def _layout_of(value: Any) -> Any:
    return (value.dtype, value.device, value.shape, value.stride()) if torch.is_tensor(value) else value


def _is_settled(value: Any) -> bool:
    """Whether it is a tensor or an integer, and has no size that depends on data."""
    if isinstance(value, torch.Tensor):
        return not compat.has_size_from_data(value)
    return isinstance(value, torch.SymInt) and not compat.depends_on_data(value)


def _is_worth_moving(mask: fx.Node, overwritten: Collection[fx.Node]) -> bool:
    """A lookup for each score costs more than reading its result. And a backward pass must find the sources unchanged."""
    formula = _Formula.of([mask])
    lookups = [node for node in formula.nodes if node.target in _LOOKUPS]
    return (
        all(_is_settled(compat.value_of(each)) and each not in overwritten for each in formula.sources)
        and _LEAST_GROWTH * sum(map(elements_of, formula.sources)) <= elements_of(mask)
        and all(elements_of(node) < elements_of(mask) for node in lookups)
        and bool(formula.nodes)
    )


def _arguments_of(body: fx.GraphModule) -> list[fx.Node]:
    return [node for node in body.graph.nodes if node.op == "placeholder"]


def _places_of_masks(body: fx.GraphModule) -> list[int]:
    """Among its arguments: those that attention's scores are computed from."""
    passes = [node for node in body.graph.nodes if node.target in ATTENTION_PASSES]
    scores = [each for node in passes for each in node.args[3:5] if each is not None]
    sources = _Formula.of(scores).sources
    return [place for place, node in enumerate(_arguments_of(body)) if node in sources]


def _making(body: fx.GraphModule, masks: Mapping[int, fx.Node], formula: _Formula) -> fx.GraphModule:
    """It takes the formula's sources last, in place of the masks. Where it returned a mask, it returns None."""
    graph, arguments = fx.Graph(), _arguments_of(body)
    copies = {node: graph.node_copy(node) for i, node in enumerate(arguments) if i not in masks}
    for i, source in enumerate(formula.sources):
        copies[source] = graph.placeholder(f"mask_source_{i}")
        compat.describe_like(copies[source], source, compat.value_of(source))
    for node in formula.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    made = {arguments[i]: copies[mask] for i, mask in masks.items()}
    results: Any = graph.graph_copy(body.graph, copies | made)
    graph.output(tuple(None if each in made.values() else each for each in results))
    changed = fx.GraphModule(body, graph)
    changed.meta = body.meta
    return changed


def _bypass(call: fx.Node, body: fx.GraphModule, masks: Mapping[int, fx.Node]) -> None:
    """A forward body returns what its backward body needs, even its own arguments."""
    arguments = _arguments_of(body)
    given = {arguments[place]: mask for place, mask in masks.items()}
    returned = [given.get(each) for each in cast(Any, body.graph.output_node().args[0])]
    for user in list(call.users):
        if user.target is operator.getitem and (mask := returned[cast(int, user.args[1])]):
            user.replace_all_uses_with(mask)
            call.graph.erase_node(user)
    values = zip(compat.value_of(call), returned, strict=True)
    compat.describe_like(call, call, tuple(None if mask else value for value, mask in values))


def move_masks_in(module: fx.GraphModule) -> None:
    """For an inference graph, or a joint one whose regions are cut into their passes. Uses of a body whose masks have
    one structure go on sharing it."""
    graph = module.graph
    calls = [node for node in graph.nodes if compat.is_region(node.target)]
    overwritten = with_views(aot.overwritten_arguments(graph), graph.nodes) if calls else ()
    is_worth_moving = functools.cache(lambda mask: _is_worth_moving(mask, overwritten))
    places_of_masks = functools.cache(_places_of_masks)
    names: dict[tuple[Any, ...], str] = {}

    for call in calls:
        holder, identifier, *operands = call.args
        body = getattr(module, holder.target)
        masks = {
            place: mask
            for place in places_of_masks(body)
            if isinstance(mask := operands[place], fx.Node) and is_worth_moving(mask)
        }
        if not masks:
            continue
        formula = _Formula.of([*masks.values()])
        kind = body, *masks, formula.structure([*masks.values()])
        if kind not in names:
            names[kind] = f"{holder.target}_masked_{len(names)}"
            module.add_module(names[kind], _making(body, masks, formula))
        _bypass(call, body, masks)
        with graph.inserting_before(call):
            new_holder = graph.get_attr(names[kind])
        new_holder.meta = dict(holder.meta)
        others = [each for place, each in enumerate(operands) if place not in masks]
        call.args = new_holder, identifier, *others, *formula.sources
        if not holder.users:
            graph.erase_node(holder)
