"""Attention that a program writes out: softmax(change(q @ k.T)) @ v."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, fx

from warpweld import compat
from warpweld.attention.elementwise import (
    argument,
    is_copy,
    is_elementwise,
    name_of,
    only_computes,
    writes_in_place,
)
from warpweld.attention.function import attend_like, can_fuse
from warpweld.attention.repeated_heads import read_as_groups


@dataclass(frozen=True)
class _Product:
    """left @ right, or left @ right.mT if the right operand is transposed."""

    node: fx.Node
    left: fx.Node
    right: fx.Node
    is_transposed: bool
    factor: float = 1
    addends: Sequence[tuple[fx.Node, float]] = ()  # Each with a factor of its own.

    def right_as_rows(self, wanted_transposed: bool) -> Tensor:
        right: Tensor = compat.value_of(self.right)
        return right if self.is_transposed == wanted_transposed else right.mT


def _as_product(node: fx.Node) -> _Product | None:
    operands = [each for each in node.args if isinstance(each, fx.Node)]
    if (
        len(operands) != 2
        or node.kwargs
        or any(getattr(compat.value_of(each), "ndim", 0) < 2 for each in operands)
    ):
        return None
    if name_of(node) in ("matmul", "bmm", "mm"):
        return _Product(node, operands[0], operands[1], is_transposed=False)
    if name_of(node) != "einsum" or not isinstance(node.args[0], str):
        return None
    left, right, result = [*node.args[0].replace(" ", "").replace("->", ",").split(","), ""][:3]
    letters = left.replace("...", "") + result[-1:]
    is_batched = (
        left[:-2] == right[:-2] == result[:-2]
        and left[:-1] == result[:-1]
        and len(set(letters)) == len(letters)
    )
    if not is_batched or right[-2:] not in (left[-1] + result[-1], result[-1] + left[-1]):
        return None
    return _Product(node, operands[0], operands[1], is_transposed=right[-1] == left[-1])


def _as_first_product(node: fx.Node) -> _Product | None:
    if name_of(node) != "baddbmm":
        return _as_product(node)
    alpha, beta = (node.kwargs.get(name, 1) for name in ("alpha", "beta"))
    if (
        len(node.args) != 3
        or writes_in_place(node)
        or not isinstance(alpha, int | float)
        or not isinstance(beta, int | float)
    ):
        return None
    addend, left, right = cast(Sequence[fx.Node], node.args)
    return _Product(node, left, right, False, alpha, [(addend, beta)] if beta else [])


def _dropout_rate(node: fx.Node) -> float | None:
    rate, is_on = argument(node, 1, "p", default=0.5), argument(node, 2, "training", "train", default=True)
    return 0.0 if not is_on else rate if isinstance(rate, float | int) and 0 <= rate < 1 else None


def _follow_weights(softmax: fx.Node) -> tuple[list[fx.Node], float, _Product] | None:
    """The nodes from the softmax to the product with the values, their rate of dropout, and that product."""
    path, rate = [softmax], 0.0
    while len(path[-1].users) == 1:
        (user,) = path[-1].users
        if product := _as_product(user):
            return (path, rate, product) if product.left is path[-1] is not product.right else None
        if name_of(user) == "dropout" and not rate:
            if (chance := _dropout_rate(user)) is None:
                return None
            rate = chance
        elif not (is_copy(user) and user.args[0] is path[-1]):
            return None
        path.append(user)
    return None


def softmax_before(node: fx.Node) -> fx.Node | None:
    """The softmax whose weights the node multiplies, if it does, with no dropout in between."""
    product = _as_product(node)
    weights: Any = product and product.left
    while weights and (is_copy(weights) or (name_of(weights) == "dropout" and _dropout_rate(weights) == 0)):
        weights = weights.args[0]
    return weights if weights and name_of(weights) == "softmax" else None


def _find_scores(path: Sequence[fx.Node]) -> tuple[_Product, list[fx.Node]] | None:
    """The product of queries and keys, and all that uses it before the softmax, which nothing else may use."""
    last = argument(path[0], 0, "input")
    frontier, seen = [last], {last}
    for node in frontier:
        if product := _as_first_product(node):
            if (scores := _elementwise_users(node, path)) and last in scores:
                return product, scores
            continue
        inputs = [
            each
            for each in node.all_input_nodes
            if getattr(compat.value_of(each), "shape", None) == compat.value_of(last).shape
        ]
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
    product: _Product, scores: Sequence[fx.Node], last: fx.Node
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
    start = graph.call_method(
        "mul", (copies[scores[0]], product.factor)
    )  # Also a copy, which may be written to.
    for addend, factor in product.addends:
        start = graph.call_method("add", (start, copies[addend]), {"alpha": factor})
    copies[scores[0]] = start
    for node in scores[1:]:
        if is_copy(node):
            source: Any = node.args[0]
            is_same_tensor = compat.value_of(node) is compat.value_of(source)
            copies[node] = copies[source] if is_same_tensor else graph.call_method("clone", (copies[source],))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[last])
    return fx.GraphModule(torch.nn.Module(), graph), captures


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
    return attend_like(
        expected, q, k, v, change, captures, dropout=dropout, blind_is_nan=True, is_writable=True
    )


def fuse(module: fx.GraphModule, softmax: fx.Node) -> bool:
    """Replaces the attention around a softmax, if it is one that there are kernels for."""
    weights = compat.value_of(softmax)
    if not isinstance(weights, Tensor) or argument(softmax, 1, "dim", "axis") not in (-1, weights.ndim - 1):
        return False
    if writes_in_place(softmax):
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
    q, k, v = compat.value_of(first.left), first.right_as_rows(True), second.right_as_rows(False)
    is_uniform = (
        compat.value_of(first.node).dtype == result.dtype
        and result.shape[:-1] == weights.shape[:-1]
        and result.is_contiguous()
    )
    if not is_uniform or not can_fuse(q, k, v, [weights], result.dtype, result.requires_grad):
        return False

    change, captures = _outline(first, scores, argument(softmax, 0, "input"))
    module.add_submodule(name := f"change_before_{softmax.name}", change)
    with module.graph.inserting_before(second.node):
        transposed = not first.is_transposed, second.is_transposed
        arguments = (
            first.left,
            first.right,
            second.right,
            transposed,
            module.graph.get_attr(name),
            captures,
            dropout,
            result.dtype,
        )
        fused = module.graph.call_function(written_out_attention, arguments)
    fused.meta = dict(second.node.meta)
    second.node.replace_all_uses_with(fused)
    for node in reversed(replaced):
        module.graph.erase_node(node)
    fused.kwargs = {"is_grouped": read_as_groups(fused)}
    return True
