"""What the choice of saved tensors must know of matrix products: which values their kernels never store."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from warpweld import compat
from warpweld.lowering.products import is_for_tensor_cores
from warpweld.lowering.table import CHEAP, aten, lowering_of

_PRODUCTS = (
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
    aten._grouped_mm.default,
)
_SOFTMAX_STATISTICS = (aten.amax.default, aten.logsumexp.default)

# Computing logits again makes four products of three, so they are saved up to this size.
MOST_SAVED_LOGIT_BYTES = 4 << 30


def elements_of(node: fx.Node) -> int:
    """Of its first result."""
    value = next(iter(compat.pytree.tree_leaves(compat.value_of(node))), None)
    if not isinstance(value, torch.Tensor):
        return 0
    return math.prod([compat.hint_of(size, default=4096) for size in value.shape])


def is_product(node: fx.Node) -> bool:
    return node.target in _PRODUCTS and is_for_tensor_cores(compat.value_of(node).dtype)


def continues(reader: fx.Node, node: fx.Node) -> bool:
    """Whether the epilogue that has the node can compute the reader too."""
    return lowering_of(reader.target) in CHEAP and elements_of(reader) == elements_of(node)


def normalises(reader: fx.Node, node: fx.Node) -> bool:
    """Such a reader has a kernel of its own, so an epilogue stores the node for it."""
    return lowering_of(reader.target) not in CHEAP and elements_of(reader) == elements_of(node)


def epilogue_of(product: fx.Node) -> Iterator[fx.Node]:
    """The product, and all that follows from it element by element."""
    seen, pending = {product}, [product]
    while pending:
        yield (node := pending.pop())
        fresh = [user for user in node.users if user not in seen and continues(user, node)]
        seen.update(fresh)
        pending += fresh


def huge_logits(products: Sequence[fx.Node]) -> set[fx.Node]:
    """The products that a backward pass computes again. The core does so in bands, and never holds them whole."""

    def are_logits(product: fx.Node) -> bool:
        users = {user for node in epilogue_of(product) for user in node.users}
        return any(user.target in _SOFTMAX_STATISTICS for user in users) and all(
            user.op != "output" for user in users
        )

    return {
        product
        for product in products
        if len(compat.shape_of(product)) == 2
        and elements_of(product) * compat.value_of(product).element_size() > MOST_SAVED_LOGIT_BYTES
        and are_logits(product)
    }
