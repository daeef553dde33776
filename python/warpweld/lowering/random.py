"""Random operators, as one seed from PyTorch's generator and a pure function of it and each element's place.

So they fuse, a backward pass draws a dropout mask again rather than store it, and a CUDA graph gets new
numbers on each replay. The numbers repeat under `torch.manual_seed`, but are not eager's.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpweld import compat
from warpweld._core import ScalarOp
from warpweld.lowering.own_operators import define, ops
from warpweld.lowering.table import Operation, aten, decomposes, formula, lowers_cheaply
from warpweld.lowering.value import (
    CORE_DTYPES,
    Operand,
    Shape,
    Value,
    apply,
    coordinates,
    flat_position,
    is_float,
    is_float8,
    math_dtype,
)

_WORD = 2**32 - 1


def seeds(count: int, device: torch.device) -> Sequence[Tensor]:
    """Each on a 16-byte boundary, as the results of calls must be."""
    return torch.randint(2**62, (count, 2), device=device)[:, 0].unbind()


def philox(seed: Tensor | int, counter: Sequence[Any], rounds: int = 10) -> list[Tensor]:
    """What kernels compute, for a graph that is left to ATen: four words from four, each held in an int64."""
    a, b, c, d = counter
    for step in range(rounds):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        keys = seed + step * 0x9E3779B9, (seed >> 32) + step * 0xBB67AE85
        a, b, c, d = (
            x & _WORD for x in (second >> 32 ^ b ^ keys[0], second, first >> 32 ^ d ^ keys[1], first)
        )
    return [a, b, c, d]


def _random_bits_in_aten(seed: Tensor, size: Sequence[int], width: int) -> Tensor:
    counter = torch.arange(-(-math.prod(size) * width // 128), device=seed.device)
    zeros = torch.zeros_like(counter)
    words = philox(seed, (counter & _WORD, counter >> 32, zeros, zeros))
    pieces = [word >> shift & 2**width - 1 for word in words for shift in range(0, 32, width)]
    return torch.stack(pieces, 1).flatten()[: math.prod(size)].reshape(size)


define(
    "seed(Device device) -> Tensor",
    lambda device: seeds(1, device)[0],
    lambda device: torch.empty((), dtype=torch.int64, device=device),
    tags=[torch.Tag.nondeterministic_seeded],
)
define(
    "random_bits(Tensor seed, SymInt[] size, int width) -> Tensor",
    _random_bits_in_aten,
    lambda seed, size, width: seed.new_empty(size),
)


@lowers_cheaply(ops.random_bits)
def random_bits(op: Operation, seed: Value, size: Shape, width: int) -> Value:
    """`width` is 16 or 32. Neighbours share the generator's 128 bits, and so its cost."""
    place = op.graph.iota(flat_position(coordinates(size), size), size)
    pieces = 128 // width
    counter, piece = place >> (pieces.bit_length() - 1), place & (pieces - 1)
    if width == 32:
        return apply(ScalarOp.random_word, seed, counter, piece)
    word = apply(ScalarOp.random_word, seed, counter, piece >> 1).to(torch.int32)
    return word >> (piece.to(torch.int32) & 1) * 16 & 0xFFFF


def _bits(like: Tensor, width: int = 32) -> Tensor:
    """New bits for each element, counted in the order in which `like` lies in memory."""
    strides = compat.stride_hints(like)
    order = sorted(range(like.ndim), key=lambda axis: -strides[axis])
    bits: Tensor = ops.random_bits(ops.seed(like.device), [like.shape[axis] for axis in order], width)
    return bits if order == sorted(order) else bits.permute([order.index(axis) for axis in range(like.ndim)])


def _uniform(like: Tensor) -> Tensor:
    """In [0, 1), in float32 or float64."""
    if like.dtype == torch.float64:
        return (_bits(like) * 2**21 + _bits(like) // 2**11).double() * 2.0**-53
    return (_bits(like) >> 8).int().float() * 2.0**-24


def _normal(like: Tensor) -> Tensor:
    return (-2 * (1 - _uniform(like)).log()).sqrt() * (2 * math.pi * _uniform(like)).cos()


def _between(like: Tensor, low: float = 0, high: float = 1) -> Any:
    largest = torch.finfo(like.dtype).max if like.is_floating_point() else -1
    if not -largest <= low <= high <= largest or high - low > largest:
        return NotImplemented
    drawn = (_uniform(like) * (high - low) + low).to(like.dtype)
    return torch.where(drawn == high, low, drawn)  # Rounding must not reach the open end.


def _integers(like: Tensor, low: int, high: int) -> Tensor:
    return ((_bits(like) >> 1) * 2**32 + _bits(like)) % (high - low) + low


def _whole_numbers(dtype: torch.dtype) -> tuple[int, int]:
    """The ends of the range in which a dtype has them all."""
    if dtype.is_floating_point:
        highest = round(2 / torch.finfo(dtype).eps)
        return -highest, highest
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _draws(*overloads: Any, template: Any) -> Any:
    """Decomposes into a function of an empty result and the operator's other arguments.

    `template` takes the operator's arguments, and returns that empty result and those others. The function returns
    NotImplemented for parameters that eager would refuse or adjust.
    """

    def register(draw: Any) -> Any:
        @decomposes(*overloads)
        def decomposition(*args: Any, generator: Any = None, **kwargs: Any) -> Any:
            like, *parameters = template(*args, **kwargs)
            if generator is not None or like.dtype not in CORE_DTYPES or is_float8(like.dtype):
                return NotImplemented
            drawn = draw(like, *parameters)
            return drawn if drawn is NotImplemented else aten.copy(like, drawn)

        return draw

    return register


def _of_size(size: Any, **layout: Any) -> tuple[Tensor]:
    return (aten.empty.memory_format(size, **layout),)


def _like(x: Tensor, *parameters: Any, **layout: Any) -> tuple[Any, ...]:
    return aten.empty_like.default(x, **layout), *parameters


def _in_place_of(x: Tensor, *parameters: Any) -> tuple[Any, ...]:
    return x, *parameters


def _integer_template(*arguments: Any, dtype: torch.dtype | None = None, **layout: Any) -> tuple[Any, ...]:
    *bounds, size = arguments
    return *_of_size(size, dtype=dtype or torch.int64, **layout), *[0, *bounds][-2:]


_draws(aten.rand.default, template=_of_size)(_between)
_draws(aten.rand_like.default, template=_like)(_between)
_draws(aten.uniform.default, template=_in_place_of)(_between)
_draws(aten.randn.default, template=_of_size)(_normal)
_draws(aten.randn_like.default, template=_like)(_normal)


@_draws(aten.randint.default, aten.randint.low, template=_integer_template)
def randint(like: Tensor, low: int, high: int) -> Any:
    lowest, highest = _whole_numbers(like.dtype)
    is_plain = lowest <= low < high <= highest + 1 and high - low <= 2**48
    return _integers(like, low, high) if is_plain else NotImplemented


@_draws(aten.normal_functional.default, template=_in_place_of)
def normal(like: Tensor, mean: float = 0, std: float = 1) -> Any:
    return _normal(like) * std + mean if std >= 0 else NotImplemented


@_draws(aten.exponential.default, template=_in_place_of)
def exponential(like: Tensor, rate: float = 1) -> Tensor:
    """Sampling by the Gumbel trick divides by it. So it is never zero, and finest near zero, where rare tokens win."""
    if like.dtype == torch.float64:
        chance = _uniform(like).clamp_min(2.0**-53)
    else:
        chance = ((_bits(like).float() + 0.5) * 2.0**-32).clamp_max(1 - 2.0**-24)
    drawn = -(-chance).log1p()
    return (drawn.clamp_min(2.0**-24) if like.dtype == torch.float16 else drawn) / rate


@_draws(aten.bernoulli.p, template=_in_place_of)
@_draws(aten.bernoulli.default, template=lambda x: (*_like(x, memory_format=torch.contiguous_format), x))
def bernoulli(like: Tensor, chance: Tensor | float = 0.5) -> Any:
    return _uniform(like) < chance if isinstance(chance, Tensor) or 0 <= chance <= 1 else NotImplemented


@decomposes(aten.multinomial.default)
def multinomial(weights: Tensor, count: int, replacement: bool = False, generator: Any = None) -> Any:
    """A row with a negative or non-finite weight, or with none above zero, stops the kernel, as it does eager's."""
    if generator is not None or weights.ndim not in (1, 2) or not is_float(weights.dtype):
        return NotImplemented
    kinds = weights.shape[-1]
    if compat.is_known_empty(weights) or not isinstance(count, int) or count < 1:
        return NotImplemented
    if not compat.surely(kinds <= 2**24) or not (replacement or compat.surely(count <= kinds)):
        return NotImplemented
    weights = weights.to(math_dtype(weights.dtype)).contiguous()
    weights = weights.where((weights >= 0) & weights.isfinite(), math.nan)
    if replacement and count > 1:
        # Sums of integers are exact, so a weight of zero is never drawn.
        peak = weights.amax(-1, keepdim=True)
        ends = (weights / peak * 2.0**38).long().cumsum(-1)
        chances = _uniform(weights.new_empty((*weights.shape[:-1], count), dtype=torch.float64))
        total = ends[..., -1:]
        drawn = torch.searchsorted(ends, (chances * total).long().minimum(total - 1), right=True)
    else:  # A race of exponential times. NaN wins it.
        scores, drawn = (weights / exponential(weights)).topk(count)
        peak = scores[..., :1]
    return drawn + drawn.new_zeros(1)[(~(peak > 0)).long()]


@decomposes(aten.native_dropout.default)
def dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not isinstance(p, int | float) or not 0 <= p <= 1 or not is_float(x.dtype):
        return NotImplemented
    # 16 bits are half the work, where they give both chances to a thousandth of themselves.
    width = 16 if min(p, 1 - p) >= 2**-7 else 32
    kept = _bits(x, width) >= round(p * 2**width)
    return aten.native_dropout_backward(x, kept, 1 / (1 - p) if p < 1 else 0.0), kept


@formula(aten.native_dropout_backward)
def masked_and_scaled(x: Value, kept: Value, scale: Operand) -> Value:
    return x * kept * scale
