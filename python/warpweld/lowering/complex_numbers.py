"""Elementwise arithmetic on complex tensors, as arithmetic on the pairs of reals that they are in memory.

Each operator takes its operands apart and puts its result together. `frontend/pairs.py` then removes those steps
between one operator and the next.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from warpweld import compat
from warpweld.lowering.table import STAND_INS, Function, aten, decomposes

Pair: TypeAlias = tuple[Tensor, Tensor]  # The real part and the imaginary one.

_PARTS = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def _is_complex(z: Any) -> bool:
    return z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex)


def _split(z: Any, dtype: torch.dtype, device: torch.device) -> Pair:
    number = functools.partial(torch.full, (), dtype=dtype, device=device)
    if not isinstance(z, Tensor):
        return number(z.real), number(z.imag)
    if not z.is_complex():
        return z.to(dtype), number(0)
    pairs = torch.view_as_real(z.conj() if z.is_conj() else z).to(dtype)
    return pairs[..., 0], -pairs[..., 1] if z.is_conj() else pairs[..., 1]


def _joined(parts: Pair, like: Tensor) -> Tensor:
    strides = compat.stride_hints(like)
    order = sorted(range(like.ndim), key=lambda axis: -strides[axis])
    pairs = torch.stack([each.permute(order) for each in torch.broadcast_tensors(*parts)], -1).contiguous()
    return torch.view_as_complex(pairs.permute([*map(order.index, range(like.ndim)), like.ndim]))


def _can_split(z: Any, device: torch.device) -> bool:
    if not isinstance(z, Tensor):
        return isinstance(z, int | float | complex)
    return z.device == device and z.layout == torch.strided and not z.is_neg() and z.dtype != torch.complex32


def _apply(rule: Callable[..., Pair | Tensor], overload: Any, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *(each for name, each in kwargs.items() if name != "memory_format")]
    if overload not in (aten.complex.default, aten.polar.default) and not any(map(_is_complex, given)):
        return NotImplemented
    like = compat.untraced(overload, *args, **kwargs)
    dtype = _PARTS.get(like.dtype, like.dtype)
    if dtype not in _PARTS.values() or not all(_can_split(each, like.device) for each in given):
        return NotImplemented
    result = rule(*(_split(each, dtype, like.device) for each in given))
    return result if isinstance(result, Tensor) else _joined(result, like)


def _on_pairs(*overloads: Any) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        for overload in overloads:
            decomposes(overload)(functools.partial(_apply, rule, overload))
        return rule

    return register


@_on_pairs(aten.mul.Tensor, aten.mul.Scalar)
def product(z: Pair, w: Pair) -> Pair:
    (a, b), (c, d) = z, w
    return a * c - b * d, a * d + b * c


@_on_pairs(aten.add.Tensor, aten.add.Scalar)
def total(z: Pair, w: Pair, alpha: Pair | None = None) -> Pair:
    (a, b), (c, d) = z, w if alpha is None else product(alpha, w)
    return a + c, b + d


@_on_pairs(aten.neg.default)
def negated(z: Pair) -> Pair:
    return -z[0], -z[1]


@_on_pairs(aten.sub.Tensor, aten.sub.Scalar)
def difference(z: Pair, w: Pair, alpha: Pair | None = None) -> Pair:
    return total(z, negated(w), alpha)


@_on_pairs(aten.div.Tensor, aten.div.Scalar)
def quotient(z: Pair, w: Pair) -> Pair:
    """Smith's method, which squares nothing and so does not overflow early."""
    (a, b), (c, d) = z, w
    is_flat, is_zero = c.abs() >= d.abs(), (c == 0) & (d == 0)
    larger, smaller = c.where(is_flat, d), d.where(is_flat, c)
    ratio = (smaller / larger).masked_fill(is_zero, 0)
    scale = 1 / (larger + smaller * ratio).masked_fill(is_zero, 0)
    real = torch.where(is_flat, a + b * ratio, a * ratio + b)
    return real * scale, torch.where(is_flat, b - a * ratio, b * ratio - a) * scale


@_on_pairs(aten.reciprocal.default)
def inverse(z: Pair) -> Pair:
    return quotient((z[0].new_ones(()), z[0].new_zeros(())), z)


@_on_pairs(aten.abs.default)
def magnitude(z: Pair) -> Tensor:
    return torch.hypot(*z)


@_on_pairs(aten.angle.default)
def angle(z: Pair) -> Tensor:
    return torch.atan2(z[1], z[0])


@_on_pairs(aten.sgn.default)
def direction(z: Pair) -> Pair:
    length = magnitude(z)
    return (z[0] / length).masked_fill(length == 0, 0), (z[1] / length).masked_fill(length == 0, 0)


@_on_pairs(aten.clone.default)
def copy(z: Pair) -> Pair:
    """It is how a tensor that is conjugated lazily gets its values."""
    return z


@_on_pairs(aten._conj_physical.default)
def conjugate(z: Pair) -> Pair:
    return z[0], -z[1]


@_on_pairs(aten.complex.default)
def from_parts(real: Pair, imaginary: Pair) -> Pair:
    return real[0], imaginary[0]


@_on_pairs(aten.polar.default)
def from_polar(length: Pair, turn: Pair) -> Pair:
    return length[0] * turn[0].cos(), length[0] * turn[0].sin()


def _as_new_tensor(pairs: Tensor) -> Tensor:
    """Autograd lets no one update a view that a compiled function has returned."""
    return torch.view_as_complex(pairs).detach()


STAND_INS[aten.view_as_complex.default] = lambda step: _as_new_tensor
