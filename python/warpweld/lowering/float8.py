"""Casts to and from 8-bit floats. Kernels see their bytes, so a cast fuses with the scaling around it."""

from typing import Any

import torch
from torch import Tensor

from warpweld._core import ScalarOp
from warpweld.lowering.own_operators import define, ops
from warpweld.lowering.table import Operation, aten, decomposes, lowers_cheaply
from warpweld.lowering.value import CORE_DTYPES, Value, apply

# How each is encoded and decoded.
FORMATS = {
    torch.float8_e4m3fn: (ScalarOp.to_e4m3, ScalarOp.from_e4m3),
    torch.float8_e5m2: (ScalarOp.to_e5m2, ScalarOp.from_e5m2),
}


def _encode_in_aten(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Older releases of PyTorch make NaN of a number that is too large for e4m3. The newer ones saturate."""
    largest = torch.finfo(dtype).max
    return (
        (x.float().clamp(-largest, largest) if dtype == torch.float8_e4m3fn else x)
        .to(dtype)
        .view(torch.uint8)
    )


define(
    "encode(Tensor x, ScalarType dtype) -> Tensor",
    _encode_in_aten,
    lambda x, dtype: torch.empty_like(x, dtype=torch.uint8),
)
define(
    "decode(Tensor codes, ScalarType dtype) -> Tensor",
    lambda codes, dtype: codes.view(dtype).float(),
    lambda codes, dtype: torch.empty_like(codes, dtype=torch.float32),
)


@lowers_cheaply(ops.encode)
def encode(op: Operation, x: Value, dtype: torch.dtype) -> Value:
    return apply(FORMATS[dtype][0], x.to(torch.float32))


@lowers_cheaply(ops.decode)
def decode(op: Operation, codes: Value, dtype: torch.dtype) -> Value:
    return apply(FORMATS[dtype][1], codes.to(torch.float32))


@decomposes(aten._to_copy.default)
def cast_through_bytes(x: Tensor, *, dtype: torch.dtype | None = None, **layout: Any) -> Any:
    if not isinstance(x, Tensor):  # A number that PyTorch had wrapped.
        return NotImplemented
    if dtype in FORMATS and x.dtype != dtype:
        source = x if x.dtype in CORE_DTYPES else aten._to_copy.default(x, dtype=torch.float32)
        return aten._to_copy.default(ops.encode(source, dtype), **layout).view(dtype)
    if x.dtype in FORMATS and dtype in CORE_DTYPES:
        return aten._to_copy.default(ops.decode(x.view(torch.uint8), x.dtype), dtype=dtype, **layout)
    return NotImplemented


@decomposes(aten.copy.default)
def assign_through_bytes(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(source, Tensor) or source.dtype == destination.dtype:
        return NotImplemented
    cast = cast_through_bytes(source, dtype=destination.dtype)
    return cast if cast is NotImplemented else aten.copy.default(destination, cast, non_blocking)
