"""Scalars that are not known until a kernel runs.

A value means what it meant where it was computed. If it reads memory and is used later than that, or if it
has a name, it becomes a variable at that place.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy
import torch

from warpweld._core import DType, Expr, ScalarOp
from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile.dtypes import ElementType
from warpweld.tile.rules import WARPWELD
from warpweld.tile.translation import active, current

# Larger expressions become variables, so that one which is used twice at each step does not grow without bound.
_MOST_NODES = 256


class DataType(ElementType):
    """Calling it converts a value: `T.float32(x)`."""

    def __call__(self, value: Any) -> Value:
        return cast(value, self)


def _binary(op: ScalarOp) -> Callable[[Value, Any], Value]:
    return lambda a, b: apply(op, a, b) if is_scalar(b) else NotImplemented


def _reflected(op: ScalarOp) -> Callable[[Value, Any], Value]:
    return lambda b, a: apply(op, a, b) if is_scalar(a) else NotImplemented


class Value:
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to this class.

    reads_memory = False  # As the term stands.
    nodes = 1

    def term(self) -> ir.Term:
        """For a use at the current place."""
        raise NotImplementedError

    def named(self, name: str) -> Value:
        """What a name is bound to when this is assigned to it."""
        return self

    @property
    def dtype(self) -> DataType:
        return DataType(self.term().dtype)

    def astype(self, dtype: Any) -> Value:
        return cast(self, dtype)

    __add__, __radd__ = _binary(ScalarOp.add), _reflected(ScalarOp.add)
    __sub__, __rsub__ = _binary(ScalarOp.sub), _reflected(ScalarOp.sub)
    __mul__, __rmul__ = _binary(ScalarOp.mul), _reflected(ScalarOp.mul)
    __truediv__, __rtruediv__ = _binary(ScalarOp.div), _reflected(ScalarOp.div)
    __floordiv__, __rfloordiv__ = _binary(ScalarOp.floor_div), _reflected(ScalarOp.floor_div)
    __mod__, __rmod__ = _binary(ScalarOp.remainder), _reflected(ScalarOp.remainder)
    __and__, __rand__ = _binary(ScalarOp.bit_and), _reflected(ScalarOp.bit_and)
    __or__, __ror__ = _binary(ScalarOp.bit_or), _reflected(ScalarOp.bit_or)
    __xor__, __rxor__ = _binary(ScalarOp.bit_xor), _reflected(ScalarOp.bit_xor)
    __lshift__, __rlshift__ = _binary(ScalarOp.shift_left), _reflected(ScalarOp.shift_left)
    __rshift__, __rrshift__ = _binary(ScalarOp.shift_right), _reflected(ScalarOp.shift_right)
    __lt__, __le__ = _binary(ScalarOp.less), _binary(ScalarOp.less_equal)
    __gt__, __ge__ = _binary(ScalarOp.greater), _binary(ScalarOp.greater_equal)
    __eq__, __ne__ = _binary(ScalarOp.equal), _binary(ScalarOp.not_equal)  # type: ignore[assignment]
    __rpow__ = _reflected(ScalarOp.pow)
    __hash__ = object.__hash__

    def __pow__(self, exponent: Any) -> Value:
        if type(exponent) is int and 1 <= exponent <= 3:
            return functools.reduce(operator.mul, [self] * exponent)
        return apply(
            ScalarOp.pow, self, float(exponent) if is_number(exponent) and exponent < 0 else exponent
        )

    def __neg__(self) -> Value:
        return apply(ScalarOp.neg, self)

    def __pos__(self) -> Value:
        return self

    def __invert__(self) -> Value:
        return apply(ScalarOp.bit_not, self)

    def __abs__(self) -> Value:
        return apply(ScalarOp.abs, self)

    def __round__(self) -> Value:
        return apply(ScalarOp.round, self) if self.dtype.is_float else self

    def __divmod__(self, divisor: Any) -> tuple[Value, Value]:
        return self // divisor, self % divisor

    def __repr__(self) -> str:
        return f"a scalar of {self.dtype}"

    def _refuse(self, wanted: str, remedy: str) -> NoReturn:
        raise UserError(
            f"Python needs {wanted} here, but this one is not known until the kernel runs. {remedy}"
        )

    def __bool__(self) -> bool:
        self._refuse("a truth value", "Use T.if_then_else, or decorate the function with T.macro.")

    def __index__(self) -> int:
        self._refuse("an integer", "Index a buffer, or loop over a list: `for i in list(range(4))`.")

    def __float__(self) -> float:
        self._refuse("a number", "Use the functions of T, such as T.exp.")


class Computed(Value):
    """Made at some place inside a kernel."""

    def __init__(self, term: ir.Term, operands: Sequence[Any] = (), reads_memory: bool = False) -> None:
        translation = current()
        values = [each for each in operands if isinstance(each, Value)]
        self.reads_memory = reads_memory or any(each.reads_memory for each in values)
        self.nodes = 1 + sum(each.nodes for each in values) + reads_memory
        self._term = term
        self._name: str | None = None
        self._block, self._location = translation.kernel.block, translation.location
        self._gap = self._block.gap

    @property
    def dtype(self) -> DataType:
        return DataType(self._term.dtype)

    def named(self, name: str) -> Value:
        self._name = self._name or name
        return self

    @property
    def is_in_scope(self) -> bool:
        return self._block.is_open

    def term(self) -> ir.Term:
        if not self.is_in_scope:
            subject = f"'{self._name}'" if self._name else "a value"
            raise UserError(
                f"{subject} is used outside the loop or branch where it was computed, on line {self._location.line}. "
                "Give it a value before that loop or branch."
            )
        is_late = self.reads_memory and self._gap is not current().kernel.block.gap
        if self.nodes > 1 and (self._name or is_late or self.nodes > _MOST_NODES):
            variable = current().variable(self._name or "value", self._term.dtype)
            self._gap.append(ir.Statement.let(self._location, variable, self._term))
            self._term, self.reads_memory, self.nodes = ir.Term.read(variable, self._term.dtype), False, 1
        return self._term


# What a size may be made of, with its spelling and its meaning for PyTorch's symbolic integers.
_SIZE_OPERATORS: dict[ScalarOp, tuple[str, Callable[..., Any]]] = {
    ScalarOp.add: ("({} + {})", operator.add),
    ScalarOp.sub: ("({} - {})", operator.sub),
    ScalarOp.mul: ("{} * {}", operator.mul),
    ScalarOp.floor_div: ("({} // {})", operator.floordiv),
    ScalarOp.trunc_div: ("({} // {})", operator.floordiv),
    ScalarOp.remainder: ("({} % {})", operator.mod),
    ScalarOp.fmod: ("({} % {})", operator.mod),
    ScalarOp.shift_left: ("({} << {})", lambda a, b: a * 2**b),
    ScalarOp.shift_right: ("({} >> {})", lambda a, b: a // 2**b),
    ScalarOp.bit_and: ("({} & {})", lambda a, b: a % (b + 1)),
    ScalarOp.neg: ("-{}", operator.neg),
    ScalarOp.maximum: ("max({}, {})", torch.sym_max),
    ScalarOp.minimum: ("min({}, {})", torch.sym_min),
}


class Formula(Value):
    """Of numbers, symbolic sizes and scalar arguments alone, so it means the same anywhere, in any function."""

    def __init__(self, op: ScalarOp | DataType, operands: Sequence[Any]) -> None:
        self._op, self._operands = op, operands

    def term(self) -> ir.Term:
        translation = active.get()
        if translation is None:
            return self._make()
        if self not in translation.terms:
            translation.terms[self] = self._make()
        return translation.terms[self]

    def _make(self) -> ir.Term:
        return _term_of_operation(self._op, self._operands)

    def evaluate(self, symbols: Mapping[str, Any]) -> Any:
        """Of a size. A symbol that has no value counts as zero."""
        operands = [evaluate(each, symbols) for each in self._operands]
        return operands[0] if isinstance(self._op, DataType) else _SIZE_OPERATORS[self._op][1](*operands)

    def symbols(self) -> set[str]:
        return symbols_in(self._operands)

    def __repr__(self) -> str:
        if isinstance(self._op, ScalarOp) and self._op in _SIZE_OPERATORS:
            return _SIZE_OPERATORS[self._op][0].format(*self._operands)
        return f"{getattr(self._op, 'name', self._op)}({', '.join(map(str, self._operands))})"

    def __index__(self) -> int:
        known = self.term().as_expr()
        return known if isinstance(known, int) else super().__index__()


class Symbol(Formula):
    """A size or a stride that each call's tensors determine, or a scalar argument."""

    _serials = itertools.count()

    def __init__(self, name: str, dtype: DataType, is_argument: bool = False) -> None:
        self.name, self._dtype, self.is_argument = name, dtype, is_argument
        self._serial = next(self._serials)

    @property
    def dtype(self) -> DataType:
        return self._dtype

    def _make(self) -> ir.Term:
        translation = active.get()
        if translation is None:
            return ir.Term.size(ir.symbol(self._serial, 0), self.dtype.core)
        scalars = [each.value for each in translation.parameters if isinstance(each.value, Symbol)]
        if not self.dtype.is_integer:
            position = [each.name for each in scalars].index(self.name)
            return ir.Term.host_scalar(position, self.dtype.core)
        # An integer argument gives its value to the size of the same name.
        symbol = next((each for each in scalars if each.name == self.name and each.dtype.is_integer), self)
        size = ir.symbol(translation.symbol_id(symbol), None if symbol.is_argument else 0)
        return ir.Term.size(size, translation.symbols[self.name].dtype.core)

    def evaluate(self, symbols: Mapping[str, Any]) -> Any:
        return symbols.get(self.name, 0)

    def symbols(self) -> set[str]:
        return {self.name}

    def __repr__(self) -> str:
        return self.name


def evaluate(size: Any, symbols: Mapping[str, Any]) -> Any:
    return size.evaluate(symbols) if isinstance(size, Formula) else size


def symbols_in(sizes: Sequence[Any]) -> set[str]:
    return {name for size in sizes if isinstance(size, Formula) for name in size.symbols()}


def is_number(x: Any) -> bool:
    return isinstance(x, numbers.Real | numpy.bool_)


def is_scalar(x: Any) -> bool:
    return isinstance(x, Value) or is_number(x)


def _plain(number: Any) -> int | float:
    if not isinstance(number, numbers.Integral | numpy.bool_):
        return float(number)
    if not -(2**63) <= int(number) < 2**63:
        raise UserError(f"{number} does not fit in int64.")
    return int(number)


def term_of(x: Any) -> ir.Term:
    if isinstance(x, Value):
        return x.term()
    if isinstance(x, bool | numpy.bool_):
        return ir.Term.constant(int(x), DataType(bool).core)
    if is_number(x):
        return ir.Term.number(_plain(x))
    if isinstance(x, torch.Tensor | numpy.ndarray):
        raise UserError("a kernel cannot use a tensor that is not one of its parameters.")
    raise UserError(f"a scalar is needed here, not {x!r}.")


def adapted(operands: Sequence[Any], terms: list[ir.Term]) -> list[ir.Term]:
    """The core promotes an operator's terms so that no value is lost. The rules may say otherwise of integers."""
    rules = getattr(active.get(), "rules", WARPWELD)
    dtypes = [DataType(term.dtype) for term, each in zip(terms, operands, strict=True) if not is_number(each)]
    if not dtypes or not all(dtype.is_integer for dtype in dtypes):
        return terms
    widest = max(dtypes, key=lambda dtype: (dtype.bytes, dtype.is_unsigned))

    def adapts(operand: Any) -> bool:
        if not is_number(operand):
            return rules.prefers_unsigned and widest.is_unsigned
        # An int32 beside a uint32 would make it an int64.
        is_weak = rules.adapts_literals or widest == "uint32"
        return is_weak and isinstance(operand, numbers.Integral) and widest.holds(int(operand))

    return [
        ir.Term.cast(term, widest.core) if adapts(each) else term
        for term, each in zip(terms, operands, strict=True)
    ]


def _term_of_operation(op: ScalarOp | DataType, operands: Sequence[Any]) -> ir.Term:
    if isinstance(op, ScalarOp):
        terms, first = [term_of(each) for each in operands], 1 if op == ScalarOp.where else 0
        return ir.Term.apply(op, terms[:first] + adapted(operands[first:], terms[first:]))
    if is_number(operands[0]):
        number = _plain(operands[0])
        if op.is_float and op.bytes == 1:  # The rules say how it rounds.
            return ir.Term.cast(ir.Term.number(float(number)), op.core)
        is_single = op.core == DType.float32
        return ir.Term.constant(ctypes.c_float(number).value if is_single else number, op.core)
    return ir.Term.cast(term_of(operands[0]), op.core)


def _operate(op: ScalarOp | DataType, operands: Sequence[Any]) -> Value:
    if all(is_number(each) or isinstance(each, Formula) for each in operands):
        formula = Formula(op, operands)
        formula.term()  # A misuse shows where it is made.
        return formula
    return Computed(_term_of_operation(op, operands), operands)


def apply(op: ScalarOp, *operands: Any) -> Value:
    return _operate(op, operands)


def cast(value: Any, dtype: Any) -> Value:
    return _operate(DataType(dtype), [value])


def dtype_of(x: Any) -> DataType:
    return x.dtype if isinstance(x, Value) else DataType(term_of(x).dtype)


def common_dtype(dtypes: Sequence[DataType]) -> DataType:
    """What arithmetic converts values of these dtypes to."""
    return DataType(functools.reduce(ir.promoted, [dtype.core for dtype in dtypes]))


def as_index(x: Any) -> Any:
    """So that arithmetic on it does not wrap early, under any rules."""
    return cast(x, common_dtype([x.dtype, DataType(int)])) if isinstance(x, Value) else x


def size_of(x: Any, what: str) -> int | Expr:
    """An integer that the host can compute for each call."""
    size = term_of(x).as_expr() if is_number(x) or isinstance(x, Formula) else None
    if size is None:
        shown = "a value that the kernel computes" if isinstance(x, Computed) else repr(x)
        raise UserError(f"{what} must be an integer, or a formula of symbolic sizes, not {shown}.")
    return size


def constant_of(x: Any, what: str) -> int:
    size = size_of(x, what)
    if not isinstance(size, int):
        raise UserError(f"{what} must be known when the kernel is compiled, but {x} is symbolic.")
    return size


def _names_in(names: str) -> list[str]:
    if not isinstance(names, str) or not names.replace(",", " ").split():
        raise UserError(f"a symbolic size needs a name, not {names!r}.")
    return names.replace(",", " ").split()


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that each call's tensors determine. Several names give a tuple."""
    if DataType(dtype) not in ("int32", "int64"):
        raise UserError(f"a symbolic size is int32 or int64, not {dtype}.")
    symbols = tuple(Symbol(each, DataType(dtype)) for each in _names_in(name))
    return symbols if len(symbols) > 1 else symbols[0]


class _NamedSizes:
    def __getitem__(self, name: str) -> Any:
        return dynamic(name)


dyn = _NamedSizes()


def const(name: str, dtype: Any = "int32") -> Any:
    """Like `dynamic`, but each value gets a kernel of its own, and so is a Python integer."""
    constants = current().constants
    if constants is None:
        raise UserError(
            "T.const is for functions under T.jit that take tensors. Use T.dynamic or an integer."
        )
    sizes = tuple(constants.setdefault(each, Symbol(each, DataType(dtype))) for each in _names_in(name))
    return sizes if len(sizes) > 1 else sizes[0]
