"""A language for kernels that are written by hand, a tile at a time. docs/tile.md is its manual.

It is spelled as TileLang is. `warpweld.tilelang` has TileLang's rules too.
"""

# ruff: noqa: F401, F403

from typing import TYPE_CHECKING, Any

from warpweld.tile import autotuner, language, layout, profiler
from warpweld.tile.autotuner import autotune, set_autotune_inputs
from warpweld.tile.factory import jit
from warpweld.tile.kernel import JITKernel, PassConfigKey, compile
from warpweld.tile.language import *
from warpweld.tile.profiler import Profiler, TensorSupplyType
from warpweld.tile.spelling import unknown_name

disable_cache = enable_cache = language.ignored_hint

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in vars(language):  # Such as `__exp`, which `*` leaves out.
            return getattr(language, name)
        raise unknown_name(name, globals(), "warpweld's tile language", "docs/tile.md")
