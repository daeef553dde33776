"""Products of int8 and of FP8. Scales that do not change along K, and the bias, are the start of the epilogue.

Their instructions have run only in the emulator, so they are generated only where `matmul="generated"` asks for it.
"""

from collections.abc import Sequence

import torch

from warpweld import _core
from warpweld.lowering.table import Operation, aten, feeds
from warpweld.lowering.value import (
    Graph,
    Shape,
    Size,
    Tensor,
    Unsupported,
    Value,
    coordinates,
    is_float8,
    volume,
)
from warpweld.runtime import runtime

_BLOCK = 128
_FACTOR_DTYPES = {torch.float8_e4m3fn, torch.float8_e5m2}


def _require_request(graph: Graph) -> None:
    if graph.matmul != "generated":
        raise Unsupported("products of 8 bits are generated only if the option 'matmul' is 'generated'")


def _sums(operands: Sequence[Tensor], sums_coarsely: bool = False, blocks: tuple[int, int] = (0, 0)) -> Value:
    graph = operands[0].graph
    graph.require(_core.less(0, operands[0].shape[-1]), "it has nothing to sum")
    return graph.wrap(
        graph.builder.quantised_matmul([each.readable() for each in operands], sums_coarsely, *blocks)
    )


@feeds(aten._int_mm.default)
def multiply_int8(op: Operation, a: Tensor, b: Tensor) -> Value:
    _require_request(op.graph)
    if a.dtype != torch.int8 or b.dtype != torch.int8:
        raise Unsupported("its operands are not int8")
    return _sums([a, b])


def _are_equal(graph: Graph, sizes: Sequence[Size], others: Sequence[Size]) -> bool:
    """In this call. If so, they must be in all."""
    if [*map(graph.hint, sizes)] != [*map(graph.hint, others)]:
        return False
    for size, other in zip(sizes, others, strict=True):
        graph.require_equal(size, other)
    return True


def _blocks_in(size: Size) -> Size:
    return (size + (_BLOCK - 1)) // _BLOCK


def _as(scales: Tensor, shape: Shape) -> Tensor:
    """With sizes that are equal to its own, but are written in the factors' symbols."""
    return Tensor(scales.view(shape, coordinates(shape)), scales.strides, scales.root, scales.offset)


def _scaled_sums(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor, sums_coarsely: bool) -> Value:
    graph, (rows, depth), columns = a.graph, a.shape, b.shape[1]
    if of_a.dtype != torch.float32 or of_b.dtype != torch.float32:
        raise Unsupported("its scales are not float32")
    if _are_equal(graph, [volume(of_a.shape), volume(of_b.shape)], [1, 1]):
        return _sums([a, b], sums_coarsely) * (of_a.reshape(()) * of_b.reshape(()))
    if of_a.rank == of_b.rank == 2:
        shapes, steps = [*of_a.shape, *of_b.shape], _blocks_in(depth)
        if _are_equal(graph, shapes, [rows, 1, 1, columns]):
            return _sums([a, b], sums_coarsely) * of_b * of_a
        for blocks in (1, _BLOCK), (1, 1), (_BLOCK, 1):
            down, across = (
                size if block == 1 else _blocks_in(size)
                for size, block in zip((rows, columns), blocks, strict=True)
            )
            if _are_equal(graph, shapes, [down, steps, steps, across]):
                return _sums([a, b, _as(of_a, (down, steps)), _as(of_b, (steps, across))], blocks=blocks)
    raise Unsupported("its scales are not by tensor, by row or by blocks of 128")


@feeds(aten._scaled_mm.default)
def multiply_float8(
    op: Operation,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Value:
    _require_request(op.graph)
    if not runtime().has_float8_mma(op.graph.place):
        raise Unsupported("the GPU has no tensor cores for FP8")
    if not {a.dtype, b.dtype} <= _FACTOR_DTYPES or is_float8(op.dtype) or scale_result is not None:
        raise Unsupported("its operands are not E4M3 or E5M2, or its result is quantised")
    product = _scaled_sums(a, b, scale_a, scale_b, use_fast_accum)
    return product if bias is None else product + bias.reshape(product.shape[1:]).to(torch.float32)
