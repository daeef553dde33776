"""The gradients of linear and cubic `interpolate`.

Each element gathers from the few results that it went into, so there are no atomics and a gradient repeats exactly.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from warpweld import _core, compat
from warpweld._core import ScalarOp
from warpweld.lowering.own_operators import define, ops
from warpweld.lowering.pooling import MOST_UNROLLED, sum_over
from warpweld.lowering.table import Operation, aten, decomposes, lowers
from warpweld.lowering.value import Graph, Shape, Size, Unsupported, Value, apply, coordinates, volume, where
from warpweld.lowering.views import clamp, holds

_A = -0.75  # Of Keys' cubic, as PyTorch has it.


def cubic_weights(t: Value) -> list[Value]:
    """Of the four elements around a point that lies `t` beyond the second."""

    def near(x: Value) -> Value:
        return ((_A + 2) * x - (_A + 3)) * x * x + 1

    def far(x: Value) -> Value:
        return ((_A * x - 5 * _A) * x + 8 * _A) * x - 4 * _A

    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


def cubic_slopes(t: Value) -> list[Value]:
    def near(x: Value) -> Value:
        return (3 * (_A + 2) * x - 2 * (_A + 3)) * x

    def far(x: Value) -> Value:
        return (3 * _A * x - 10 * _A) * x + 8 * _A

    return [far(t + 1), near(t), -near(1 - t), -far(2 - t)]


def magnification(size: Any, new_size: Any, factor: Any, align_corners: bool) -> Fraction | None:
    """How many results lie between two elements, if that is a known fraction."""
    if factor is not None and not align_corners:
        if not isinstance(factor, int | float) or factor <= 0:
            return None
        simple = Fraction(factor).limit_denominator(1000)
        return simple if math.isclose(simple, factor, rel_tol=1e-9) else None
    if not isinstance(size, int) or not isinstance(new_size, int) or min(size, new_size) <= align_corners:
        return None
    return Fraction(new_size - align_corners, size - align_corners)


@dataclass(frozen=True)
class _Axis:
    size: Size
    new_size: Size
    ratio: Fraction
    reach: int  # A result is made of the elements that are nearer than this.
    align_corners: bool

    @property
    def taps(self) -> int:
        return math.ceil(2 * self.reach * self.ratio)

    def result(self, element: Size, tap: Size) -> Size:
        """One of the results that are near enough to the element, or a place beyond the ends."""
        halves, up, down = 0 if self.align_corners else 1, self.ratio.numerator, self.ratio.denominator
        return (up * (2 * (element - self.reach) + halves) - down * halves) // (2 * down) + 1 + tap

    def weights(self, graph: Graph, dtype: torch.dtype) -> Value:
        """A table by tap and element, of the forward pass's arithmetic."""
        shape = (self.taps, self.size)
        tap, element = coordinates(shape)
        result, scale = graph.iota(self.result(element, tap), shape).to(dtype), float(1 / self.ratio)
        at = scale * result if self.align_corners else scale * (result + 0.5) - 0.5
        at = at.at_least(0) if self.reach == 1 else at
        below = apply(ScalarOp.floor, at)
        shares = [1 - (at - below), at - below] if self.reach == 1 else cubic_weights(at - below)
        own, last = graph.iota(element, shape), self.size - 1
        landed = (
            where((below.to(torch.int64) + step).at_least(0).at_most(last).equals(own), share, 0)
            for step, share in enumerate(shares, 1 - self.reach)
        )
        table = functools.reduce(Value.__add__, landed)
        return graph.wrap(graph.builder.store(table.node, _core.contiguous_strides(shape)))


def _gathered(grad: Value, axes: dict[int, _Axis]) -> Value:
    tables = [axis.weights(grad.graph, grad.dtype) for axis in axes.values()]

    def term(shape: Shape, at: list[Size], taps: Sequence[Size]) -> Value:
        index, inside, weights = list(at), volume([]), []
        for (dim, axis), tap, table in zip(axes.items(), taps, tables, strict=True):
            result = axis.result(at[dim], tap)
            index[dim], inside = clamp(result, axis.new_size), inside * _core.within(result, 0, axis.new_size)
            weights.append(table.view(shape, [tap, at[dim]]))
        share = functools.reduce(Value.__mul__, weights) * grad.view(shape, index)
        return where(holds(grad.graph, inside, shape), share, 0)

    sizes = tuple(axes[dim].size if dim in axes else size for dim, size in enumerate(grad.shape))
    return sum_over([axis.taps for axis in axes.values()], sizes, term)


_GRADIENTS = {
    (1, 1): aten.upsample_linear1d_backward.default,
    (1, 2): aten.upsample_bilinear2d_backward.default,
    (1, 3): aten.upsample_trilinear3d_backward.default,
    (2, 2): aten.upsample_bicubic2d_backward.default,
}  # By reach and rank.


def _gradient_in_aten(grad: Tensor, shape: Any, reach: int, align_corners: bool, factors: list[float]) -> Any:
    scales = (factor or None for factor in factors)
    result = _GRADIENTS[reach, grad.ndim - 2](grad, grad.shape[2:], shape, align_corners, *scales)
    return result.contiguous(memory_format=compat.suggest_memory_format(grad))


def _empty_gradient(grad: Tensor, shape: Any, *settings: Any) -> Tensor:
    layout = compat.suggest_memory_format(grad)
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=layout)


# PyTorch cannot trace its own operators with sizes that change. A factor of 0 follows from the sizes.
define(
    "resampling_gradient(Tensor grad, SymInt[] shape, int reach, bool align_corners, float[] factors) -> Tensor",
    _gradient_in_aten,
    _empty_gradient,
)


def _as_own_operator(
    reach: int, grad: Tensor, new_sizes: Any, shape: Any, align_corners: bool, *factors: float | None
) -> Any:
    given = [factor or 0.0 for factor in (*factors, None, None, None)][: len(new_sizes)]
    return ops.resampling_gradient(grad, shape, reach, align_corners, given)


for (_reach, _), _overload in _GRADIENTS.items():
    decomposes(_overload)(functools.partial(_as_own_operator, _reach))


@lowers(ops.resampling_gradient)
def gradient(
    op: Operation, grad: Value, shape: Shape, reach: int, align_corners: bool, factors: list[float]
) -> Value:
    if not grad.dtype.is_floating_point or 0 in grad.shape:
        raise Unsupported("it resamples integers, or nothing")
    axes = {}
    for dim, factor in enumerate(factors, 2):
        if (ratio := magnification(op.shape[dim], grad.shape[dim], factor or None, align_corners)) is None:
            raise Unsupported("its scale is no known fraction")
        axes[dim] = _Axis(op.shape[dim], grad.shape[dim], ratio, reach, align_corners)
    if math.prod(axis.taps for axis in axes.values()) <= MOST_UNROLLED:
        return _gathered(grad.widened(), axes)
    return functools.reduce(lambda part, dim: _gathered(part, {dim: axes[dim]}), axes, grad.widened())
