"""Tensors and tiles, their elements and their regions."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from warpweld._core import Expr
from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile.translation import current
from warpweld.tile.values import (
    Computed,
    DataType,
    Symbol,
    Value,
    as_index,
    constant_of,
    dtype_of,
    is_scalar,
    size_of,
    term_of,
)

_MOST_LISTED_ELEMENTS = 256
# To the registers.
_NEARNESS = {ir.Scope.argument: 0, ir.Scope.shared: 1, ir.Scope.fragment: 2, ir.Scope.local: 2}


def as_tuple(shape: Any) -> tuple[Any, ...]:
    return tuple(shape) if isinstance(shape, tuple | list) else (shape,)


def contiguous_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(itertools.accumulate(reversed(shape), operator.mul, initial=1))[-2::-1]


def tile_shape(shape: Any) -> list[int]:
    extents = [constant_of(each, "the size of a tile") for each in as_tuple(shape)]
    if any(extent <= 0 for extent in extents):
        raise UserError(f"the sizes of a tile must be positive, but are {tuple(extents)}.")
    return extents


class Buffer:
    is_declared = True

    def __init__(self, scope: ir.Scope, shape: Sequence[Any], dtype: Any, name: str | None = None) -> None:
        self.scope, self.shape, self.dtype = scope, tuple(shape), DataType(dtype)
        self._stored_as = self.dtype.core
        self.strides = contiguous_strides(self.shape)
        self.given_name = name
        self.location = current().location

    @property
    def name(self) -> str:
        return self.given_name or self.scope.name

    @property
    def id(self) -> int:
        if self not in current().kernel.buffers:
            raise UserError(f"'{self.name}' belongs to another kernel.")
        return current().kernel.buffers.index(self)

    def record(self) -> ir.TileBuffer:
        return ir.TileBuffer(
            self.name, self.scope, self._stored_as, self.shape, [], 0, self.location, self.is_declared
        )

    @property
    def data(self) -> Pointer:
        return Pointer(self, [0] * len(self.shape))

    # A buffer that stands for another's elements overrides some of the next five.

    def place(self, indices: Sequence[Any]) -> tuple[Buffer, Sequence[Any]]:
        """Where an element is stored."""
        return self, indices

    def load(self, indices: Sequence[Any]) -> ir.Term:
        holder, indices = self.place(indices)
        return ir.Term.load(holder.id, holder.record(), [term_of(each) for each in indices])

    def store(self, indices: Sequence[Any], value: Any) -> None:
        holder, indices = self.place(indices)
        current().emit(ir.Statement.store, holder.id, [term_of(each) for each in indices], term_of(value))

    def fill(self, region: Region, value: Any) -> None:
        with region.recording(reads=False, writes=True) as target:
            current().emit(ir.Statement.fill, target, term_of(value))

    @contextmanager
    def recording(self, region: Region, reads: bool, writes: bool, is_private: bool) -> Iterator[ir.Region]:
        """Around the emitting of a statement that works on a region of this buffer."""
        yield region.record()

    is_recordable = True  # Whether `recording` needs no stand-in, and so takes a corner.

    def __repr__(self) -> str:
        return f"the buffer '{self.name}'"

    def __len__(self) -> int:
        return constant_of(self.shape[0], "the length of a buffer")

    def __iter__(self) -> NoReturn:
        raise UserError(f"'{self.name}' is a buffer. Loop over its indices, with T.Parallel or T.serial.")

    def __bool__(self) -> NoReturn:
        raise UserError(f"'{self.name}' is a buffer, which has no truth value. Index it.")

    def _refuse_arithmetic(self, other: Any = None) -> NoReturn:
        raise UserError(f"'{self.name}' is a buffer. Compute with its elements, in a loop over T.Parallel.")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse_arithmetic
    __truediv__ = __rtruediv__ = __neg__ = _refuse_arithmetic

    def _index(self, index: Any, extent: Any) -> Any:
        if not is_scalar(index) or dtype_of(index).is_float:
            shown = dtype_of(index) if is_scalar(index) else repr(index)
            raise UserError(f"an index of '{self.name}' must be an integer, not {shown}.")
        return index + extent if isinstance(index, int) and index < 0 else index

    def _subscripts(self, key: Any) -> list[Any]:
        """An index or a slice for each axis."""
        given = list(as_tuple(key))
        dots = [i for i, each in enumerate(given) if each is Ellipsis][:1]
        missing = len(self.shape) - len(given) + len(dots)
        if missing < 0:
            raise UserError(f"'{self.name}' has {len(self.shape)} axes, but is given {len(given)} indices.")
        place = dots[0] if dots else len(given)
        given[place : place + 1] = [slice(None)] * missing
        return [
            self._slice(each, extent) if isinstance(each, slice) else self._index(each, extent)
            for each, extent in zip(given, self.shape, strict=True)
        ]

    def _slice(self, given: slice, extent: Any) -> slice:
        if given.step is not None and not (isinstance(given.step, int) and given.step == 1):
            raise UserError(f"a slice of '{self.name}' cannot have a step. Use a loop over T.Parallel.")
        start = 0 if given.start is None else self._index(given.start, extent)
        stop = extent if given.stop is None else self._index(given.stop, extent)
        # `x[-1:63]` would be empty, and is meant to start before the tensor does.
        crosses_zero = (
            isinstance(given.start, int) and isinstance(given.stop, int) and given.start < 0 <= given.stop
        )
        return slice(
            given.start if crosses_zero and not (isinstance(start, int) and start < stop) else start, stop
        )

    def __getitem__(self, key: Any) -> Any:
        subscripts = self._subscripts(key)
        is_region = any(isinstance(each, slice) for each in subscripts)
        return Region(self, subscripts) if is_region else Element(self, subscripts)

    def __setitem__(self, key: Any, value: Any) -> None:
        subscripts = self._subscripts(key)
        if not any(isinstance(each, slice) for each in subscripts):
            self.store(subscripts, value)
        elif is_scalar(value):
            self.fill(Region(self, subscripts), value)
        else:
            emit_copy(value, Region(self, subscripts))


def _simplified(sizes: Sequence[Any], what: str) -> tuple[Any, ...]:
    known = [size_of(each, what) for each in sizes]
    if any(isinstance(each, int) and each < 0 for each in known):
        raise UserError(f"{what} cannot be negative.")
    return tuple(k if isinstance(k, int) else each for k, each in zip(known, sizes, strict=True))


class GlobalBuffer(Buffer):
    def __init__(self, name: str | None, shape: Sequence[Any], dtype: Any, phase: int | Expr) -> None:
        super().__init__(ir.Scope.argument, _simplified(shape, "a tensor's size"), dtype, name)
        self.phase = phase  # Its address's remainder by 16.

    def record(self, *viewed: int) -> ir.TileBuffer:
        shape, strides = ([size_of(each, "a size") for each in sizes] for sizes in (self.shape, self.strides))
        return ir.TileBuffer(
            self.name, self.scope, self._stored_as, shape, strides, self.phase, self.location, True, *viewed
        )


class Argument(GlobalBuffer):
    def __init__(
        self,
        name: str | None,
        shape: Sequence[Any],
        dtype: Any,
        strides: Sequence[Any] | None = None,
        restrict: bool = True,
    ) -> None:
        super().__init__(name, shape, dtype, 0)
        if strides is not None:
            self.strides = _simplified(strides, "a tensor's stride")
        if len(self.strides) != len(self.shape):
            raise UserError(f"'{self.name}' has {len(self.shape)} sizes, but {len(self.strides)} strides.")
        self.aliasing = ir.Aliasing.checked if restrict else ir.Aliasing.expected
        self.phase = ir.symbol(
            current().symbol_id(Symbol(f"phase {len(current().symbols)}", DataType(int))), 0
        )


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element, for a C++ function to take."""

    buffer: Buffer
    indices: Sequence[Any]
    is_written: bool = True

    def element(self, offset: Any) -> Element:
        """So many further along the last axis."""
        *leading, last = self.indices
        return Element(self.buffer, [*leading, as_index(last) + offset])

    def record(self) -> ir.Pointer:
        holder, indices = self.buffer.place(self.indices)
        return ir.Pointer(holder.id, [term_of(each) for each in indices], self.is_written)

    def __repr__(self) -> str:
        return f"an address in '{self.buffer.name}'"


def _extent_of(subscript: slice) -> Any:
    """An integer, if it does not vary."""
    fixed = ir.Slice(term_of(subscript.start), term_of(subscript.stop)).extent.as_expr()
    return fixed if isinstance(fixed, int) else as_index(subscript.stop) - subscript.start


def _is_one(extent: Any) -> bool:
    return isinstance(extent, int) and extent == 1


@dataclass(frozen=True, eq=False)
class Region:
    buffer: Buffer
    subscripts: Sequence[Any]

    @property
    def dtype(self) -> DataType:
        return self.buffer.dtype

    def record(self) -> ir.Region:
        slices = [
            ir.Slice(term_of(each.start), term_of(each.stop))
            if isinstance(each, slice)
            else ir.Slice(term_of(each))
            for each in self.subscripts
        ]
        return ir.Region(self.buffer.id, slices)

    def recording(
        self, reads: bool = True, writes: bool = False, partner: Region | None = None
    ) -> AbstractContextManager[ir.Region]:
        return self.buffer.recording(self, reads, writes, is_private(self, partner or self))

    @property
    def corner(self) -> list[Any]:
        return [each.start if isinstance(each, slice) else each for each in self.subscripts]

    @property
    def extents(self) -> dict[int, Any]:
        """By axis, of those that have a slice."""
        return {
            axis: _extent_of(each) for axis, each in enumerate(self.subscripts) if isinstance(each, slice)
        }

    def with_extents_of(self, other: Region) -> Region:
        """From the same corner. If the two cannot be paired axis by axis, it stays as it is."""
        wanted = list(other.extents.values())
        if self.extents or len(wanted) > len(self.subscripts):
            wanted = [extent for extent in wanted if not _is_one(extent)]
        if self.extents:
            axes = [axis for axis, extent in self.extents.items() if not _is_one(extent)]
        else:
            axes = list(range(len(self.subscripts)))[-len(wanted) :]
        if len(axes) != len(wanted):
            return self
        subscripts, corner = list(self.subscripts), self.corner
        for axis, extent in zip(axes, wanted, strict=True):
            subscripts[axis] = slice(corner[axis], as_index(corner[axis]) + extent)
        return Region(self.buffer, subscripts)

    def elements(self) -> list[Element]:
        """Each by itself, so there must be few."""

        def indices(subscript: Any) -> list[Any]:
            if not isinstance(subscript, slice):
                return [subscript]
            count = constant_of(subscript.stop - subscript.start, f"the extent of {self}")
            return [subscript.start + i for i in range(count)]

        axes = [indices(each) for each in self.subscripts]
        if math.prod(map(len, axes)) > _MOST_LISTED_ELEMENTS:
            raise UserError(
                f"{self} has more than {_MOST_LISTED_ELEMENTS} elements. Use T.reduce_min or T.reduce_max."
            )
        return [Element(self.buffer, point) for point in itertools.product(*axes)]

    def _within(self, key: Any) -> tuple[Any, ...]:
        """The buffer's subscripts for some of this region's."""
        given = list(as_tuple(key))
        axes = [axis for axis, each in enumerate(self.subscripts) if isinstance(each, slice)]
        if len(given) > len(axes):
            raise UserError(f"{self} has {len(axes)} axes, but is given {len(given)} indices.")
        subscripts = list(self.subscripts)
        for axis, each in zip(axes, given, strict=False):
            start, extent = subscripts[axis].start, subscripts[axis].stop - subscripts[axis].start
            if isinstance(each, slice):
                inner = self.buffer._slice(each, extent)
                subscripts[axis] = slice(start + inner.start, start + inner.stop)
            else:
                subscripts[axis] = start + self.buffer._index(each, extent)
        return tuple(subscripts)

    def __getitem__(self, key: Any) -> Any:
        return self.buffer[self._within(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.buffer[self._within(key)] = value

    def __iter__(self) -> NoReturn:
        self.buffer.__iter__()

    def __repr__(self) -> str:
        return f"a region of '{self.buffer.name}'"


class Element(Computed):
    """What a buffer holds at a place. It also stands for that place, as a copy's corner or an atomic's target."""

    def __init__(self, buffer: Buffer, indices: Sequence[Any]) -> None:
        super().__init__(buffer.load(indices), indices, reads_memory=True)
        self.buffer, self.indices = buffer, indices

    # A variable may also be written as a buffer of one element.

    def __getitem__(self, key: Any) -> Element:
        if self.indices or not isinstance(key, int) or key != 0:
            raise UserError(f"this is a single value of '{self.buffer.name}', which has no further index.")
        return Element(self.buffer, ())

    def __setitem__(self, key: Any, value: Any) -> None:
        self.buffer.store(self[key].indices, value)


class Variable(Value):
    """A place that an assignment to its name writes to, and that each use reads anew."""

    reads_memory = True

    def __init__(self, buffer: Buffer, indices: Sequence[Any] = ()) -> None:
        self.buffer, self.indices = buffer, indices

    def term(self) -> ir.Term:
        return self.buffer.load(self.indices)

    def read(self) -> Element:
        return Element(self.buffer, self.indices)

    def assign(self, value: Any) -> None:
        self.buffer.store(self.indices, value)

    def named(self, name: str) -> Value:
        if self.buffer.given_name:
            return self.read().named(name)
        self.buffer.given_name = name
        return self


def region_of(x: Any) -> Region:
    """An element gives a region of single indices, which a copy takes for a corner."""
    if isinstance(x, Buffer):
        return Region(x, [slice(0, extent) for extent in x.shape])
    if isinstance(x, Element | Variable):
        return Region(x.buffer, x.indices)
    if isinstance(x, Region):
        return x
    raise UserError(
        f"a buffer or a slice of one is needed here, not {'a scalar' if is_scalar(x) else repr(x)}."
    )


def is_private(*regions: Region) -> bool:
    """Whether an operation on them is sure to be one thread's own."""
    is_local = any(region.buffer.scope == ir.Scope.local for region in regions)
    return is_local or current().kernel.open_parallel_loops > 0


def run_from(region: Region, count: int) -> list[Element]:
    """Neighbours along the last axis, from the region's corner on."""
    if not region.subscripts:
        raise UserError(f"{count} neighbouring elements are needed here, but '{region.buffer.name}' is one.")
    return [Pointer(region.buffer, region.corner).element(step) for step in range(count)]


def _is_sure_to_overflow(source: Region, target: Region) -> bool:
    given, room = ([n for n in side.extents.values() if not _is_one(n)] for side in (source, target))
    return any(isinstance(a, int) and isinstance(b, int) and a > b for a, b in zip(given, room, strict=False))


def paired(src: Any, dst: Any) -> tuple[Region, Region]:
    """The two sides of a copy. What is left to check, the core checks."""
    source, target = region_of(src), region_of(dst)
    if not (source.buffer.is_recordable and target.buffer.is_recordable):
        source = source if source.extents else source.with_extents_of(target)
        target = target if target.extents else target.with_extents_of(source)
    if not current().rules.copies_whole_tiles or (isinstance(src, Buffer) and isinstance(dst, Buffer)):
        return source, target
    if not source.extents or not target.extents or _is_sure_to_overflow(source, target):
        return source, target
    if _NEARNESS[source.buffer.scope] >= _NEARNESS[target.buffer.scope]:
        return source, target.with_extents_of(source)
    return source.with_extents_of(target), target


def emit_copy(src: Any, dst: Any, *combiner: ir.Combiner) -> None:
    source, target = paired(src, dst)
    with (
        source.recording(partner=target) as read,
        target.recording(reads=False, writes=True, partner=source) as written,
    ):
        current().emit(ir.Statement.copy, read, written, *combiner)


def allocate(scope: ir.Scope, shape: Any, dtype: Any) -> Buffer:
    buffer = Buffer(scope, tile_shape(shape), dtype)
    current().kernel.buffers.append(buffer)
    return buffer


def scratch(scope: ir.Scope, shape: Any, dtype: Any) -> Buffer:
    """A buffer that the user did not ask for, and so no message names."""
    buffer = allocate(scope, shape, dtype)
    buffer.given_name, buffer.is_declared = "scratch", False
    return buffer


def new_variable(dtype: Any, name: str | None = None) -> Variable:
    """With no value yet."""
    variable = Variable(allocate(ir.Scope.local, (), dtype))
    variable.buffer.given_name = name
    return variable
