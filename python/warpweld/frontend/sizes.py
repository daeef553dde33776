"""From PyTorch's symbolic integers to the core's, and to where a call finds each symbol's value."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy

from warpweld import _core
from warpweld._core import SymbolKind, SymbolSource
from warpweld.compat import sympy_functions
from warpweld.lowering.value import Graph, Shape, Size, Unsupported, volume
from warpweld.trace import NumberType, SymbolicSize, TensorType, Trace

_FOLDS: dict[Any, Callable[[Any, Any], Size]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Mod: operator.mod,
    sympy.Max: _core.maximum,
    sympy.Min: _core.minimum,
    sympy_functions.FloorDiv: operator.floordiv,
    sympy_functions.CleanDiv: operator.floordiv,
    sympy_functions.Mod: operator.mod,
    sympy_functions.PythonMod: operator.mod,
    sympy_functions.Max: _core.maximum,
    sympy_functions.Min: _core.minimum,
}

_EXACT_IN_FLOAT64 = 2**53


def _fits(number: int) -> bool:
    return -(2**63) <= number < 2**63


class Sizes:
    def __init__(self, graph: Graph, trace: Trace) -> None:
        self.sources: list[SymbolSource] = []
        self.integers: set[_core.Expr] = set()  # Those that operators get, which must fit 64 bits.
        self.largest: list[int] = []  # The upper bounds of the first symbols, or 0 for one that has none.
        self._graph = graph
        self._hints = {size: sympy.Integer(known.hint) for size, known in trace.known.items()}
        self._converted: dict[sympy.Expr, Size] = {}
        # Plain symbols first. An expression becomes a symbol of its own only if it cannot be had from those.
        for size, source in sorted(_given(trace), key=lambda given: sympy.count_ops(given[0])):
            if not self.can_convert(size) and _fits(trace.known[size].hint):
                self._converted[size] = graph.symbol(trace.known[size].hint, trace.known[size].lowest)
                self.sources.append(source)
                self.largest.append(trace.known[size].highest or 0)

    def follows_from_arguments(self, size: sympy.Expr) -> bool:
        return bool(size.xreplace(self._hints).is_Integer)

    def can_be_computed(self, size: sympy.Expr) -> bool:
        return self.follows_from_arguments(size) and _fits(int(size.xreplace(self._hints)))

    def add_computed(self, size: sympy.Expr, argument: int) -> None:
        """For arithmetic that the core lacks, such as `int(0.6 * n)`: Python passes the result as a further argument."""
        self._converted[size] = self._graph.symbol(
            int(size.xreplace(self._hints)), 0 if size.is_nonnegative else None
        )
        self.sources.append(SymbolSource(SymbolKind.number, argument, 0))

    def can_convert(self, size: SymbolicSize) -> bool:
        """Whether the core can work out its value in the traced call."""
        try:
            return _core.exact_value(self.convert(size), self._graph.hints) is not None
        except Unsupported:
            return False

    def convert_all(self, sizes: tuple[SymbolicSize, ...]) -> Shape:
        return tuple([size if type(size) is int else self.convert(size) for size in sizes])

    def convert(self, size: SymbolicSize) -> Size:
        if isinstance(size, int | sympy.Integer):
            if not _fits(int(size)):
                raise Unsupported(f"a size needs the constant {size}")
            return int(size)
        if size not in self._converted:
            try:
                self._converted[size] = self._build(size)
            except OverflowError:
                raise Unsupported(f"a size is {size}") from None
        return self._converted[size]

    def _build(self, size: sympy.Expr) -> Size:
        if size.func in _FOLDS:
            return functools.reduce(_FOLDS[size.func], map(self.convert, size.args))
        if (
            size.func in (sympy.Pow, sympy_functions.PowByNatural)
            and size.args[1].is_Integer
            and size.args[1] >= 0
        ):
            return volume([self.convert(size.args[0])] * int(size.args[1]))
        if size.func in (sympy_functions.FloorToInt, sympy_functions.CeilToInt):
            (quotient,) = size.args
            if quotient.func is sympy_functions.IntTrueDiv:
                a, b = map(self.convert, quotient.args)
                for each in (a, b):
                    is_exact = _core.within(each, -_EXACT_IN_FLOAT64, _EXACT_IN_FLOAT64)
                    self._graph.require(is_exact, f"a size is {size}")
                return a // b if size.func is sympy_functions.FloorToInt else -(-a // b)
        raise Unsupported("a size depends on data" if size.is_Symbol else f"a size is {size}")


def _given(trace: Trace) -> list[tuple[sympy.Expr, SymbolSource]]:
    """The symbolic integers that come with the arguments."""
    found = []
    for step in trace.arguments:
        if isinstance(step.type, NumberType) and step.type.kind is int:
            found.append((step.type.expression, SymbolKind.number, step.target, 0))
        elif isinstance(step.type, TensorType):
            for kind, sizes in ((SymbolKind.size, step.type.shape), (SymbolKind.stride, step.type.strides)):
                found += [(size, kind, step.target, axis) for axis, size in enumerate(sizes)]
    return [(size, SymbolSource(kind, *place)) for size, kind, *place in found if not isinstance(size, int)]
