"""A language for kernels that are written by hand, a tile at a time. docs/tile.md is its manual.

It is spelled as TileLang is, and stands for both `tilelang` and `tilelang.language`.
"""

# ruff: noqa: F401, F403

import functools
from typing import TYPE_CHECKING

from warpweld.tile import autotuner, language, layout, profiler
from warpweld.tile.autotuner import autotune, set_autotune_inputs
from warpweld.tile.factory import jit
from warpweld.tile.kernel import JITKernel, PassConfigKey, compile
from warpweld.tile.language import *
from warpweld.tile.profiler import Profiler, TensorSupplyType

disable_cache = enable_cache = language.ignored_hint

if not TYPE_CHECKING:
    __getattr__ = functools.partial(getattr, language)
