"""Reads the calls in Dynamo's graphs, which spell each as the program did."""

import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from warpweld import compat

# Elsewhere the same names mean other things: `torch.masked.softmax` takes a mask.
_HOMES = (torch, torch.nn.functional, torch.Tensor, operator)
_AUGMENTED = {"iadd": "add", "isub": "sub", "imul": "mul", "itruediv": "truediv", "iand": "and", "ior": "or"}
_SYNONYMS = {"axis": "dim", "train": "training", "mat2": "other"}


def _spelling(node: fx.Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    name = getattr(node.target, "__name__", "")
    return name if any(getattr(home, name, None) is node.target for home in _HOMES) else ""


def name_of(node: Any) -> str:
    """The same for a function, a method, a Python operator, and their in-place forms. Empty for anything else."""
    spelling = _spelling(node) if isinstance(node, fx.Node) else ""
    return _AUGMENTED.get(spelling, spelling.removeprefix("__").rstrip("_"))


def subject(node: fx.Node) -> Any:
    """The first argument, which is a method's tensor."""
    return node.args[0] if node.args else node.kwargs.get("input")


def arguments(node: fx.Node, positional: str, by_keyword: str = "") -> dict[str, Any] | None:
    """Those that were given, by name. None if one of them is not among these parameters."""
    names = positional.split()
    keywords = {_SYNONYMS.get(name, name): value for name, value in node.kwargs.items()}
    if len(node.args) > len(names) or not keywords.keys() <= {*names[len(node.args) :], *by_keyword.split()}:
        return None
    return dict(zip(names, node.args, strict=False)) | keywords


def writes_in_place(node: fx.Node) -> bool:
    spelling = str(node.target) if node.op == "call_method" else getattr(node.target, "__name__", "")
    by_name = spelling.endswith("_") and not spelling.endswith("__") and spelling not in ("and_", "or_")
    is_augmented = (
        getattr(node.target, "__module__", "") == "_operator"
        and spelling.startswith("i")
        and spelling != "invert"
    )
    given = dict(node.kwargs)
    if inspect.isfunction(node.target):
        given.update(zip(inspect.signature(node.target).parameters, node.args, strict=False))
    by_argument = given.get("inplace") or any(given.get(name) is not None for name in ("out", "max_norm"))
    return by_name or is_augmented or bool(by_argument)


def has_shape(node: fx.Node, shape: Sequence[Any]) -> bool:
    """Whether it surely has. That may be unknown, if a size depends on data."""
    value = compat.value_of(node)
    return (
        isinstance(value, torch.Tensor)
        and not value.is_nested
        and value.ndim == len(shape)
        and all(compat.surely(a == b) for a, b in zip(value.shape, shape, strict=True))
    )
