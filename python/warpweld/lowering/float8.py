"""Casts to float8_e4m3fn that are left to ATen. They saturate as kernels do, though older releases give NaN."""

from collections.abc import Callable
from typing import Any

import torch

from warpweld.lowering.table import STAND_INS, aten

_E4M3 = torch.float8_e4m3fn
_SOURCES = {aten._to_copy.default: 0, aten.copy.default: 1}  # Which argument is cast.


def _saturating(step: Any) -> Callable[..., Any]:
    operator: Callable[..., Any] = step.target
    if getattr(step.type, "dtype", None) != _E4M3:
        return operator
    position, largest = _SOURCES[operator], torch.finfo(_E4M3).max

    def cast(*args: Any, **kwargs: Any) -> Any:
        source = args[position]
        if isinstance(source, torch.Tensor) and source.dtype != _E4M3:
            source = source.float().clamp(-largest, largest)
        return operator(*args[:position], source, *args[position + 1 :], **kwargs)

    return cast


STAND_INS.update(dict.fromkeys(_SOURCES, _saturating))
