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
    from warpweld._explain import explain
    from warpweld._jit import jit
    from warpweld.saved.loader import load
    from warpweld.saved.writer import save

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
    "load",
    "save",
    "stats",
]


def __getattr__(name: str) -> Any:
    # These import PyTorch, which takes seconds.
    if name == "explain":
        return importlib.import_module("warpweld._explain").explain
    if name == "jit":
        return importlib.import_module("warpweld._jit").jit
    if name == "load":
        return importlib.import_module("warpweld.saved.loader").load
    if name == "save":
        return importlib.import_module("warpweld.saved.writer").save
    if name in ("tile", "tilelang"):
        return importlib.import_module(f"warpweld.{name}")
    raise AttributeError(f"module 'warpweld' has no attribute {name!r}")
