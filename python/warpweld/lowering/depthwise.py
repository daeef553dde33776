"""Depthwise convolutions and their gradients, as sums over the taps of a filter.

They are plain loops, so their neighbours fuse with them, and `schedule/stencil.h` lets a thread keep what its windows
share. No gradient needs atomics.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from warpweld import _core
from warpweld.lowering.table import Operation
from warpweld.lowering.value import Shape, Size, Tensor, Value, coordinates, fma, is_float, volume, where
from warpweld.lowering.views import holds, pad

_MOST_UNROLLED = 9  # Of a larger filter, only a row is.
_MOST_SUMS = 7  # Each takes a register for each lane.
_FEW_TAPS = (
    4  # So many may each repeat the work that makes their operand, and find their weights where they lie.
)

# From a shape, the coordinates of an element of the result in it, and those of a tap, to two factors of that shape.
_Term: TypeAlias = Callable[[Shape, list[Size], Sequence[Size]], tuple[Value, Value]]


@dataclass(frozen=True)
class _Axis:
    taps: Size
    stride: int
    padding: Size
    dilation: int

    @property
    def reach(self) -> Size:
        return (self.taps - 1) * self.dilation

    @property
    def most_covering(self) -> Size:
        return (self.taps - 1) // self.stride + 1 if self.dilation == 1 else self.taps

    def covering(self, position: Size, which: Size) -> tuple[Size, Size, Size]:
        """A window that may hold the position, its tap there, and whether it does hold it."""
        padded = position + self.padding
        if self.dilation == 1:
            tap = padded % self.stride + which * self.stride
            return (
                padded // self.stride - which,
                _core.minimum(tap, self.taps - 1),
                _core.less(tap, self.taps),
            )
        start = padded - which * self.dilation
        return start // self.stride, which, _core.equal(start % self.stride, 0)


def _are_at_most(taps: Sequence[Size], most: int) -> bool:
    return isinstance(count := volume(taps), int) and count <= most


def _split(taps: Sequence[Size], most: int) -> tuple[Shape, list[tuple[int, ...]]]:
    """The outer counts, which become axes, and all coordinates among the inner ones."""
    rolled = next(count for count in range(len(taps) + 1) if _are_at_most(taps[count:], most))
    inner = (range(count) for count in taps[rolled:] if isinstance(count, int))
    return tuple(taps[:rolled]), list(itertools.product(*inner))


def _sum_of_products(taps: Sequence[Size], shape: Shape, term: _Term) -> Value:
    rolled, unrolled = _split(taps, _MOST_UNROLLED)
    whole = (*shape, *rolled)
    at = coordinates(whole)
    (a, b), *others = (term(whole, at[: len(shape)], (*at[len(shape) :], *each)) for each in unrolled)
    total = a.widened() * b.widened()
    for a, b in others:
        total = fma(a.widened(), b.widened(), total)
    return total.sum(range(len(shape), len(whole)), keep=False)


def _outer_first(x: Tensor) -> list[int]:
    """Its axes of more than one element, as they lie in memory."""
    axes = (axis for axis in range(x.rank) if x.shape[axis] != 1)
    return sorted(axes, key=lambda axis: -(x.graph.hint(x.strides[axis]) or math.inf))


def _stored(x: Value, order: Sequence[int]) -> Value:
    order = [*(axis for axis in range(x.rank) if axis not in order), *order]
    strides = _core.contiguous_strides([x.shape[axis] for axis in order])
    return x.graph.wrap(x.graph.builder.store(x.node, [strides[order.index(axis)] for axis in range(x.rank)]))


@dataclass(frozen=True)
class Depthwise:
    x: Tensor
    weight: Tensor
    axes: Sequence[_Axis]
    multiplier: Size  # The filters of one channel.

    @staticmethod
    def generated(
        x: Tensor, weight: Tensor, stride: Shape, padding: Shape, dilation: Shape, transposed: bool,
        output_padding: Shape, groups: Size,
    ) -> "Depthwise | None":  # fmt: skip
        """The convolution, if it is depthwise and is to become kernels."""
        graph, rank = x.graph, x.rank - 2
        if transposed or weight.rank != x.rank or weight.shape[1] != 1 or graph.hint(groups) < 2:
            return None
        if weight.dtype != x.dtype or not is_float(x.dtype) or 0 in (*x.shape, *weight.shape):
            return None
        settings: list[Any] = [
            [*each] * rank if len(each) == 1 else each for each in (stride, padding, dilation)
        ]
        if not all(isinstance(step, int) and step > 0 for step in (*stride, *dilation)):
            return None
        axes = list(map(_Axis, weight.shape[2:], *settings))
        found = Depthwise(x, weight, axes, 1 if weight.shape[0] == groups else weight.shape[0] // groups)
        if any(len(each) != rank for each in settings) or not found._is_wanted():
            return None
        for amount in padding:
            graph.require(_core.at_most(0, amount), "its padding is negative")
        graph.require_equal(x.shape[1], groups)
        graph.require_equal(weight.shape[0], found.multiplier * groups)
        return found

    def _is_wanted(self) -> bool:
        """By default, short filters along sequences. For those PyTorch copies a transposed input, and then has a thread
        for each element, which loads each tap alone."""
        if self.x.graph.matmul != "auto":
            return self.x.graph.matmul == "generated"
        return [axis.stride for axis in self.axes] == [1] and self._has_few_taps and self.multiplier == 1

    def result(self, op: Operation) -> Value:
        padded, filters = self._padded(self._for_taps(self.x)), self._filters(self.x)

        def term(shape: Shape, at: list[Size], tap: Sequence[Size]) -> tuple[Value, Value]:
            return self._tapped(padded, shape, at, tap), filters.view(shape, [at[1], 0, *tap])

        return _sum_of_products(self._taps, op.shape, term)

    def input_gradient(self, grad: Tensor) -> Value:
        """Each element gathers from the windows that hold it."""
        margins = [axis.reach + 1 for axis in self.axes]
        padded, filters = pad(self._for_taps(grad), margins, margins, 0), self._filters(grad)

        def term(shape: Shape, at: list[Size], which: Sequence[Size]) -> tuple[Value, Value]:
            windows, taps, conditions = zip(*map(_Axis.covering, self.axes, at[2:], which), strict=True)
            channel = at[1] * self.multiplier + at[-1]
            share = padded.view(shape, [at[0], channel, *map(sum, zip(windows, margins, strict=True))])
            if (is_held := volume(conditions)) != 1:
                share = where(holds(grad.graph, is_held, shape), share, 0)
            return share, filters.view(shape, [channel, 0, *taps])

        counts = [axis.most_covering for axis in self.axes]
        by_filter = _sum_of_products(counts, (*self.x.shape, self.multiplier), term)
        if self.multiplier == 1:
            return by_filter.select(self.x.rank, 0)
        return by_filter.sum([self.x.rank], keep=False)

    def weight_gradient(self, grad: Tensor) -> Value:
        """A sum for each unrolled tap. They merge into one pass, for which both tensors must lie alike."""
        order = _outer_first(self.x)
        shares = grad if _outer_first(grad)[-1:] == order[-1:] else _stored(grad, order)
        padded, (rolled, unrolled) = self._padded(self._for_taps(self.x)), _split(self._taps, _MOST_SUMS)
        whole, summed = (*grad.shape, *rolled), [0, *range(2, grad.rank)]
        at = coordinates(whole)
        spread = shares.view(whole, at[: grad.rank]).widened()
        tapped = (self._tapped(padded, whole, at, (*at[grad.rank :], *each)) for each in unrolled)
        sums = [(each.widened() * spread).sum(summed, keep=False) for each in tapped]

        shape = (*sums[0].shape, len(sums))
        which = grad.graph.iota(coordinates(shape)[-1], shape)
        pieces = [each.unsqueeze([each.rank]).expand(shape) for each in sums]
        return functools.reduce(
            lambda rest, k: where(which.equals(k), pieces[k], rest), range(1, len(sums)), pieces[0]
        ).reshape(self.weight.shape)

    @property
    def _taps(self) -> Shape:
        return self.weight.shape[2:]

    @property
    def _has_few_taps(self) -> bool:
        return _are_at_most(self._taps, _FEW_TAPS)

    def _padded(self, x: Value) -> Value:
        amounts = [axis.padding for axis in self.axes]
        return pad(x, amounts, amounts, 0)

    def _tapped(self, padded: Value, shape: Shape, at: list[Size], tap: Sequence[Size]) -> Value:
        places = (
            window * axis.stride + k * axis.dilation
            for axis, window, k in zip(self.axes, at[2:], tap, strict=False)
        )
        return padded.view(shape, [at[0], at[1] // self.multiplier, *places])

    def _for_taps(self, x: Tensor) -> Value:
        return x if self._has_few_taps else x.graph.wrap(x.readable())

    def _filters(self, x: Tensor) -> Value:
        """Where the lanes of a vector are channels, so are those of the weights."""
        if _outer_first(x)[-1:] != [1] or self._has_few_taps:
            return self.weight
        return _stored(self.weight, [*range(1, x.rank), 0])
