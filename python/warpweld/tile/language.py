"""The names that a kernel is written with."""

# ruff: noqa: F401

import builtins
import operator
from typing import TYPE_CHECKING, NoReturn

from warpweld.tile.buffers import (
    Ref,
    StridedTensor,
    Tensor,
    alloc_fragment,
    alloc_local,
    alloc_shared,
    alloc_var,
    empty,
)
from warpweld.tile.dtypes import DataType
from warpweld.tile.hints import ignored_hint
from warpweld.tile.interpreter import macro
from warpweld.tile.layout import Layout, annotate_layout
from warpweld.tile.loops import (
    Kernel,
    Parallel,
    Persistent,
    Pipelined,
    get_block_binding,
    get_block_bindings,
    get_block_extent,
    get_lane_idx,
    get_thread_binding,
    get_thread_bindings,
    get_thread_extent,
    get_thread_extents,
    get_warp_group_idx,
    get_warp_idx,
    grid,
    serial,
    unroll,
    vectorized,
)
from warpweld.tile.maths import (
    Cast,
    acos,
    acosh,
    all_of,
    any_of,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    ceildiv,
    clamp,
    copysign,
    cos,
    cosh,
    erf,
    erfc,
    exp,
    exp2,
    exp10,
    expm1,
    floor,
    fma,
    fmod,
    hypot,
    if_then_else,
    infinity,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    logical_not,
    max,
    max_value,
    min,
    min_value,
    next_power_of_2,
    nextafter,
    reinterpret,
    round,
    rsqrt,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)
from warpweld.tile.operations import (
    GemmWarpPolicy,
    annotate_min_blocks_per_sm,
    annotate_restrict_buffers,
    atomic_add,
    atomic_max,
    atomic_min,
    clear,
    copy,
    cumsum,
    device_assert,
    fill,
    gemm,
    loop_break,
    print,
    reduce,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
    sync_threads,
    use_swizzle,
)
from warpweld.tile.program import prim_func
from warpweld.tile.values import cast, const, dyn, dynamic

bool, uint8, int8, int16, int32, int64 = map(DataType, ("bool", "uint8", "int8", "int16", "int32", "int64"))
float16, bfloat16, float32, float64 = map(DataType, ("float16", "bfloat16", "float32", "float64"))
half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
dtype = DataType

abs, pow, floordiv, floormod = builtins.abs, operator.pow, operator.floordiv, operator.mod
bitwise_and, bitwise_or, bitwise_xor, bitwise_not = operator.and_, operator.or_, operator.xor, operator.invert
shift_left, shift_right = operator.lshift, operator.rshift

# Other spellings.
Buffer = SharedBuffer = FragmentBuffer = LocalBuffer = Tensor
Serial, Unroll, Vectorized = serial, unroll, vectorized
And, Or, Not, Select = all_of, any_of, logical_not, if_then_else
symbolic, cdiv, nearbyint, async_copy = dynamic, ceildiv, round, copy
fabs, likely = abs, operator.pos
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan

annotate_l2_hit_ratio = assume = evaluate = func_attr = ptx_wait_group = ignored_hint
Fragment = no_set_max_nreg = disable_warp_group_reg_alloc = ignored_hint

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(f"warpweld's tile language has no '{name}'. docs/tile.md lists what it has.")
