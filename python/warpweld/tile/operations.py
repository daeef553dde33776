"""What a block does to whole tiles, and the statements that are written as calls."""

from collections.abc import Callable
from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile.buffers import (
    Argument,
    Buffer,
    Element,
    Region,
    Variable,
    emit_copy,
    is_private,
    region_of,
    run_from,
)
from warpweld.tile.hints import ignore_hints
from warpweld.tile.loops import over_tile
from warpweld.tile.maths import if_then_else, truth
from warpweld.tile.spelling import no_such
from warpweld.tile.translation import current
from warpweld.tile.values import Value, as_index, constant_of, term_of

GemmWarpPolicy = ir.GemmWarpPolicy


def copy(src: Any, dst: Any, **hints: Any) -> None:
    """Converts between dtypes. A single element is the corner of a box with the other side's extents."""
    ignore_hints("copy", hints)
    if isinstance(src, Value) and isinstance(dst, Element | Variable):
        dst.buffer.store(dst.indices, src)
    else:
        emit_copy(src, dst)


def transpose(src: Any, dst: Any, **hints: Any) -> None:
    """dst[j, i] = src[i, j], for two matrices that do not overlap."""
    ignore_hints("transpose", hints)
    source, target = region_of(src), region_of(dst)
    shape, turned = list(source.extents.values()), list(target.extents.values())
    if len(shape) != 2 or not all(isinstance(n, int) for n in shape + turned) or shape != turned[::-1]:
        raise UserError(f"T.transpose takes an m x n and an n x m matrix, not {source} and {target}.")
    if source.buffer is target.buffer:
        raise UserError(f"T.transpose cannot read and write '{source.buffer.name}' at once. Copy it first.")
    with over_tile(shape, [*source.corner, *target.corner], is_private(source, target)) as (i, j):
        target[j, i] = source[i, j]


def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    **hints: Any,
) -> None:
    """Fills `col` with the tile at (nhw_step, c_step) of the matrix that makes a convolution a product.

    `img` is [batch, height, width, channel]. The matrix has a row for each pixel of the result, and its columns
    are [row in the window, column in the window, channel].
    """
    ignore_hints("im2col", hints)
    if not (
        isinstance(img, Buffer) and len(img.shape) == 4 and isinstance(col, Buffer) and len(col.shape) == 2
    ):
        raise UserError("T.im2col takes a buffer of images with four axes, and a tile with two.")
    _, height, width, channels = img.shape
    rows, columns = ((n + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for n in (height, width))
    with over_tile(col.shape, [nhw_step, c_step], is_private(region_of(col))) as (i, j):
        pixel = as_index(nhw_step) * col.shape[0] + i
        tap, channel = divmod(as_index(c_step) * col.shape[1] + j, channels)
        y = pixel // columns % rows * stride + tap // kernel * dilation - pad
        x = pixel % columns * stride + tap % kernel * dilation - pad
        exists = (tap < kernel * kernel) & (y >= 0) & (x >= 0)
        col[i, j] = if_then_else(exists, img[pixel // (rows * columns), y, x, channel], img.dtype(0))


def fill(buffer: Any, value: Any) -> None:
    if isinstance(buffer, Element | Variable):
        buffer.buffer.store(buffer.indices, value)
    else:
        region = region_of(buffer)
        region.buffer.fill(region, value)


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
    left, right, sums = region_of(A), region_of(B), region_of(C)
    reduced = {"tfloat32", "float32"} if current().rules.multiplies_in_tf32 else {"tfloat32"}
    allows_tf32 = {left.dtype, right.dtype} <= reduced
    with left.recording() as a, right.recording() as b, sums.recording(writes=True) as c:
        forms = bool(transpose_A), bool(transpose_B), GemmWarpPolicy(policy)
        current().emit(ir.Statement.gemm, a, b, c, *forms, term_of(truth(clear_accum)), allows_tf32)


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Adds to an element the products of two runs of four, each given by its first element."""
    left, right, total = region_of(A), region_of(B), region_of(C)
    products = [
        a.astype("int32") * b.astype("int32")
        for a, b in zip(run_from(left, 4), run_from(right, 4), strict=True)
    ]
    total.buffer.store(total.corner, sum(products, Element(total.buffer, total.corner)))


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    *,
    nan_propagate: bool | None = None,
    **hints: Any,
) -> None:
    """Without `clear`, what `out` holds takes part. Without `nan_propagate`, a maximum or a minimum skips NaN."""
    ignore_hints("reduce", hints)
    if reduce_type not in ir.Combiner.__members__:
        raise no_such("reduction", reduce_type, ir.Combiner.__members__)
    axis = constant_of(dim, "the axis of a reduction")
    skips_nan = current().rules.skips_nan if nan_propagate is None else not nan_propagate
    with region_of(buffer).recording() as source, region_of(out).recording(not clear, True) as target:
        current().emit(
            ir.Statement.reduce, ir.Combiner[reduce_type], source, target, axis, bool(clear), skips_nan
        )


def _reduction(kind: str) -> Callable[..., None]:
    def reduction(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        *,
        nan_propagate: bool | None = None,
        **hints: Any,
    ) -> None:
        ignore_hints(f"reduce_{kind}", hints)
        reduce(buffer, out, kind, dim, clear, nan_propagate=nan_propagate)

    return reduction


reduce_sum, reduce_max, reduce_min = map(_reduction, ("sum", "max", "min"))
reduce_abssum, reduce_absmax = map(_reduction, ("abssum", "absmax"))
reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ("bitand", "bitor", "bitxor"))


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False) -> None:
    """In place, unless there is a `dst`."""
    axis, sums = constant_of(dim, "the axis of a sum"), region_of(src if dst is None else dst)
    with region_of(src).recording() as source, sums.recording(reads=False, writes=True) as target:
        current().emit(ir.Statement.cumulative_sum, source, target, axis, bool(reverse))


def print(obj: Any = None, msg: str = "") -> None:
    """Prints a scalar, a buffer or a message while the kernel runs."""
    if isinstance(obj, str) and not msg:
        obj, msg = None, obj
    if isinstance(obj, Region):
        raise UserError("T.print takes a whole buffer or one element, not a slice.")
    if isinstance(obj, Buffer) and not obj.is_recordable:
        raise UserError(
            f"T.print cannot take the view '{obj.name}' whole. Print its elements, or the tile itself."
        )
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
