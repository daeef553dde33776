"""Tiles that the iterations of a `T.Parallel` add to, in an order that is the same in every run."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile import loops, maths, operations
from warpweld.tile.buffers import Buffer, Element, Region, region_of, scratch, tile_shape
from warpweld.tile.hints import ignore_hints
from warpweld.tile.spelling import no_such
from warpweld.tile.translation import current
from warpweld.tile.values import DataType
from warpweld.tile.views import flattened, reshape
from warpweld.tile.warps import WARP_SIZE, warp_reduction

_COMBINATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "max": maths.max,
    "min": maths.min,
}


def _neutral(op: str, dtype: DataType) -> Any:
    if op == "sum":
        return 0
    if dtype.is_float:
        return -math.inf if op == "max" else math.inf
    return maths.min_value(dtype) if op == "max" else maths.max_value(dtype)


class Reducer(Buffer):
    """A fragment. From a fill until it is finalized, its elements stand for the thread's own partial results."""

    def __init__(self, shape: Any, dtype: Any, op: str) -> None:
        super().__init__(ir.Scope.fragment, tile_shape(shape), dtype)
        current().kernel.buffers.append(self)
        self.op, self.is_open = op, False
        self._partials = scratch(ir.Scope.local, math.prod(self.shape), dtype)

    def place(self, indices: Sequence[Any]) -> tuple[Buffer, Sequence[Any]]:
        return (self._partials, [flattened(indices, self.shape)]) if self.is_open else (self, indices)

    def fill(self, region: Region, value: Any) -> None:
        if list(region.extents.values()) != list(self.shape):
            raise UserError(f"'{self.name}' is a reducer, which is filled whole.")
        self.is_open = False
        super().fill(region, value)
        self._clear_partials()
        self.is_open = True

    def _clear_partials(self) -> None:
        operations.fill(self._partials, _neutral(self.op, self.dtype))

    @contextmanager
    def recording(self, region: Region, reads: bool, writes: bool, is_private: bool) -> Iterator[ir.Region]:
        if self.is_open:
            raise UserError(f"'{self.name}' holds only partial results until T.finalize_reducer.")
        yield region.record()

    def finalize(self) -> None:
        """Each warp posts its totals in shared memory, and those are reduced into the fragment."""
        kernel, (count,) = current().kernel, self._partials.shape
        if not self.is_open:
            raise UserError(f"'{self.name}' must be filled before it is finalized, and then again each time.")
        if kernel.is_specialised:
            raise UserError(
                "a reducer is the whole block's, so a kernel with T.ws or barriers cannot have one."
            )
        self.is_open = False
        threads = math.prod(kernel.threads)
        group = WARP_SIZE if threads % WARP_SIZE == 0 else 1
        if group == WARP_SIZE:
            with loops.serial(count).opened(["element"]) as (element,):
                self._partials[element] = warp_reduction(_COMBINATIONS[self.op])(self._partials[element])
        posted = scratch(ir.Scope.shared, (threads // group, count), self.dtype)
        operations.copy(self._partials, posted[loops.thread_rank() // group, :])
        operations.reduce(posted, reshape(self, count), self.op, dim=0, clear=False, nan_propagate=False)
        self._clear_partials()  # A loop may come back to the updates without passing a fill.


def _reducer(x: Any) -> Reducer:
    if not isinstance(x, Reducer):
        raise UserError(f"a T.alloc_reducer is needed here, not {x!r}.")
    return x


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Buffer:
    """`replication` says where the results are to lie, which the compiler infers."""
    if op not in _COMBINATIONS:
        raise no_such("reducer", op, _COMBINATIONS)
    return Reducer(shape, dtype, op)


def reducer_init(reducer: Any, init: Any = None) -> None:
    operations.fill(reducer, _neutral(_reducer(reducer).op, reducer.dtype) if init is None else init)


def reducer_update(element: Any, value: Any) -> None:
    reducer = _reducer(region_of(element).buffer)
    if not isinstance(element, Element) or not reducer.is_open:
        raise UserError("T.reducer_update takes one element of a reducer, after T.reducer_init.")
    reducer.store(element.indices, _COMBINATIONS[reducer.op](element, value))


def finalize_reducer(reducer: Any, dst: Any = None, **hints: Any) -> None:
    """The reducer then holds the results, and so does `dst`."""
    ignore_hints("finalize_reducer", hints)
    _reducer(reducer).finalize()
    if dst is not None:
        operations.copy(reducer, dst)
