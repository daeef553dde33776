"""cuBLAS is several times slower unless every row of every operand is a whole number of 16-byte vectors."""

from collections.abc import Sequence
from typing import NamedTuple

from warpweld import _core
from warpweld.lowering.value import Size, Tensor
from warpweld.lowering.views import pad

_VECTOR_BYTES = 16

# Padding costs a pass over an operand, which pays once the product does this many multiplications per element.
_LEAST_REUSE = 512
_LEAST_MULTIPLICATIONS = 1 << 30


class Shortfall(NamedTuple):
    rows: int
    depth: int
    columns: int


def _is_row_major(matrix: Tensor) -> bool:
    return matrix.strides[-1] == 1


def _transposed(x: Tensor) -> Tensor:
    return Tensor(x.permute([1, 0]), x.strides[::-1], x.root, x.offset)


def shortfall(a: Tensor, b: Tensor) -> Shortfall:
    def missing(size: Size) -> int:
        return -size % (_VECTOR_BYTES // a.dtype.itemsize) if isinstance(size, int) else 0

    return Shortfall(
        rows=0 if _is_row_major(a) else missing(a.shape[-2]),
        depth=missing(a.shape[-1]) if _is_row_major(a) or b.rank == 1 or not _is_row_major(b) else 0,
        columns=missing(b.shape[-1]) if b.rank > 1 else 0,
    )


def is_worth_padding(a: Tensor, b: Tensor) -> bool:
    if a.rank != 2 or b.rank != 2:
        return False
    m, k, n = map(a.graph.hint, (*a.shape, b.shape[1]))
    return min(m, k, n) >= _LEAST_REUSE and m * k * n >= _LEAST_MULTIPLICATIONS


def grown(x: Tensor, extra: Sequence[int]) -> Tensor:
    """With zeros after its rows and columns. A gradient is padded once for both of the products that read it."""
    if not any(extra):
        return x
    if x.rank == 2 and _is_row_major(_transposed(x)) and not _is_row_major(x):
        return _transposed(grown(_transposed(x), extra[::-1]))
    key = (x.root, x.offset, x.shape, x.strides, *extra)
    if key not in x.graph.padded:
        padded = pad(x, [0] * len(extra), extra, 0)
        x.graph.padded[key] = Tensor(padded, tuple(_core.contiguous_strides(padded.shape)))
    return x.graph.padded[key]
