"""The grid of a kernel, and the loops inside it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile import maths
from warpweld.tile.buffers import Argument
from warpweld.tile.calls import import_source
from warpweld.tile.hints import ignore_hints
from warpweld.tile.rules import WARPWELD
from warpweld.tile.spelling import no_such
from warpweld.tile.translation import Block, KernelState, current
from warpweld.tile.values import (
    Computed,
    DataType,
    Value,
    as_index,
    common_dtype,
    constant_of,
    dtype_of,
    size_of,
    term_of,
)

_MOST_THREADS = 1024
_THREAD_AXES = ("threadIdx.x", "threadIdx.y", "threadIdx.z")


class Kernel:
    """`with T.Kernel(*blocks, threads=...) as indices:` holds what each block of the grid does."""

    rules = WARPWELD

    def __init__(
        self, *blocks: Any, threads: Any = None, is_cpu: bool = False, prelude: str | None = None
    ) -> None:
        if len(blocks) > 3:
            raise UserError(f"a grid has at most three axes, not {len(blocks)}.")
        for extent in blocks:
            size_of(extent, "the size of a grid")
        if threads is None:
            threads = 1 if is_cpu else 128
        given = threads if isinstance(threads, tuple | list) else [threads]
        counts = [constant_of(each, "the number of threads") for each in given]
        if not 1 <= len(counts) <= 3 or min(counts) < 1 or math.prod(counts) > _MOST_THREADS:
            raise UserError(
                f"a block has 1 to {_MOST_THREADS} threads, along at most three axes, not {threads}."
            )
        x, y, z = [*counts, 1, 1][:3]
        self._grid, self._threads = list(blocks) or [1], (x, y, z)
        self._prelude = prelude

    @contextmanager
    def opened(self) -> Iterator[list[Value]]:
        translation = current()
        if translation.open_kernel:
            raise UserError("one T.Kernel cannot be inside another.")
        translation.terms.clear()  # A scalar's position is final only now.
        tensors = [each.value for each in translation.parameters if isinstance(each.value, Argument)]
        body, translation.rules = Block(), self.rules
        buffers = [*tensors, *translation.workspaces]
        kernel = translation.open_kernel = KernelState(self._grid, self._threads, buffers, body, body)
        import_source(self._prelude)
        with translation.inside(body):
            yield get_block_bindings()
        translation.open_kernel = None
        function = ir.TileFunction(
            translation.name,
            translation.location,
            [buffer.record() for buffer in kernel.buffers],
            kernel.variables,
            [term_of(extent) for extent in kernel.grid],
            kernel.threads,
            kernel.order,
            body.statements(),
            kernel.resident_blocks,
            list(kernel.arrangements.values()),
            self.rules.record(),
            "\n".join(translation.sources),
            kernel.barriers,
            kernel.is_specialised,
        )
        translation.kernels.append(function.with_crews())

    def __enter__(self) -> Any:
        raise UserError("T.Kernel belongs in a function that is decorated with T.prim_func or T.macro.")

    def __exit__(self, *error: Any) -> None:
        pass

    def __repr__(self) -> str:
        return "a T.Kernel"


def _axis(dim: int) -> int:
    if constant_of(dim, "an axis") not in range(3):
        raise UserError(f"blocks and threads have the axes 0, 1 and 2, but not {dim}.")
    return dim


def get_thread_binding(dim: int = 0) -> Value:
    return Computed(ir.Term.thread_index(_axis(dim)))


def get_thread_bindings() -> list[Value]:
    return [get_thread_binding(dim) for dim in range(3)]


def get_thread_extent(dim: int = 0) -> int:
    return current().kernel.threads[_axis(dim)]


def get_thread_extents() -> list[int]:
    return list(current().kernel.threads)


def get_block_binding(dim: int = 0) -> Any:
    return Computed(ir.Term.block_index(dim)) if _axis(dim) < len(current().kernel.grid) else 0


def get_block_bindings() -> list[Value]:
    return [get_block_binding(dim) for dim in range(len(current().kernel.grid))]


def get_block_extent(dim: int = 0) -> Any:
    return [*current().kernel.grid, 1, 1][_axis(dim)]


def thread_rank() -> Value:
    rank, (x, y, z) = get_thread_binding(0), current().kernel.threads
    return rank if y == z == 1 else rank + x * (get_thread_binding(1) + y * get_thread_binding(2))


def get_lane_idx() -> Value:
    return thread_rank() % 32


def get_warp_idx() -> Value:
    return thread_rank() // 32


def get_warp_group_idx() -> Value:
    return thread_rank() // 128


@dataclass(frozen=True)
class Loop:
    """What `for` takes. `opened` is given a name for each counter, and yields the counters."""

    counters: int
    opened: Callable[[Sequence[str]], AbstractContextManager[list[Any]]]
    is_parallel: bool = False

    def __repr__(self) -> str:
        return "a loop"

    def __iter__(self) -> NoReturn:
        raise UserError("this loop belongs in a `for` statement of a T.prim_func or a T.macro.")


def _bounds(bounds: Sequence[Any]) -> tuple[list[ir.Term], DataType]:
    """They are read once, before the loop."""
    dtype = common_dtype([DataType(int), *map(dtype_of, bounds)])
    if dtype.is_float:
        raise UserError(f"the bounds of a loop must be integers, not {dtype}.")
    held = [each.named("bound") if isinstance(each, Value) and each.reads_memory else each for each in bounds]
    return [ir.Term.cast(term_of(each), dtype.core) for each in held], dtype


def _counted(kind: ir.LoopKind, start: Any, stop: Any, step: Any, stages: int = 0) -> Loop:
    bounds = (0, start) if stop is None else (start, stop)
    if isinstance(step, int) and step == 0:
        raise UserError("the step of a loop cannot be zero.")

    @contextmanager
    def opened(names: Sequence[str]) -> Iterator[list[Any]]:
        translation = current()
        terms, dtype = _bounds([*bounds, 1 if step is None else step])
        counter = translation.variable(names[0], dtype.core)
        with translation.inside(Block()) as body:
            yield [Computed(ir.Term.read(counter, dtype.core))]
        translation.emit(ir.Statement.loop, counter, *terms, kind, stages, body.statements())

    return Loop(1, opened)


def serial(start: Any, stop: Any = None, step: Any = None, **hints: Any) -> Loop:
    ignore_hints("serial", hints)
    return _counted(ir.LoopKind.serial, start, stop, step)


def unroll(start: Any, stop: Any = None, step: Any = None, **hints: Any) -> Loop:
    ignore_hints("unroll", hints)
    return _counted(ir.LoopKind.unrolled, start, stop, step)


def vectorized(start: Any, stop: Any = None, **hints: Any) -> Loop:
    ignore_hints("vectorized", hints)
    return _counted(ir.LoopKind.vectorized, start, stop, None)


def Pipelined(start: Any, stop: Any = None, num_stages: int = 0, **hints: Any) -> Loop:
    """A serial loop whose copies into shared memory run up to `num_stages` iterations ahead."""
    ignore_hints("Pipelined", hints)
    stages = constant_of(num_stages, "the number of stages")
    if stages < 0:
        raise UserError(f"a pipeline cannot have {stages} stages.")
    return _counted(ir.LoopKind.pipelined, start, stop, None, stages)


def Parallel(*extents: Any, **hints: Any) -> Loop:
    """Independent iterations, which the block's threads share."""
    ignore_hints("Parallel", hints)
    if not extents:
        raise UserError("T.Parallel needs an extent.")

    @contextmanager
    def opened(names: Sequence[str]) -> Iterator[list[Any]]:
        translation = current()
        terms, dtype = _bounds(extents)
        counters = [translation.variable(name, dtype.core) for name in names]
        translation.kernel.open_parallel_loops += 1
        with translation.inside(Block()) as body:
            yield [Computed(ir.Term.read(counter, dtype.core)) for counter in counters]
        translation.kernel.open_parallel_loops -= 1
        translation.emit(ir.Statement.parallel, counters, terms, body.statements())

    return Loop(len(extents), opened, is_parallel=True)


def parallel(start: Any, stop: Any = None, **hints: Any) -> Loop:
    """A Parallel with one index, which need not start at 0."""
    ignore_hints("parallel", hints)
    if stop is None:
        return Parallel(start)

    @contextmanager
    def opened(names: Sequence[str]) -> Iterator[list[Any]]:
        with Parallel(as_index(stop) - start).opened(names) as (counter,):
            yield [counter + start]

    return Loop(1, opened, is_parallel=True)


def thread_binding(start: Any, stop: Any = None, thread: str | None = None, **hints: Any) -> Loop:
    """Each iteration is one thread's, by its index along an axis such as "threadIdx.x"."""
    ignore_hints("thread_binding", hints)
    if isinstance(stop, str):
        stop, thread = None, stop
    start, stop = (0, start) if stop is None else (start, stop)
    if thread not in _THREAD_AXES:
        raise no_such("axis of threads", thread, _THREAD_AXES)
    axis, count = _THREAD_AXES.index(thread), constant_of(stop - start, "the length of a bound loop")
    if count > get_thread_extent(axis):
        raise UserError(
            f"this loop has {count} iterations, but {thread} has {get_thread_extent(axis)} values."
        )

    @contextmanager
    def opened(names: Sequence[str]) -> Iterator[list[Any]]:
        translation, index = current(), get_thread_binding(axis)
        with translation.inside(Block()) as body:
            yield [index + start]
        takes_part = True if count == get_thread_extent(axis) else index < count
        translation.emit(ir.Statement.branch, term_of(takes_part), body.statements(), [])

    return Loop(1, opened, is_parallel=True)


def grid(*extents: Any) -> Loop:
    """Serial loops, one inside the other. `break` leaves the innermost."""

    @contextmanager
    def opened(names: Sequence[str]) -> Iterator[list[Any]]:
        with ExitStack() as stack:
            loops = zip(map(serial, extents), names, strict=True)
            yield [stack.enter_context(loop.opened([name]))[0] for loop, name in loops]

    return Loop(len(extents), opened)


@contextmanager
def over_tile(shape: Sequence[int], operands: Sequence[Any], is_private: bool) -> Iterator[list[Any]]:
    """The loop that an operation on tiles stands for: one thread's, or else the block's.

    The block's threads must then agree on the operation's scalar operands. The core sees to that for the extents of a
    Parallel, and drops one that has no body.
    """
    if not is_private and (computed := [each for each in operands if isinstance(each, Computed)]):
        with Parallel(*computed).opened(["i"] * len(computed)):
            pass
    loop = (grid if is_private else Parallel)(*shape or [1])
    with loop.opened(["i"] * loop.counters) as counters:
        yield counters[: len(shape)]


def Persistent(domain: Sequence[Any], wave_size: Any, index: Any, group_size: Any = 8) -> Loop:
    """Every `wave_size`-th point of `domain` from the `index`-th on, in groups along its last axis."""
    *leading, width = domain
    rows = math.prod(leading)

    @contextmanager
    def opened(names: Sequence[str]) -> Iterator[list[Any]]:
        with serial(index, rows * width, wave_size).opened(["point"]) as (point,):
            group, rest = divmod(point, rows * group_size)
            is_even = isinstance(width, int) and isinstance(group_size, int) and width % group_size == 0
            row, column = divmod(
                rest, group_size if is_even else maths.min(group_size, width - group * group_size)
            )
            coordinates = [group * group_size + column]
            for extent in reversed(leading):
                row, coordinate = divmod(row, extent)
                coordinates.insert(0, coordinate)
            yield coordinates

    return Loop(len(domain), opened)
