"""A drop-in for `import tilelang`: the compiler of `warpweld.tile` under TileLang's rules. See docs/tilelang.md."""

# ruff: noqa: F401

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NoReturn

from warpweld.tile.factory import jit
from warpweld.tile.hints import ignored_hint
from warpweld.tile.kernel import JITKernel, PassConfigKey, compile
from warpweld.tile.program import PrimFunc
from warpweld.tile.spelling import unknown_name
from warpweld.tile.values import DataType
from warpweld.tilelang import autotuner, intrinsics, language, layout, math, profiler, testing
from warpweld.tilelang.autotuner import autotune
from warpweld.tilelang.layout import Fragment, Layout
from warpweld.tilelang.math import cdiv, next_power_of_2
from warpweld.tilelang.profiler import Profiler, TensorSupplyType

disable_cache = enable_cache = set_log_level = ignored_hint


def par_compile(
    funcs: Iterable[PrimFunc], out_idx: Any = None, num_workers: int | None = None, **settings: Any
) -> list[JITKernel]:
    """A kernel for each function, with NVRTC at work on several at once."""
    kernels = [compile(func, out_idx, **settings) for func in funcs]
    with ThreadPoolExecutor(num_workers) as pool:
        list(pool.map(JITKernel.get_binaries, kernels))
    return kernels


if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        raise unknown_name(name, globals(), __name__, "docs/tilelang.md")
