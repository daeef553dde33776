"""What a block does to whole tiles, and the statements that are written as calls."""

from collections.abc import Callable
from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile.buffers import Argument, Buffer, Element, Region, Variable, region_of, store
from warpweld.tile.hints import ignore_hints
from warpweld.tile.maths import truth
from warpweld.tile.translation import current
from warpweld.tile.values import Computed, Value, constant_of, is_scalar, term_of

GemmWarpPolicy = ir.GemmWarpPolicy


def _record(x: Any) -> ir.Region:
    return region_of(x).record()


def copy(src: Any, dst: Any, **hints: Any) -> None:
    """Converts between dtypes. A single element is the corner of a box with the other side's extents."""
    ignore_hints("copy", hints)
    if isinstance(src, Value) and isinstance(dst, Element | Variable):
        store(dst.buffer, dst.indices, src)
    else:
        current().emit(ir.Statement.copy, _record(src), _record(dst))


def fill(buffer: Any, value: Any) -> None:
    if isinstance(buffer, Element | Variable):
        store(buffer.buffer, buffer.indices, value)
    else:
        current().emit(ir.Statement.fill, _record(buffer), term_of(value))


def clear(buffer: Any) -> None:
    fill(buffer, 0)


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: Any = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    **hints: Any,
) -> None:
    """C += A @ B, or C = A @ B where `clear_accum` is true."""
    ignore_hints("gemm", hints)
    clears = truth(clear_accum)
    operands = (
        _record(A),
        _record(B),
        _record(C),
        bool(transpose_A),
        bool(transpose_B),
        GemmWarpPolicy(policy),
    )
    current().emit(ir.Statement.gemm, *operands, *([] if clears is False else [term_of(clears)]))


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    *,
    nan_propagate: bool = True,
    **hints: Any,
) -> None:
    """Without `clear`, what `out` holds takes part. Without `nan_propagate`, a maximum or a minimum skips NaN."""
    ignore_hints("reduce", hints)
    if reduce_type not in ir.Combiner.__members__:
        raise UserError(
            f"there is no reduction {reduce_type!r}. There are {', '.join(ir.Combiner.__members__)}."
        )
    axis = constant_of(dim, "the axis of a reduction")
    current().emit(
        ir.Statement.reduce,
        ir.Combiner[reduce_type],
        _record(buffer),
        _record(out),
        axis,
        bool(clear),
        not nan_propagate,
    )


def _reduction(kind: str) -> Callable[..., None]:
    def reduction(buffer: Any, out: Any, dim: int = -1, clear: bool = True, **hints: Any) -> None:
        reduce(buffer, out, kind, dim, clear, **hints)

    return reduction


reduce_sum, reduce_max, reduce_min = map(_reduction, ("sum", "max", "min"))
reduce_abssum, reduce_absmax = map(_reduction, ("abssum", "absmax"))
reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ("bitand", "bitor", "bitxor"))


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False) -> None:
    """In place, unless there is a `dst`."""
    regions = _record(src), _record(src if dst is None else dst)
    current().emit(
        ir.Statement.cumulative_sum, *regions, constant_of(dim, "the axis of a sum"), bool(reverse)
    )


def _atomic(combiner: ir.Combiner) -> Callable[..., Value | None]:
    def atomic(
        dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, **hints: Any
    ) -> Value | None:
        ignore_hints("atomic", hints)
        if memory_order not in (None, "relaxed"):
            raise UserError(f"atomics are relaxed, and cannot be {memory_order!r}.")
        translation = current()
        if isinstance(dst, Buffer) and is_scalar(value) and all(type(n) is int and n == 1 for n in dst.shape):
            dst = dst[(0,) * len(dst.shape)]
        if not isinstance(dst, Element | Variable) or not is_scalar(value):
            if return_prev:
                raise UserError("an atomic on a whole tile cannot return what was there.")
            translation.emit(ir.Statement.copy, _record(value), _record(dst), combiner)
            return None
        fields = combiner, dst.buffer.id, [term_of(each) for each in dst.indices], term_of(value)
        if not return_prev:
            translation.emit(ir.Statement.atomic, *fields)
            return None
        previous = translation.variable("previous", dst.dtype.core)
        translation.emit(ir.Statement.atomic, *fields, previous)
        return Computed(ir.Term.read(previous, dst.dtype.core))

    return atomic


atomic_add, atomic_max, atomic_min = map(_atomic, (ir.Combiner.sum, ir.Combiner.max, ir.Combiner.min))


def print(obj: Any = None, msg: str = "") -> None:
    """Prints a scalar, a buffer or a message while the kernel runs."""
    if isinstance(obj, str) and not msg:
        obj, msg = None, obj
    if isinstance(obj, Region):
        raise UserError("T.print takes a whole buffer or one element, not a slice.")
    subject = [] if obj is None else [obj.id if isinstance(obj, Buffer) else term_of(obj)]
    current().emit(ir.Statement.print, str(msg), *subject)


def device_assert(condition: Any, msg: str = "") -> None:
    current().emit(ir.Statement.check, term_of(truth(condition)), str(msg) or current().location.text)


def sync_threads() -> None:
    current().emit(ir.Statement.synchronize)


def loop_break() -> None:
    current().emit(ir.Statement.leave_loop)


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Starts blocks in panels of the grid, so that those which run together share more of their loads."""
    if order not in ("row", "column", "col"):
        raise UserError(f"the order of T.use_swizzle is 'row' or 'column', not {order!r}.")
    panel = constant_of(panel_size, "the size of a panel") if enable else 0
    if panel < 0:
        raise UserError(f"the size of a panel cannot be {panel}.")
    current().kernel.order = ir.BlockOrder(panel, order == "row")


def annotate_min_blocks_per_sm(count: int) -> None:
    """Limits registers, so that a multiprocessor can hold this many blocks."""
    if constant_of(count, "the number of blocks") < 1:
        raise UserError(f"a multiprocessor cannot hold {count} blocks.")
    current().kernel.resident_blocks = count


def annotate_restrict_buffers(*buffers: Any) -> None:
    """Promises that these parameters overlap no other. A call that breaks the promise raises an error."""
    for buffer in buffers:
        if not isinstance(buffer, Argument):
            raise UserError("T.annotate_restrict_buffers takes the kernel's tensor parameters.")
        if buffer.aliasing == ir.Aliasing.expected:
            raise UserError(
                f"T.annotate_restrict_buffers promises that '{buffer.name}' overlaps nothing, but it is declared "
                "with restrict=False. Remove one of the two."
            )
        buffer.aliasing = ir.Aliasing.excluded
