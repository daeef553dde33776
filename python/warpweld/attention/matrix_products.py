"""Recognises the matrix products of Dynamo's graphs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from warpweld import compat
from warpweld.attention.spelling import arguments, name_of, writes_in_place

# The leading axes broadcast as those of `matmul` do only if an ellipsis comes first.
_EQUATION = re.compile(
    r"(?P<leading>(\.\.\.)?\w*)(?P<row>\w)(?P<inner>\w),(?P=leading)(?P<right>\w\w)->(?P=leading)(?P=row)(?P<column>\w)"
)


@dataclass(frozen=True)
class Product:
    """left @ right, or left @ right.mT if the right operand is transposed. In an `einsum`, the summed axis may have
    size 1 on one side only."""

    node: fx.Node
    left: fx.Node
    right: fx.Node
    is_transposed: bool = False
    factor: float = 1
    addends: Sequence[tuple[fx.Node, float]] = ()  # Each with a factor of its own.

    def right_as_rows(self, wanted_transposed: bool) -> Tensor:
        right: Tensor = compat.value_of(self.right)
        return right if self.is_transposed == wanted_transposed else right.mT


def _are_matrices(*operands: Any) -> bool:
    return all(isinstance(x, fx.Node) and getattr(compat.value_of(x), "ndim", 0) >= 2 for x in operands)


def _as_einsum(node: fx.Node) -> Product | None:
    given = arguments(node, "equation left right")
    if not given or not isinstance(given["equation"], str):
        return None
    left, right = given.get("left"), given.get("right")
    axes = _EQUATION.fullmatch(given["equation"].replace(" ", ""))
    if not axes or not left or not right or not _are_matrices(left, right):
        return None
    inner, column = axes["inner"], axes["column"]
    letters = axes["leading"].lstrip(".") + axes["row"] + inner + column
    if len(set(letters)) < len(letters) or axes["right"] not in (inner + column, column + inner):
        return None
    return Product(node, left, right, is_transposed=axes["right"] == column + inner)


def as_product(node: fx.Node) -> Product | None:
    if name_of(node) == "einsum":
        return _as_einsum(node)
    given = arguments(node, "input other") if name_of(node) in ("matmul", "bmm", "mm") else None
    if not given or not _are_matrices(given.get("input"), given.get("other")):
        return None
    return Product(node, given["input"], given["other"])


def as_scaled_product(node: fx.Node) -> Product | None:
    """Also one that is multiplied by a number, and added to a tensor."""
    if name_of(node) != "baddbmm":
        return as_product(node)
    given = arguments(node, "input batch1 batch2", "alpha beta")
    if not given or writes_in_place(node):
        return None
    alpha, beta = given.get("alpha", 1), given.get("beta", 1)
    if not isinstance(alpha, int | float) or not isinstance(beta, int | float) or alpha == 0:
        return None
    addends = [(given["input"], beta)] if beta else []  # Otherwise not even its NaNs count.
    return Product(node, given["batch1"], given["batch2"], factor=alpha, addends=addends)
