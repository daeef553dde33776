"""A just-in-time GPU compiler for PyTorch: `torch.compile(model, backend="warpweld")`."""

import importlib
from typing import TYPE_CHECKING, Any

from warpweld.errors import (
    CudaError,
    Error,
    FaultWarning,
    InternalError,
    Notice,
    OutOfRangeError,
    OverlapWarning,
    RaceWarning,
    UserError,
)
from warpweld.runtime import Stats, stats

if TYPE_CHECKING:
    from warpweld.frontend.explain import explain
    from warpweld.frontend.jit import jit

__all__ = [
    "CudaError",
    "Error",
    "FaultWarning",
    "InternalError",
    "Notice",
    "OutOfRangeError",
    "OverlapWarning",
    "RaceWarning",
    "Stats",
    "UserError",
    "explain",
    "jit",
    "stats",
]


def __getattr__(name: str) -> Any:
    # These import PyTorch, which takes seconds.
    if name in ("explain", "jit"):
        return getattr(importlib.import_module(f"warpweld.frontend.{name}"), name)
    if name == "tile":
        return importlib.import_module("warpweld.tile")
    raise AttributeError(f"module 'warpweld' has no attribute {name!r}")
