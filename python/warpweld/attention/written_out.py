"""Attention that a program writes out: softmax(change(q @ k.T)) @ v."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from warpweld import compat
from warpweld.attention.checkpoints import Call, standing_for
from warpweld.attention.elementwise import is_copy, is_elementwise, only_computes
from warpweld.attention.function import are_plain, attend_like, can_fuse
from warpweld.attention.matrix_products import Product, as_product, as_scaled_product
from warpweld.attention.repeated_heads import read_as_groups
from warpweld.attention.spelling import arguments, has_shape, name_of, subject
from warpweld.lowering.table import aten


def _is_along_keys(softmax: fx.Node) -> bool:
    """Its other arguments, whose order varies, are the result's dtype and where a warning points."""
    given = arguments(softmax, "input dim _stacklevel dtype")
    return given is not None and given.get("dim") in (-1, compat.value_of(softmax).ndim - 1)


def _dropout_rate(node: fx.Node) -> float | None:
    """None unless the node is a dropout that the kernels can do."""
    given = arguments(node, "input p training inplace") if name_of(node) == "dropout" else None
    if given is None or not isinstance(is_on := given.get("training", True), int):
        return None
    rate = given.get("p", 0.5) if is_on else 0
    return rate if isinstance(rate, float | int) and 0 <= rate < 1 else None


def _follow_weights(softmax: fx.Node) -> tuple[list[fx.Node], float, Product] | None:
    """The nodes from the softmax to the product with the values, their rate of dropout, and that product."""
    path, rate = [softmax], 0.0
    while len(path[-1].users) == 1:
        (user,) = path[-1].users
        if product := as_product(user):
            return (path, rate, product) if product.left is path[-1] is not product.right else None
        chance = 0 if is_copy(user) else _dropout_rate(user)
        if chance is None or (chance and rate) or subject(user) is not path[-1]:
            return None
        rate = rate or chance
        path.append(user)
    return None


def _find_scores(path: Sequence[fx.Node]) -> tuple[Product, list[fx.Node]] | None:
    """The product of queries and keys, and all that uses it before the softmax, which nothing else may use."""
    last = subject(path[0])
    frontier, seen = [last], {last}
    for node in frontier:
        if product := as_scaled_product(node):
            if (scores := _elementwise_users(node, path)) and last in scores:
                return product, scores
            continue
        inputs = [each for each in node.all_input_nodes if has_shape(each, compat.value_of(last).shape)]
        frontier.extend(each for each in inputs if each not in seen)
        seen.update(inputs)
    return None


def _elementwise_users(product: fx.Node, path: Sequence[fx.Node]) -> list[fx.Node] | None:
    """`path` starts with the softmax. Its other nodes may use scores for their dtype."""
    scores, node = [product], product.next
    while node is not path[0]:
        if any(each in scores for each in node.all_input_nodes):
            if not is_elementwise(node, scores):
                return None
            scores.append(node)
        node = node.next
    return scores if all(user in path or user in scores for each in scores for user in each.users) else None


def _outline(
    product: Product, scores: Sequence[fx.Node], last: fx.Node
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """The change as a function of the products and of the other nodes that it reads. Scores stay in float32."""
    captures = [
        each
        for node in scores[1:]
        if not is_copy(node)
        for each in node.all_input_nodes
        if each not in scores
    ]
    captures = list(dict.fromkeys([*(addend for addend, _ in product.addends), *captures]))
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"operand{i}") for i, node in enumerate([scores[0], *captures])}
    # Even by 1, since that makes a copy, which may be written to.
    start = graph.call_method("mul", (copies[scores[0]], product.factor))
    for addend, factor in product.addends:
        start = graph.call_method("add", (start, copies[addend]), {"alpha": factor})
    copies[scores[0]] = start
    for node in scores[1:]:
        if is_copy(node):
            is_new = compat.value_of(node) is not compat.value_of(subject(node))
            copies[node] = graph.call_method("to", (copies[subject(node)], torch.float32), {"copy": is_new})
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[last])
    return fx.GraphModule(torch.nn.Module(), graph), captures


def _second_product(q: Tensor, k: Tensor, v: Tensor, scores: Tensor) -> list[Call]:
    weights, values = v.new_empty(scores.shape), v.new_empty(*q.shape[:2], *v.shape[2:])
    return [(aten.bmm.default, (weights.flatten(0, 1), values.flatten(0, 1)))]


def written_out_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    transposed: Sequence[bool],
    change: fx.GraphModule,
    captures: Sequence[Any],
    dropout: float,
    dtype: torch.dtype,
    is_grouped: bool = False,
) -> Tensor:
    k, v = (x.mT if is_transposed else x for x, is_transposed in zip((k, v), transposed, strict=True))
    others = ((*x.shape[:-3], 1) if is_grouped else x.shape[:-2] for x in (k, v))
    leading = torch.broadcast_shapes(q.shape[:-2], *others)
    expected = torch.empty(*leading, q.shape[-2], v.shape[-1], device="meta")
    q, k, v = (x.to(dtype) for x in (q, k, v))
    with standing_for(_second_product):
        return attend_like(
            expected, q, k, v, change, captures, dropout=dropout, blind_is_nan=True, is_writable=True
        )


def fuse(module: fx.GraphModule, softmax: fx.Node) -> bool:
    """Replaces the attention around a softmax, if it is one that there are kernels for."""
    weights = compat.value_of(softmax)
    if not isinstance(weights, Tensor) or not are_plain(weights) or not _is_along_keys(softmax):
        return False
    if not (after := _follow_weights(softmax)) or not (before := _find_scores(after[0])):
        return False
    (path, dropout, second), (first, scores) = after, before
    result, replaced = compat.value_of(second.node), [*scores, *path, second.node]

    # All of it will happen where the second product does, so nothing in between may change what it reads.
    node = first.node
    while (node := node.next) is not second.node:
        if node not in replaced and not only_computes(node):
            return False
    if not are_plain(*(compat.value_of(each) for node in replaced for each in node.all_input_nodes)):
        return False
    q, k, v = compat.value_of(first.left), first.right_as_rows(True), second.right_as_rows(False)
    is_uniform = (
        compat.value_of(first.node).dtype == result.dtype
        and has_shape(second.node, (*weights.shape[:-1], v.shape[-1]))
        and result.is_contiguous()
    )
    if not is_uniform or not can_fuse(q, k, v, (), result.dtype, result.requires_grad):
        return False

    change, captures = _outline(first, scores, subject(softmax))
    module.add_submodule(name := f"change_before_{softmax.name}", change)
    with module.graph.inserting_before(second.node):
        transposed = not first.is_transposed, second.is_transposed
        operands = (
            first.left,
            first.right,
            second.right,
            transposed,
            module.graph.get_attr(name),
            captures,
            dropout,
            result.dtype,
        )
        fused = module.graph.call_function(written_out_attention, operands)
    fused.meta = dict(second.node.meta)
    second.node.replace_all_uses_with(fused)
    for node in reversed(replaced):
        module.graph.erase_node(node)
    fused.kwargs = {"is_grouped": read_as_groups(fused)}
    return True
