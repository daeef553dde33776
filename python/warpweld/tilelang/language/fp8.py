"""Which FP8 formats the target has. They are the same on all of NVIDIA's GPUs."""

import torch

from warpweld.tile.spelling import no_such
from warpweld.tile.values import DataType

_FORMATS = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def determine_fp8_type(fp8_format: str = "e4m3") -> DataType:
    if fp8_format not in _FORMATS:
        raise no_such("FP8 format", fp8_format, _FORMATS)
    return DataType(_FORMATS[fp8_format])


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> torch.dtype:
    return determine_fp8_type(fp8_format).as_torch()
