"""An exported program's dynamic sizes, and the conditions on them that a call must meet."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy

from warpweld import _core, compat
from warpweld.compat.export import Symbols
from warpweld.errors import UserError
from warpweld.frontend.sizes import Sizes
from warpweld.lowering.value import Size, Unsupported

_RELATIONS: dict[Any, Callable[[Size, Size], Size]] = {
    sympy.Eq: _core.equal,
    sympy.Ne: lambda a, b: 1 - _core.equal(a, b),
    sympy.Le: _core.at_most,
    sympy.Lt: _core.less,
    sympy.Ge: lambda a, b: _core.at_most(b, a),
    sympy.Gt: lambda a, b: _core.less(b, a),
}


def _finite(bound: Any) -> int | None:
    return int(bound) if isinstance(bound, int | sympy.Integer) else None


class DynamicSizes:
    """Gives each of the program's symbols one of the new trace's."""

    def __init__(self, given: Mapping[str, Any], ranges: Mapping[Any, Any]) -> None:
        """`given` has the sizes and integers among the program's inputs, by name."""
        self.symbols = Symbols()
        self._given = {name: size for name, size in given.items() if compat.is_symbolic(size)}
        self._replacements: dict[sympy.Expr, sympy.Expr] = {}
        self._names: dict[sympy.Expr, sympy.Symbol] = {}
        self._declared: list[sympy.Basic] = []
        for name in sorted(self._given, key=lambda name: sympy.count_ops(compat.expression_of(given[name]))):
            size = compat.expression_of(given[name])
            if isinstance(size, sympy.Expr) and (unknown := size.free_symbols - self._replacements.keys()):
                self._introduce(name, size, unknown.pop(), ranges)

    def _introduce(self, name: str, size: sympy.Expr, root: sympy.Symbol, ranges: Mapping[Any, Any]) -> None:
        factor, addend = size.coeff(root), size.subs(root, 0)
        if not (factor.is_Integer and addend.is_Integer and factor > 0 and size == factor * root + addend):
            raise UserError(f"the size {name} is {size}, from which a call cannot tell {root}.")
        lowest, highest = (
            None if (bound := _finite(end)) is None else int(factor * bound + addend)
            for end in (ranges[root].lower, ranges[root].upper)
        )
        # An exported program takes a size of 1 wherever it takes one of 2.
        if ".shape[" in name and (lowest is None or lowest <= 2):
            lowest = 1
        hint = compat.hint_of(self._given[name], default=max(2, lowest or 0))
        symbol = self.symbols.new(hint, lowest, highest)
        self._names[symbol] = sympy.Symbol(name)
        self._replacements[size] = symbol
        self._replacements[root] = compat.sympy_functions.FloorDiv(symbol - addend, factor)
        self._declared += [sympy.Le(symbol, highest, evaluate=False)] if highest is not None else []
        self._declared += [sympy.Eq(sympy.Mod(symbol - addend, factor), 0)] if factor > 1 else []

    def renewed(self, size: Any) -> Any:
        expression = compat.expression_of(size)
        if not isinstance(expression, sympy.Expr):
            return expression
        renewed = expression.xreplace(self._replacements)
        return self.symbols.integer(renewed, compat.hint_of(size, default=2))

    def conditions(self, sizes: Sizes) -> Iterator[tuple[Size, str]]:
        """The declared ranges and what tracing has assumed, each in the core's terms and in the user's."""
        for guard in dict.fromkeys([*self._declared, *self.symbols.guards]):
            text = str(guard.xreplace(self._names))
            try:
                yield self._convert(guard, sizes), text
            except Unsupported:
                raise UserError(f"the model holds only where {text}, which a call cannot check.") from None

    def _convert(self, guard: Any, sizes: Sizes) -> Size:
        if guard in (sympy.true, sympy.false):
            return int(bool(guard))
        if guard.func in _RELATIONS:
            return _RELATIONS[guard.func](*(sizes.convert(self.symbols.current(side)) for side in guard.args))
        if guard.func not in (sympy.And, sympy.Or, sympy.Not):
            raise Unsupported
        parts = [self._convert(part, sizes) for part in guard.args]
        if guard.func is sympy.And:
            return functools.reduce(operator.mul, parts)
        none_holds: Size = functools.reduce(operator.mul, [1 - part for part in parts])
        return none_holds if guard.func is sympy.Not else 1 - none_holds
