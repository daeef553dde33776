"""Element types, in all their spellings."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy
import torch

from warpweld._core import DType
from warpweld.errors import UserError
from warpweld.host import TORCH_DTYPES
from warpweld.tile.spelling import suggestion

_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "uint": "uint32",
    "float8_e4m3": "float8_e4m3fn",
    "e4m3_float8": "float8_e4m3fn",
    "e5m2_float8": "float8_e5m2",
}

# tfloat32 is float32, but that T.gemm may drop the last 13 bits of its factors.
_STORED_AS = {**DType.__members__, "tfloat32": DType.float32}

_Self = TypeVar("_Self", bound="ElementType")


def _name_of(spelling: Any) -> str:
    if isinstance(spelling, DType):
        return spelling.name
    if isinstance(spelling, type) and issubclass(spelling, int | float | numpy.generic):
        return spelling.__name__
    if isinstance(spelling, str | torch.dtype | numpy.dtype):
        return str(spelling).removeprefix("torch.")
    raise UserError(f"{spelling!r} is not a dtype.")


class ElementType(str):
    """Equal to its name."""

    name: str

    def __new__(cls: type[_Self], spelling: Any) -> _Self:
        name = _name_of(spelling)
        dtype = super().__new__(cls, _ALIASES.get(name, name))
        dtype.name = _ALIASES.get(name, name)
        return dtype

    @property
    def core(self) -> DType:
        if self not in _STORED_AS:
            raise UserError(
                f"kernels have no dtype '{self}'.{suggestion(self, _STORED_AS)} They have {', '.join(_STORED_AS)}."
            )
        return _STORED_AS[self]

    def as_torch(self) -> torch.dtype:
        return TORCH_DTYPES[self.core]

    @property
    def is_float(self) -> bool:
        return self.as_torch().is_floating_point

    @property
    def is_integer(self) -> bool:
        return not self.is_float and self != "bool"

    @property
    def is_unsigned(self) -> bool:
        return self.startswith("uint")

    def holds(self, number: int) -> bool:
        """Of an integer dtype."""
        limits = torch.iinfo(self.as_torch())
        return limits.min <= number <= limits.max

    @property
    def bytes(self) -> int:
        return self.as_torch().itemsize

    @property
    def bits(self) -> int:
        return 8 * self.bytes
