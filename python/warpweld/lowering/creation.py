"""Tensors that are made from numbers alone."""

from typing import Any

import torch

from warpweld import compat
from warpweld.lowering.table import Operation, aten, decomposes, lowers_cheaply, prims
from warpweld.lowering.value import Operand, Value, coordinates, fma, math_dtype

_EMPTY = (
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.empty_permuted,
    aten.new_empty,
    aten.new_empty_strided,
)


@lowers_cheaply(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, *_EMPTY)
def zeros(op: Operation, *sizes: Any, **layout: Any) -> Value:
    return op.rounded(0)


@lowers_cheaply(aten.ones, aten.ones_like, aten.new_ones)
def ones(op: Operation, *sizes: Any, **layout: Any) -> Value:
    return op.rounded(1)


@lowers_cheaply(aten.full, aten.full_like, aten.new_full, aten.fill)
def full(op: Operation, *arguments: Any, **layout: Any) -> Value:
    return op.checked(arguments[-1])


@lowers_cheaply(aten.scalar_tensor)
def scalar_tensor(op: Operation, x: Operand, **layout: Any) -> Value:
    """Decompositions pass numbers this way that their operators would round to infinity."""
    return op.rounded(x) if op.dtype.is_floating_point else op.checked(x)


@lowers_cheaply(prims.iota)
def progression(op: Operation, length: Any, start: Operand, step: Operand, **layout: Any) -> Value:
    (position,) = coordinates(op.shape)
    if op.dtype.is_floating_point or isinstance(start, Value | float) or isinstance(step, Value | float):
        dtype = math_dtype(op.dtype) if op.dtype.is_floating_point else torch.int64
        return fma(step, op.graph.iota(position, op.shape).to(dtype), op.graph.value(start, dtype))
    result = op.graph.iota(start + position * step, op.shape)
    if start == 0:
        op.graph.progressions[result.node] = step
    return result


@lowers_cheaply(aten.arange)
def arange(
    op: Operation, start: Operand, end: Operand | None = None, step: Operand = 1, **layout: Any
) -> Value:
    return progression(op, None, 0 if end is None else start, step)


def _split_unless_integers(overload: Any) -> None:
    @decomposes(overload)
    def evenly_spaced(*args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        """PyTorch's decomposition rounds otherwise than its kernels, which in integers is an error of 1."""
        if dtype is not None and not dtype.is_floating_point:
            return NotImplemented
        return compat.stock_decompositions([overload])[overload](*args, dtype=dtype, **kwargs)


for _packet in (aten.linspace, aten.logspace):
    for _name in ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"):
        _split_unless_integers(getattr(_packet, _name))
