"""Arithmetic, comparisons and casts, rounded where eager's CUDA kernels round."""

import functools
import math
import sys
from typing import Any

import torch

from warpweld._core import Expr, ScalarOp, provably_nonnegative
from warpweld.lowering.table import Operation, aten, formula, is_scalar, lowers_cheaply, prims
from warpweld.lowering.value import (
    HostScalar,
    Operand,
    Unsupported,
    Value,
    apply,
    fma,
    math_dtype,
    require_fit,
    where,
)

# Operators that are one operator of the core, once their operands have the result's dtype.
_SAME_NAME = """abs neg maximum minimum remainder fmod copysign nextafter hypot atan2 sqrt rsqrt exp exp2 expm1
    log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma"""
_DIRECT = {getattr(aten, name): ScalarOp[name] for name in _SAME_NAME.split()} | {
    aten.max.other: ScalarOp.maximum,
    aten.min.other: ScalarOp.minimum,
    aten.special_erfcx: ScalarOp.erfcx,
    aten.bitwise_and: ScalarOp.bit_and,
    aten.bitwise_or: ScalarOp.bit_or,
    aten.bitwise_xor: ScalarOp.bit_xor,
    aten.bitwise_not: ScalarOp.bit_not,
    aten.bitwise_left_shift: ScalarOp.shift_left,
    aten.bitwise_right_shift: ScalarOp.shift_right,
    aten.__lshift__: ScalarOp.shift_left,
    aten.__rshift__: ScalarOp.shift_right,
    aten.logical_and: ScalarOp.bit_and,
    aten.logical_or: ScalarOp.bit_or,
    aten.logical_xor: ScalarOp.bit_xor,
    aten.logical_not: ScalarOp.bit_not,
}

# Each with what it is for integers, where None leaves them as they are.
_FOR_FLOATS = {
    aten.floor: (ScalarOp.floor, None),
    aten.ceil: (ScalarOp.ceil, None),
    aten.trunc: (ScalarOp.trunc, None),
    aten.round.default: (ScalarOp.round, None),
    aten.fmax: (ScalarOp.fmax, ScalarOp.maximum),
    aten.fmin: (ScalarOp.fmin, ScalarOp.minimum),
}

_COMPARISONS = {
    aten.eq: ScalarOp.equal,
    aten.ne: ScalarOp.not_equal,
    aten.lt: ScalarOp.less,
    aten.le: ScalarOp.less_equal,
    aten.gt: ScalarOp.greater,
    aten.ge: ScalarOp.greater_equal,
}


def _direct(scalar_op: ScalarOp, op: Operation, *operands: Operand) -> Value:
    return apply(scalar_op, *map(op.rounded, operands))


def _for_floats(real: ScalarOp, whole: ScalarOp | None, op: Operation, x: Value, *others: Value) -> Value:
    scalar_op = real if op.dtype.is_floating_point else whole
    return x if scalar_op is None else _direct(scalar_op, op, x, *others)


def _stand_in(x: Operand) -> Any:
    """Something of which PyTorch makes the same in type promotion."""
    if isinstance(x, HostScalar) and not x.is_tensor:
        return 0.0 if x.dtype.is_floating_point else x.dtype == torch.bool or 0
    if isinstance(x, Value):
        return _empty(x.dtype, min(x.rank, 1))
    return 0 if isinstance(x, Expr) else x


@functools.cache
def _empty(dtype: torch.dtype, rank: int) -> torch.Tensor:
    return torch.empty((1,) * rank, dtype=dtype, device="meta")


def promoted(a: Value, b: Operand) -> torch.dtype:
    """The dtype in which they are compared."""
    dtype = torch.result_type(_stand_in(a), _stand_in(b))
    if dtype.is_complex:
        raise Unsupported("it compares with a complex number")
    return dtype


def _compare(scalar_op: ScalarOp, op: Operation, a: Value, b: Operand) -> Value:
    dtype = promoted(a, b)
    return apply(scalar_op, a.to(dtype).comparable(), op.graph.value(b, dtype).comparable())


for _target, _scalar_op in _DIRECT.items():
    lowers_cheaply(_target)(functools.partial(_direct, _scalar_op))
for _target, _scalar_ops in _FOR_FLOATS.items():
    lowers_cheaply(_target)(functools.partial(_for_floats, *_scalar_ops))
for _target, _scalar_op in _COMPARISONS.items():
    lowers_cheaply(_target)(functools.partial(_compare, _scalar_op))


def _arithmetic(scalar_op: ScalarOp, op: Operation, a: Operand, b: Operand) -> Value:
    convert = op.precise if is_scalar(a) or is_scalar(b) else op.rounded
    return apply(scalar_op, convert(a), convert(b))


def _is_one(x: Operand) -> bool:
    return isinstance(x, int | float) and x == 1


def _factor(op: Operation, alpha: Operand) -> Value:
    require_fit(alpha, math_dtype(op.dtype))
    return op.precise(alpha)


@lowers_cheaply(aten.add)
def add(op: Operation, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    if _is_one(alpha):
        return _arithmetic(ScalarOp.add, op, a, b)
    return fma(_factor(op, alpha), op.precise(b), op.precise(a))


@lowers_cheaply(aten.sub)
def sub(op: Operation, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    if _is_one(alpha):
        return _arithmetic(ScalarOp.sub, op, a, b)
    return fma(-_factor(op, alpha), op.precise(b), op.precise(a))


@lowers_cheaply(aten.rsub)
def rsub(op: Operation, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return sub(op, b, a, alpha)


@lowers_cheaply(aten.mul)
def mul(op: Operation, a: Operand, b: Operand) -> Value:
    return _arithmetic(ScalarOp.mul, op, a, b)


def _reciprocal_of_scalar(op: Operation, x: Operand) -> Value:
    if isinstance(x, int | float) and x != 0:
        largest = torch.finfo(math_dtype(op.dtype)).max
        if math.isfinite(x) and max(abs(x), abs(1 / x)) > largest:
            raise Unsupported(f"{x} has no reciprocal in {math_dtype(op.dtype)}")
        return op.precise(1 / x)
    return op.graph.value(x, torch.float64).reciprocal().to(math_dtype(op.dtype))


@lowers_cheaply(aten.div, aten.true_divide, prims.div)
def div(op: Operation, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(op, a, b)
    if not op.dtype.is_floating_point:
        return _direct(ScalarOp.trunc_div, op, a, b)
    # Eager multiplies by the reciprocal of a scalar.
    quotient = (
        op.precise(a) * _reciprocal_of_scalar(op, b) if is_scalar(b) else _arithmetic(ScalarOp.div, op, a, b)
    )
    return apply(ScalarOp.trunc, quotient) if rounding_mode == "trunc" else quotient


@lowers_cheaply(aten.floor_divide)
def floor_divide(op: Operation, a: Operand, b: Operand) -> Value:
    return _arithmetic(ScalarOp.floor_div, op, a, b)


@lowers_cheaply(aten.pow)
def power(op: Operation, base: Operand, exponent: Operand) -> Value:
    x = op.rounded(base)
    require_fit(exponent, op.dtype)
    may_be_negative = isinstance(exponent, Expr) and not provably_nonnegative(exponent)
    if not op.dtype.is_floating_point and (may_be_negative or (isinstance(exponent, int) and exponent < 0)):
        raise Unsupported("it may raise integers to a negative power")
    if not isinstance(exponent, int | float):
        return apply(ScalarOp.pow, x, op.rounded(exponent))
    if exponent in (0, 1, 2, 3):
        return functools.reduce(Value.__mul__, [x] * int(exponent)) if exponent else op.rounded(1)
    match exponent:
        case 0.5:
            return x.sqrt()
        case -0.5:
            return x.rsqrt()
        case -1:
            return x.reciprocal()
        case -2:
            return (x * x).reciprocal()
        case _:
            return apply(ScalarOp.pow, x, exponent)


def _bound(op: Operation, x: Operand) -> Value:
    if isinstance(x, float) and math.isnan(x):
        raise Unsupported("a bound is NaN, which eager ignores in some forms and passes on in others")
    require_fit(x, math_dtype(op.dtype))
    return op.rounded(x)


@lowers_cheaply(aten.clamp, aten.clamp_min)
def clamp(op: Operation, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = op.rounded(x)
    x = x if min is None else x.at_least(_bound(op, min))
    return x if max is None else x.at_most(_bound(op, max))


@lowers_cheaply(aten.clamp_max)
def clamp_max(op: Operation, x: Value, max: Operand) -> Value:
    return clamp(op, x, None, max)


@lowers_cheaply(aten.where.self)
def choose(op: Operation, condition: Value, chosen: Operand, other: Operand) -> Value:
    return where(condition.to(torch.bool), op.rounded(chosen), op.rounded(other))


@lowers_cheaply(aten.masked_fill)
def masked_fill(op: Operation, x: Value, mask: Value, value: Operand) -> Value:
    return choose(op, mask, op.checked(value), x)


@lowers_cheaply(aten._to_copy, aten.clone, aten.lift_fresh_copy, prims.convert_element_type)
def convert(op: Operation, x: Operand, *dtype: Any, **layout: Any) -> Value:
    return op.rounded(x)


@lowers_cheaply(aten.copy)
def copy(op: Operation, destination: Value, source: Operand, non_blocking: bool = False) -> Value:
    return op.rounded(source)


@lowers_cheaply(aten.isnan)
def isnan(op: Operation, x: Value) -> Value:
    return x.comparable().differs(x.comparable())


@lowers_cheaply(aten.isinf)
def isinf(op: Operation, x: Value) -> Value:
    return abs(x.comparable()).equals(math.inf) if x.dtype.is_floating_point else op.rounded(False)


@lowers_cheaply(aten.signbit)
def signbit(op: Operation, x: Value) -> Value:
    return apply(ScalarOp.signbit, x) if x.dtype.is_floating_point else x < 0


@formula(aten.sign, aten.sgn)
def sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@formula(aten.reciprocal)
def reciprocal(x: Value) -> Value:
    return x.reciprocal()


@formula(aten.frac)
def frac(x: Value) -> Value:
    return x - apply(ScalarOp.trunc, x)


@lowers_cheaply(aten.round.decimals)
def round_decimals(op: Operation, x: Value, decimals: int) -> Value:
    if abs(decimals) > sys.float_info.max_10_exp:
        raise Unsupported(f"no float has {decimals} decimals")
    if decimals < 0:
        return apply(ScalarOp.round, x / 10.0**-decimals) * 10.0**-decimals
    return apply(ScalarOp.round, x * 10.0**decimals) / 10.0**decimals


@formula(aten.addcmul)
def addcmul(x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return fma(a, b, x) if _is_one(value) else fma(value, a * b, x)


@formula(aten.addcdiv)
def addcdiv(x: Value, a: Value, b: Value, value: Operand = 1) -> Value:
    return x + a / b if _is_one(value) else fma(value, a / b, x)


@formula(aten.lerp)
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    if not start.dtype.is_floating_point:
        raise Unsupported("it interpolates integers")
    share, distance = start.graph.value(weight, start.dtype), end - start
    forwards, backwards = fma(share, distance, start), fma(share - 1, distance, end)
    if isinstance(weight, int | float):
        return forwards if abs(weight) < 0.5 else backwards
    return where(abs(share) < 0.5, forwards, backwards)


if hasattr(prims, "fma"):
    formula(prims.fma)(fma)
