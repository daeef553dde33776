"""Reductions, softmax and scans."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from warpweld import _core
from warpweld._core import Reducer, ScalarOp
from warpweld.compat import is_known_empty
from warpweld.lowering.spikes import sum_along
from warpweld.lowering.table import Operation, aten, composite, decomposes, lowers, prims
from warpweld.lowering.value import Value, apply, fma, is_float, math_dtype, where

Dims: TypeAlias = int | Sequence[int] | None


def axes_of(x: Value, dims: Dims) -> list[int]:
    """No dims at all means every axis."""
    listed = [dims] if isinstance(dims, int) else dims or range(max(x.rank, 1))
    return sorted(x.axis(dim) for dim in listed)


def _accumulated(op: Operation, x: Value) -> Value:
    return op.rounded(x).widened()


@lowers(aten.sum, prims.sum)
def total(op: Operation, x: Value, dim: Dims = None, keepdim: bool = False, **dtype: Any) -> Value:
    if op.dtype == torch.bool:
        return any_true(op, x, dim or None, keepdim)
    return _accumulated(op, x).sum(axes_of(x, dim), keepdim)


@lowers(aten.mean)
def mean(op: Operation, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _accumulated(op, x).mean(axes_of(x, dim), keepdim)


@lowers(aten.prod)
def product(op: Operation, x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if op.dtype == torch.bool:
        return all_true(op, x, dim, keepdim)
    return _accumulated(op, x).reduce(Reducer.product, axes_of(x, dim), keepdim)[0]


def _truth(reducer: Reducer, op: Operation, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    if 0 in x.shape:
        return op.rounded(reducer == Reducer.min)
    if isinstance(dim, Sequence) and not dim:
        return x.to(torch.bool)
    return x.to(torch.bool).reduce(reducer, axes_of(x, dim), keepdim)[0]


any_true = lowers(aten.any)(functools.partial(_truth, Reducer.max))
all_true = lowers(aten.all)(functools.partial(_truth, Reducer.min))


def _extreme(reducer: Reducer, op: Operation, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    """The extreme, or its position if the reducer has one."""
    return x.reduce(reducer, axes_of(x, dim), keepdim)[-1]


def _extreme_and_position(
    reducer: Reducer, op: Operation, x: Value, dim: int, keepdim: bool = False
) -> list[Value]:
    """Even an unwanted position decides which of several zeros or NaNs the extreme is."""
    return list(x.reduce(reducer, [x.axis(dim)], keepdim))


lowers(aten.amax, aten.max.default)(functools.partial(_extreme, Reducer.max))
lowers(aten.amin, aten.min.default)(functools.partial(_extreme, Reducer.min))
lowers(aten.argmax)(functools.partial(_extreme, Reducer.argmax))
lowers(aten.argmin)(functools.partial(_extreme, Reducer.argmin))
lowers(aten.max.dim)(functools.partial(_extreme_and_position, Reducer.argmax))
lowers(aten.min.dim)(functools.partial(_extreme_and_position, Reducer.argmin))


@lowers(aten.var_mean.correction)
def var_mean(
    op: Operation, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    axes = axes_of(x, dim)
    centre, squares = x.reduce(Reducer.moments, axes, keepdim)
    correction = 1 if correction is None else correction
    if isinstance(correction, int):
        return [squares / _core.maximum(x.count(axes) - correction, 0), centre]
    freedom = op.graph.value(x.count(axes), squares.dtype) - op.graph.value(correction, squares.dtype)
    return [squares / freedom.at_least(0), centre]


@lowers(aten.std_mean.correction)
def std_mean(op: Operation, *args: Any, **kwargs: Any) -> list[Value]:
    variance, centre = var_mean(op, *args, **kwargs)
    return [variance.sqrt(), centre]


@lowers(aten.var.correction, prims.var)
def var(
    op: Operation, x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False, **dtype: Any
) -> Value:
    return var_mean(op, x, dim, correction, keepdim)[0]


@lowers(aten.std.correction)
def std(op: Operation, *args: Any, **kwargs: Any) -> Value:
    return var(op, *args, **kwargs).sqrt()


@lowers(aten.linalg_vector_norm)
def vector_norm(
    op: Operation, x: Value, ord: Any = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    axes, x = axes_of(x, dim), _accumulated(op, x)
    match ord:
        case 0:
            return x.differs(0).to(x.dtype).sum(axes, keepdim)
        case 1:
            return abs(x).sum(axes, keepdim)
        case 2:
            return (x * x).sum(axes, keepdim).sqrt()
        case math.inf:
            return abs(x).reduce(Reducer.max, axes, keepdim)[0]
        case float() if ord == -math.inf:
            return abs(x).reduce(Reducer.min, axes, keepdim)[0]
        case _:
            exponent = op.graph.value(ord, x.dtype)
            return apply(
                ScalarOp.pow, apply(ScalarOp.pow, abs(x), exponent).sum(axes, keepdim), exponent.reciprocal()
            )


@lowers(aten.logsumexp)
def logsumexp(op: Operation, x: Value, dim: Dims, keepdim: bool = False) -> Value:
    if 0 in x.shape:
        return op.rounded(-math.inf)
    axes, x = axes_of(x, dim), _accumulated(op, x)
    (peak,) = x.reduce(Reducer.max, axes, keep=False)
    shift = where(abs(peak).equals(math.inf), 0, peak)
    kept = axes if x.shape else []
    result = (x - shift.unsqueeze(kept)).exp().sum(axes, keep=False).log() + shift
    return result.unsqueeze(kept) if keepdim else result


def _softmax_and_peak(x: Value, dim: int) -> tuple[Value, Value]:
    axes, x = [x.axis(dim)], x.widened()
    (peak,) = x.reduce(Reducer.max, axes)
    weights = (x - peak).exp()
    return weights / weights.sum(axes), peak


@lowers(aten._softmax)
def softmax(op: Operation, x: Value, dim: int, half_to_float: bool) -> Value:
    return _softmax_and_peak(x, dim)[0]


@lowers(aten._safe_softmax)
def safe_softmax(op: Operation, x: Value, dim: int, dtype: Any = None) -> Value:
    shares, peak = _softmax_and_peak(op.rounded(x), dim)
    return where(peak.equals(-math.inf), 0, shares)


@lowers(aten._softmax_backward_data)
def softmax_backward(op: Operation, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    weighted = grad.widened() * y.widened()
    return fma(-weighted.sum([y.axis(dim)]), y.widened(), weighted)


@decomposes(aten._log_softmax.default)
def log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    """In pieces, so that a backward pass can have it again from `x` and two numbers per row."""
    if not is_float(x.dtype):
        return NotImplemented
    shifted = x.to(math_dtype(x.dtype))
    if not is_known_empty(x):
        shifted = shifted - shifted.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return (result if half_to_float else result.to(x.dtype)).contiguous()


@lowers(aten._log_softmax_backward_data)
def log_softmax_backward(op: Operation, grad: Value, y: Value, dim: int, input_dtype: Any) -> Value:
    return fma(-sum_along(grad, y.axis(dim)), y.widened().exp(), grad.widened())


def _scan(reducer: Reducer, op: Operation, x: Value, dim: int, dtype: Any = None) -> Value | list[Value]:
    source = (x if len(op.results) > 1 else op.rounded(x)).widened()
    if x.shape:
        results = [op.graph.wrap(node) for node in op.graph.builder.scan(source.node, reducer, x.axis(dim))]
    else:
        results = [source, op.graph.iota(0)]
    return results if len(op.results) > 1 else results[0]


lowers(aten.cumsum)(functools.partial(_scan, Reducer.sum))
lowers(aten.cumprod)(functools.partial(_scan, Reducer.product))
lowers(aten.cummax)(functools.partial(_scan, Reducer.argmax))
lowers(aten.cummin)(functools.partial(_scan, Reducer.argmin))
lowers(aten.logcumsumexp, aten._logcumsumexp)(functools.partial(_scan, Reducer.log_sum_exp))


@composite(aten.cumprod_backward.default)
def cumprod_backward(grad: torch.Tensor, x: torch.Tensor, dim: int, y: torch.Tensor) -> Any:
    """PyTorch's rule branches on whether there are zeros, and so is traced as a loop over the axis.

    Before a row's first zero, the factor is divided out. That zero takes the products without it, up to the next.
    """
    if torch.is_grad_enabled() or not is_float(y.dtype):  # The gradient of this rule is wrong at zeros.
        return NotImplemented
    if x.ndim == 0 or is_known_empty(x) or x.shape[dim] == 1:
        return grad
    factors = x.to(math_dtype(y.dtype))
    is_zero = factors == 0
    zeros = is_zero.cumsum(dim, dtype=torch.int32)
    is_first = is_zero & (zeros == 1)
    terms = grad * factors.masked_fill(is_first, 1).cumprod(dim)
    divided = terms.masked_fill(zeros > 0, 0).flip(dim).cumsum(dim).flip(dim) / factors
    skipping = terms.masked_fill(zeros != 1, 0).sum(dim, keepdim=True)
    return torch.where(zeros == 0, divided, skipping.where(is_first, 0)).to(grad.dtype)
