"""What the forward pass saves, and what the backward pass computes again.

The choice is a minimum cut through the joint graph, weighed in bytes of memory traffic. So a backward pass
gets narrow inputs and small statistics, and repeats the elementwise arithmetic inside its own kernels.
"""

import operator
from collections.abc import Iterable
from typing import cast

import torch
from torch import fx

from warpweld import _core, compat
from warpweld.attention.operators import ATTENTION_PASSES
from warpweld.attention.packed import PACKED_PASSES
from warpweld.compat import aot
from warpweld.compat.aot import JointGraph
from warpweld.frontend import epilogues, permutations, quantised_factors
from warpweld.lowering.table import CHEAP, aten, lowering_of
from warpweld.lowering.value import CORE_DTYPES

_UNCUTTABLE = 1 << 56
_LAST_RESORT = 1 << 44
_SOURCE, _SINK = 0, 1
_LONGEST_NORM = 8  # In operators.


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and _is_view(node.args[0])
    return compat.returns_view(node.target)


def _fuses(node: fx.Node) -> bool:
    """Whether a generated kernel computes the node, if anything has to."""
    value = compat.value_of(node)
    if node.target is operator.getitem and isinstance(node.args[0], fx.Node):
        return _fuses(node.args[0])
    if isinstance(value, torch.Tensor) and value.dtype not in CORE_DTYPES:
        return False
    return lowering_of(node.target) is not None or node.target is aten.copy_.default


def _needs_in_memory(reader: fx.Node, node: fx.Node) -> bool:
    if reader.target not in (*ATTENTION_PASSES, *PACKED_PASSES):
        return not _fuses(reader)
    for operand in cast(tuple[fx.Node, ...], reader.args[:3]):  # Queries, keys and values.
        while operand is not node and _is_view(operand):
            operand = operand.all_input_nodes[0]
        if operand is node:
            return True
    return False


def _is_number(node: fx.Node) -> bool:
    return isinstance(compat.value_of(node), compat.SYMBOLIC_NUMBERS)


class _Costs:
    def __init__(self, joint: JointGraph, has_epilogues: bool) -> None:
        self.joint = joint
        products = [node for node in joint.nodes if joint.is_forward(node) and epilogues.is_product(node)]
        self.repeated = epilogues.huge_logits(products)
        self.made_early = quantised_factors.made_early(joint)
        self.in_epilogues: set[fx.Node] = set()
        for node in joint.nodes if has_epilogues else ():
            sources = self.in_epilogues.intersection(node.all_input_nodes)
            if epilogues.is_product(node) or any(epilogues.continues(node, each) for each in sources):
                self.in_epilogues.add(node)

        # Kernels fuse only within a stage, and each call of PyTorch's starts a new one.
        self.stage: dict[fx.Node, int] = {}
        for node in joint.nodes:
            latest = max((self.stage[each] for each in node.all_input_nodes), default=0)
            is_call = node.all_input_nodes and not _fuses(node) and not _is_number(node)
            self.stage[node] = latest + bool(is_call)

        # The users of a node's memory, through any views.
        self.readers: dict[fx.Node, list[fx.Node]] = {}
        for node in reversed(joint.nodes):
            users = [user for user in node.users if not _is_number(user)]
            self.readers[node] = [
                reader for user in users for reader in (self.readers[user] if _is_view(user) else [user])
            ]

    def can_recompute(self, node: fx.Node) -> bool:
        if node.op == "placeholder" or aot.must_save(node) or node in self.made_early:
            return False
        if (
            node.op == "get_attr"
            or node.target is operator.getitem
            or _is_view(node)
            or node in self.repeated
            or self._is_looked_up_in_place(node)
            or not self.joint.is_forward(node)
        ):
            return True
        if _is_number(node):
            return not any(
                isinstance(compat.value_of(each), torch.Tensor) for each in node.all_input_nodes
            ) or "sym_" in str(node.target)
        if not _fuses(node) or lowering_of(node.target) not in CHEAP:
            return False
        # It is no use to compute again what must then be stored, or what a long chain of stages has led to.
        return not any(self._is_read_from_memory(node, reader) for reader in self.readers[node])

    def _is_looked_up_in_place(self, node: fx.Node) -> bool:
        return permutations.permutes_rows(node) and all(
            _fuses(reader) or reader.target is aten._grouped_mm.default for reader in self.readers[node]
        )

    def _is_read_from_memory(self, node: fx.Node, reader: fx.Node) -> bool:
        if reader.op == "output":
            return False
        if self.joint.is_forward(reader):
            return _fuses(reader) and self.stage[reader] > self.stage[node] > 0
        return _needs_in_memory(reader, node)

    def of_saving(self, node: fx.Node) -> int:
        value = compat.value_of(node)
        if isinstance(value, torch.SymInt):
            return 1
        if _is_number(node):
            return 8 if not self.can_recompute(node) else _UNCUTTABLE
        if not isinstance(value, torch.Tensor):
            return 0 if node.op == "placeholder" else _UNCUTTABLE
        if node in self.joint.overwritten:
            return _LAST_RESORT  # The backward pass would see the new contents.
        if self.joint.is_parameter(node):
            return 0
        if _is_view(node) and not aot.must_save(node):
            return _UNCUTTABLE
        size = value.element_size() * epilogues.elements_of(node)
        return size if self._is_stored_anyway(node) else 2 * size

    def _is_stored_anyway(self, node: fx.Node) -> bool:
        readers = [each for each in self.readers[node] if each.op == "output" or self.joint.is_forward(each)]
        if any(each.op == "output" or _needs_in_memory(each, node) for each in readers):
            return True
        if node in self.in_epilogues:
            return any(
                epilogues.normalises(each, node) or permutations.permutes_rows(each) for each in readers
            )
        return not _fuses(node)


def mask_by_arguments(graph: fx.Graph) -> None:
    """The gradient of a ReLU can take its mask from the argument as well as from the result. After a norm, the
    argument follows from what the norm's own gradient reads, so the result need not be read too."""
    for node in graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        grad, result, threshold = node.args
        while result.target in (aten.detach.default, aten.alias.default):
            result = result.args[0]
        if result.target is not aten.relu.default or threshold != 0:
            continue
        sources = _large_sources(result)
        if len(sources) == 1 and any(sources <= set(user.all_input_nodes) for user in node.users):
            node.args = grad, result.args[0], threshold


def _large_sources(node: fx.Node) -> set[fx.Node]:
    """The values of its own shape from which cheap arithmetic leads to it."""

    seen, pending, sources = {node}, [node], set()
    while pending and len(seen) <= _LONGEST_NORM:
        if lowering_of((current := pending.pop()).target) not in CHEAP:
            sources.add(current)
            continue
        fresh = [
            each
            for each in current.all_input_nodes
            if each not in seen and compat.shape_of(each) == compat.shape_of(node)
        ]
        seen.update(fresh)
        pending += fresh
    return set() if pending else sources


def choose_saved(joint: JointGraph, has_epilogues: bool) -> list[fx.Node]:
    """Each node is two vertices: computing it, and having it. The backward pass is the sink's side."""
    costs = _Costs(joint, has_epilogues)
    computing = {node: 2 * (i + 1) for i, node in enumerate(joint.nodes)}
    edges = []
    for node, vertex in computing.items():
        if joint.needs_gradients(node) or aot.must_recompute(node):
            edges.append((vertex, _SINK, _UNCUTTABLE))
            continue
        if joint.is_gradient(node):
            edges.append((vertex + 1, _SINK, _UNCUTTABLE))
        if not costs.can_recompute(node):
            edges.append((_SOURCE, vertex, _UNCUTTABLE))
        edges.append((vertex, vertex + 1, costs.of_saving(node)))
        edges += [(vertex + 1, computing[user], _UNCUTTABLE) for user in node.users if user.op != "output"]
    in_backward = _core.sink_side_of_min_cut(2 * len(computing) + 2, edges, _SOURCE, _SINK)
    return [node for node, vertex in computing.items() if in_backward[vertex + 1] and not in_backward[vertex]]


def with_views(tensors: Iterable[fx.Node], nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found = set(tensors)
    for node in nodes:
        if _is_view(node) and node.args[0] in found:
            found.add(node)
    return found


def with_unrepeatable(joint: JointGraph, saved: list[fx.Node]) -> list[fx.Node]:
    """Under a memory budget, PyTorch has the backward pass repeat anything. This adds what would come out otherwise
    the second time: random numbers, and what was computed from an argument that has since been written."""
    stale = with_views(joint.overwritten, joint.nodes)

    def is_unrepeatable(node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return is_unrepeatable(node.all_input_nodes[0])
        if node in stale or joint.needs_gradients(node) or aot.must_recompute(node):
            return False
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        return is_random or aot.must_save(node) or not stale.isdisjoint(node.all_input_nodes)

    chosen, needed = set(saved), {node for node in joint.nodes if joint.is_gradient(node)}
    for node in reversed(joint.nodes):
        if node not in needed or node in chosen:
            continue
        if isinstance(compat.value_of(node), torch.Tensor) and is_unrepeatable(node):
            chosen.add(node)
        else:
            needed.update(node.all_input_nodes)
    return [node for node in joint.nodes if node in chosen and (node in needed or _is_number(node))]
