"""Element types, in all their spellings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy
import torch

from warpweld._core import DType
from warpweld.errors import UserError
from warpweld.host import TORCH_DTYPES

if TYPE_CHECKING:
    from warpweld.tile.values import Value

_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}

_NAMES = [dtype.name for dtype in DType if dtype.value <= DType.float64.value]


def _name_of(spelling: Any) -> str:
    if isinstance(spelling, DType):
        return spelling.name
    if isinstance(spelling, type) and issubclass(spelling, int | float | numpy.generic):
        return spelling.__name__
    if isinstance(spelling, str | torch.dtype | numpy.dtype):
        return str(spelling).removeprefix("torch.")
    raise UserError(f"{spelling!r} is not a dtype.")


class DataType(str):
    """Equal to its name. Calling it converts a value: `T.float32(x)`."""

    name: str

    def __new__(cls, spelling: Any) -> DataType:
        name = _name_of(spelling)
        dtype = super().__new__(cls, _ALIASES.get(name, name))
        dtype.name = _ALIASES.get(name, name)
        return dtype

    def __call__(self, value: Any) -> Value:
        from warpweld.tile.values import cast

        return cast(value, self)

    @property
    def core(self) -> DType:
        if self not in _NAMES:
            raise UserError(f"kernels have no dtype '{self}'. They have {', '.join(_NAMES)}.")
        return DType[self]

    def as_torch(self) -> torch.dtype:
        return TORCH_DTYPES[self.core]

    @property
    def is_float(self) -> bool:
        return self.as_torch().is_floating_point

    @property
    def is_integer(self) -> bool:
        return not self.is_float and self != "bool"

    @property
    def bytes(self) -> int:
        return self.as_torch().itemsize

    @property
    def bits(self) -> int:
        return 8 * self.bytes
