"""The names of `warpweld.tile.language`, with those that mean something else in TileLang, and its older ones."""

# ruff: noqa: F403

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile import (
    buffers,
    hints,
    interpreter,
    loops,
    maths,
    operations,
    rules,
    spelling,
    values,
    warpgroups,
    warps,
)
from warpweld.tile import language as _common
from warpweld.tile.language import *


class Kernel(loops.Kernel):  # type: ignore[no-redef]
    rules = rules.TILELANG


def annotate_restrict_buffers(*parameters: Any) -> None:  # type: ignore[no-redef]
    """Takes `__restrict__` off these parameters, which may then overlap others."""
    for parameter in parameters:
        if not isinstance(parameter, buffers.Argument):
            raise UserError("T.annotate_restrict_buffers takes the kernel's tensor parameters.")
        parameter.aliasing = ir.Aliasing.expected


def macro(func: Callable[..., Any] | None = None, *, hygienic: Any = True) -> Any:  # type: ignore[no-redef]
    if not hygienic:
        raise UserError("a macro sees the names of its own definition. Pass the caller's as arguments.")
    return interpreter.macro(func)


def shfl_sync(value: Any, srcLane: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[no-redef]
    return warps.shfl_sync(value, srcLane, *args, **kwargs)


def _with_delta(shuffle: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, delta, *args, **kwargs: shuffle(value, delta, *args, **kwargs)


shfl_xor, shfl_up, shfl_down = map(_with_delta, (warps.shfl_xor, warps.shfl_up, warps.shfl_down))


def _with_mask_first(shuffle: Callable[..., Any]) -> Callable[..., Any]:
    def reordered(mask: Any, value: Any, which: Any, width: Any, warp_size: Any) -> Any:
        if warp_size != warps.WARP_SIZE:
            raise UserError(f"a warp has {warps.WARP_SIZE} lanes, not {warp_size}.")
        return shuffle(value, which, width, mask)

    return reordered


tvm_warp_shuffle, tvm_warp_shuffle_up, tvm_warp_shuffle_down = map(
    _with_mask_first, (warps.shfl_sync, warps.shfl_up, warps.shfl_down)
)


def tvm_storage_sync(storage_scope: str) -> None:
    if storage_scope not in ("warp", "shared", "shared.dyn"):
        raise UserError(f"threads synchronise for 'warp' or 'shared', not for {storage_scope!r}.")
    (warps.sync_warp if storage_scope == "warp" else operations.sync_threads)()


def ptx_cp_async(dst_access_ptr: Any, src_access_ptr: Any, num_elems: Any, predicate: Any = None) -> None:
    """One thread's copy of neighbouring elements. Where `predicate` is false, it stores zeros."""
    target, source = dst_access_ptr, src_access_ptr
    if not all(isinstance(each, buffers.Pointer) and each.indices for each in (target, source)):
        raise UserError("T.ptx_cp_async takes two addresses from T.access_ptr.")
    if target.buffer.dtype != source.buffer.dtype:
        raise UserError(f"T.ptx_cp_async cannot convert {source.buffer.dtype} to {target.buffer.dtype}.")
    with loops.vectorized(num_elems).opened(["i"]) as (i,):
        value = (
            source.element(i) if predicate is None else maths.if_then_else(predicate, source.element(i), 0)
        )
        operations.copy(value, target.element(i))


# Products and copies are complete when their statement ends, so there is nothing left to wait for.
gemm_v1 = gemm_v2 = wgmma_gemm = operations.gemm
wait_wgmma = warpgroup_wait = warpgroup_arrive = warpgroup_commit_batch = hints.ignored_hint
warpgroup_fence_operand = ptx_commit_group = tma_store_arrive = tma_store_wait = hints.ignored_hint
cp_async_barrier_noinc = warpgroups.barrier_arrive
fence_proxy_async = hints.ignored_hint  # It is inferred.

# Every warp of a kernel has the same number of registers.
set_max_nreg = inc_max_nreg = dec_max_nreg = hints.ignored_hint
annotate_producer_reg_dealloc = annotate_consumer_reg_alloc = hints.ignored_hint

get_warp_idx_sync = loops.get_warp_idx
PrimExpr = values.Value  # For annotations.

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name.startswith("__") and name in vars(_common):  # Such as `__exp`, which `*` leaves out.
            return getattr(_common, name)
        raise spelling.unknown_name(name, globals(), __name__, "docs/tilelang.md")
