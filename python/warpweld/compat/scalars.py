"""Mends PyTorch's pass that turns arithmetic on changing floats into operators on tensors without axes.

The pass spares a program from compiling again for each value of a float. But it also takes in the integers that
such arithmetic starts from. It holds those in float32, and fails on some of their functions, such as `%`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._functorch._aot_autograd import graph_compile
from torch.fx.passes import _tensorify_python_scalars as tensorify
from torch.fx.proxy import MetaProxy
from torch.utils._sympy.interp import _run_sympy_handler


def _follows_from_integers(number: sympy.Expr) -> bool:
    return bool(number.free_symbols) and all(each.is_integer for each in number.free_symbols)


def _is_changing_integer(number: sympy.Expr) -> bool:
    return bool(number.is_integer) and _follows_from_integers(number)


def _numbers_in(graph: fx.Graph, kind: type) -> dict[fx.Node, Any]:
    return {node: node.meta["val"] for node in graph.nodes if isinstance(node.meta.get("val"), kind)}


def _tensorify_floats_alone(module: fx.GraphModule, shape_env: Any, fake_mode: Any) -> None:
    first_with = {
        number.node.expr: node for node, number in reversed(_numbers_in(module.graph, torch.SymInt).items())
    }

    def as_tensor(integer: sympy.Expr, tracer: Any) -> Any:
        if integer not in first_with:
            raise NotImplementedError
        computed = MetaProxy(first_with[integer], tracer, fake_mode)
        return torch.ops.aten.scalar_tensor.default(computed, dtype=torch.int64)

    def apply(analysis: Any, operands: Sequence[Any], number: sympy.Expr) -> Any:
        """NotImplementedError makes the pass fix the values of the floats instead."""
        if _is_changing_integer(number):
            return operands[0]  # A placeholder: its user takes what Python has computed.
        exact = [
            as_tensor(part, operand.tracer) if _is_changing_integer(part) else operand
            for part, operand in zip(number.args, operands, strict=True)
        ]
        try:
            return _run_sympy_handler(analysis, exact, number)
        except (AttributeError, KeyError) as missing:
            raise NotImplementedError from missing

    # A float of integers alone needs none of this: Python computes it, and kernels take it as a parameter.
    hidden = {
        node: node.meta.pop("val")
        for node, number in _numbers_in(module.graph, torch.SymFloat).items()
        if _follows_from_integers(number.node.expr)
    }
    try:
        with mock.patch.object(tensorify, "_run_sympy_handler", apply):
            tensorify.tensorify_python_scalars(module, shape_env, fake_mode)
    finally:
        for node, number in hidden.items():
            node.meta["val"] = number


def integers_left_to_python() -> AbstractContextManager[Any]:
    return mock.patch.object(graph_compile, "tensorify_python_scalars", _tensorify_floats_alone)
