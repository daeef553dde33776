"""Functions of scalars."""

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from warpweld._core import ScalarOp
from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile.buffers import region_of
from warpweld.tile.values import (
    Computed,
    DataType,
    Formula,
    Value,
    apply,
    cast,
    dtype_of,
    is_number,
    is_scalar,
    term_of,
)


def _function(op: ScalarOp) -> Callable[..., Value]:
    return functools.partial(apply, op)


def _rounding(op: ScalarOp) -> Callable[[Any], Any]:
    return lambda x: apply(op, x) if dtype_of(x).is_float else x


exp, exp2, expm1 = map(_function, (ScalarOp.exp, ScalarOp.exp2, ScalarOp.expm1))
log, log2, log10, log1p = map(_function, (ScalarOp.log, ScalarOp.log2, ScalarOp.log10, ScalarOp.log1p))
sqrt, rsqrt, hypot = map(_function, (ScalarOp.sqrt, ScalarOp.rsqrt, ScalarOp.hypot))
sin, cos, tan = map(_function, (ScalarOp.sin, ScalarOp.cos, ScalarOp.tan))
asin, acos, atan, atan2 = map(_function, (ScalarOp.asin, ScalarOp.acos, ScalarOp.atan, ScalarOp.atan2))
sinh, cosh, tanh = map(_function, (ScalarOp.sinh, ScalarOp.cosh, ScalarOp.tanh))
asinh, acosh, atanh = map(_function, (ScalarOp.asinh, ScalarOp.acosh, ScalarOp.atanh))
erf, erfc, fma, fmod = map(_function, (ScalarOp.erf, ScalarOp.erfc, ScalarOp.fma, ScalarOp.fmod))
copysign, nextafter = map(_function, (ScalarOp.copysign, ScalarOp.nextafter))
truncdiv, truncmod = map(_function, (ScalarOp.trunc_div, ScalarOp.fmod))
floor, ceil, trunc, round = map(_rounding, (ScalarOp.floor, ScalarOp.ceil, ScalarOp.trunc, ScalarOp.round))


def exp10(x: Any) -> Value:
    return apply(ScalarOp.pow, 10.0, x)


def sigmoid(x: Any) -> Value:
    return 1 / (1 + exp(-x))


def ceildiv(a: Any, b: Any) -> Any:
    if is_number(b) and b > 0 and (is_number(a) or isinstance(a, Formula)):  # As sizes simplify best.
        return (a + (b - 1)) // b
    if all(is_number(each) or isinstance(each, Formula) for each in (a, b)):
        return 0 - (0 - a) // b  # A size has no comparison in it.
    return a // b + (a % b != 0)  # No part of this wraps.


def next_power_of_2(n: int) -> int:
    return 1 << builtins.max(n - 1, 0).bit_length()


def _extreme(
    of_numbers: Callable[..., Any], of_integers: ScalarOp, of_floats: ScalarOp
) -> Callable[..., Any]:
    def pair(a: Any, b: Any) -> Any:
        if is_number(a) and is_number(b):
            return of_numbers(a, b)
        return apply(of_floats if dtype_of(a).is_float or dtype_of(b).is_float else of_integers, a, b)

    return lambda first, *others: functools.reduce(pair, others, first)


# As in CUDA, a NaN loses to a number.
max = _extreme(builtins.max, ScalarOp.maximum, ScalarOp.fmax)
min = _extreme(builtins.min, ScalarOp.minimum, ScalarOp.fmin)


def clamp(x: Any, low: Any, high: Any) -> Any:
    return min(max(x, low), high)


def if_then_else(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Reads only the operand that it chooses."""
    if is_number(condition):
        return chosen if condition else otherwise
    return apply(ScalarOp.where, condition, chosen, otherwise)


def truth(x: Any) -> Any:
    if isinstance(x, Value):
        return x if x.dtype == "bool" else x != 0
    return bool(x)


def logical_not(x: Any) -> Any:
    return ~truth(x) if isinstance(x, Value) else not x


def _conditions(given: tuple[Any, ...]) -> list[Any]:
    """A buffer or a slice stands for all its elements."""
    return [
        truth(item) for each in given for item in ([each] if is_scalar(each) else region_of(each).elements())
    ]


def all_of(*conditions: Any) -> Any:
    return functools.reduce(lambda a, b: a & b, _conditions(conditions))


def any_of(*conditions: Any) -> Any:
    return functools.reduce(lambda a, b: a | b, _conditions(conditions))


def isnan(x: Any) -> Any:
    return x != x


def isinf(x: Any) -> Any:
    return abs(x) == math.inf


def isfinite(x: Any) -> Any:
    return abs(x) < math.inf


def Cast(dtype: Any, value: Any) -> Value:
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Value:
    """The same bits as another dtype. The two arguments may come in either order."""
    if not is_scalar(value):
        value, dtype = dtype, value
    return Computed(ir.Term.reinterpret(term_of(value), DataType(dtype).core), [value])


def _limits(dtype: Any) -> Any:
    dtype = DataType(dtype)
    return (torch.finfo if dtype.is_float else torch.iinfo)(dtype.as_torch())


def infinity(dtype: Any = "float32") -> Value:
    if not DataType(dtype).is_float or DataType(dtype) in ("float8_e4m3fn", "float8_e8m0fnu"):
        raise UserError(f"{dtype} has no infinity. Use T.max_value or T.min_value.")
    return cast(math.inf, dtype)


def max_value(dtype: Any) -> Value:
    return cast(_limits(dtype).max, dtype)


def min_value(dtype: Any) -> Value:
    return cast(_limits(dtype).min, dtype)
