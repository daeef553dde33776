"""The names that a kernel is written with."""

# ruff: noqa: F401

import builtins
import operator
from typing import TYPE_CHECKING, NoReturn

from warpweld.tile.allocations import (
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    empty,
)
from warpweld.tile.atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_store,
)
from warpweld.tile.calls import (
    access_ptr,
    address_of,
    call_extern,
    call_pure_extern,
    clz,
    import_source,
    popcount,
)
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
    parallel,
    serial,
    thread_binding,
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
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from warpweld.tile.operations import (
    GemmWarpPolicy,
    annotate_min_blocks_per_sm,
    annotate_restrict_buffers,
    clear,
    copy,
    cumsum,
    device_assert,
    dp4a,
    fill,
    gemm,
    im2col,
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
    transpose,
    use_swizzle,
)
from warpweld.tile.parameters import Ref, StridedTensor, Tensor
from warpweld.tile.program import prim_func
from warpweld.tile.reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from warpweld.tile.spelling import unknown_name
from warpweld.tile.values import DataType, cast, const, dyn, dynamic
from warpweld.tile.views import reshape, view
from warpweld.tile.warpgroups import alloc_barrier, barrier_arrive, barrier_wait, tma_copy, ws
from warpweld.tile.warps import (
    activemask,
    all_sync,
    any_sync,
    ballot_sync,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sync_warp,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)

bool, uint8, int8, int16, int32, int64 = map(DataType, ("bool", "uint8", "int8", "int16", "int32", "int64"))
float16, bfloat16, float32, float64 = map(DataType, ("float16", "bfloat16", "float32", "float64"))
uint16, uint32, tfloat32 = map(DataType, ("uint16", "uint32", "tfloat32"))
float8_e4m3fn, float8_e5m2, float8_e8m0fnu = map(DataType, ("float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"))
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
float8_e4m3, uint, ballot, c2d_im2col = float8_e4m3fn, uint32, ballot_sync, im2col
mbarrier_arrive, mbarrier_wait_parity = barrier_arrive, barrier_wait
fabs, likely = abs, operator.pos
__exp, __exp10, __log, __log2, __log10, __sin, __cos, __tan = exp, exp10, log, log2, log10, sin, cos, tan

annotate_l2_hit_ratio = assume = evaluate = func_attr = ptx_wait_group = ignored_hint
Fragment = no_set_max_nreg = disable_warp_group_reg_alloc = ignored_hint

if not TYPE_CHECKING:

    def __getattr__(name: str) -> NoReturn:
        raise unknown_name(name, globals(), "warpweld's tile language", "docs/tile.md")
