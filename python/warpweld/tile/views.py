"""The elements of a buffer under another shape or dtype."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from warpweld._core import at_most
from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile import loops
from warpweld.tile.buffers import (
    Buffer,
    Element,
    GlobalBuffer,
    Region,
    as_tuple,
    contiguous_strides,
    scratch,
    tile_shape,
)
from warpweld.tile.maths import reinterpret
from warpweld.tile.translation import current
from warpweld.tile.values import DataType, Value, as_index, cast, size_of, term_of

_BITS_OF_SIZE = {1: "uint8", 2: "uint16", 4: "uint32", 8: "int64"}


def flattened(indices: Sequence[Any], shape: Sequence[int]) -> Any:
    return sum(as_index(i) * stride for i, stride in zip(indices, contiguous_strides(shape), strict=True))


def _unflattened(position: Any, shape: Sequence[int]) -> list[Any]:
    """The first index is not wrapped, so that a position past the end stays one."""
    quotients = [position if stride == 1 else position // stride for stride in contiguous_strides(shape)]
    return [each if axis == 0 else each % shape[axis] for axis, each in enumerate(quotients)]


class _ViewOfArgument(GlobalBuffer):
    """The core knows it for what it is, so copies from it are as fast as from the argument."""

    def __init__(self, base: GlobalBuffer, shape: Sequence[Any], dtype: DataType) -> None:
        super().__init__(None, shape, dtype, base.phase)
        self.base, translation = base, current()
        for given, dense in zip(base.strides, contiguous_strides(base.shape), strict=True):
            gap = size_of(given - dense, "a stride")
            translation.insist(at_most(gap * gap, 0), f"'{base.name}' has a view, so it must be contiguous")
        gap = size_of(
            math.prod(self.shape) * dtype.bytes - math.prod(base.shape) * base.dtype.bytes, "a size"
        )
        translation.insist(at_most(gap, 0) * at_most(0, gap), _differ_in_size(base, self))
        if dtype.bytes > base.dtype.bytes:
            translation.insist(
                at_most(base.phase % dtype.bytes, 0),
                f"'{base.name}' is viewed as {dtype}, so it must start on a multiple of {dtype.bytes} bytes",
            )

    @property
    def name(self) -> str:
        return self.given_name or self.base.name

    @property
    def id(self) -> int:
        if self not in current().kernel.buffers:
            current().kernel.buffers.append(self)
            self._base_id = self.base.id
        return super().id

    def record(self, *viewed: int) -> ir.TileBuffer:
        return super().record(self._base_id)


class _ViewOfTile(Buffer):
    """Each access becomes one to the base. A statement on a region works on a copy of it."""

    is_recordable = False

    def __init__(self, base: Buffer, shape: Sequence[Any], dtype: DataType) -> None:
        super().__init__(base.scope, tile_shape(shape), dtype)
        self.base = base
        if math.prod(self.shape) * dtype.bytes != math.prod(base.shape) * base.dtype.bytes:
            raise UserError(f"{_differ_in_size(base, self)}.")
        if "bool" in (dtype, base.dtype) and dtype != base.dtype:
            raise UserError("a tile of bool can be viewed as no other dtype, and no other tile as bool.")

    @property
    def name(self) -> str:
        return self.given_name or self.base.name

    def _in_base(self, position: Any) -> list[Any]:
        return _unflattened(position, self.base.shape)

    def place(self, indices: Sequence[Any]) -> tuple[Buffer, Sequence[Any]]:
        return self.base.place(self._in_base(flattened(indices, self.shape)))

    @contextmanager
    def recording(self, region: Region, reads: bool, writes: bool, is_private: bool) -> Iterator[ir.Region]:
        extents, corner = region.extents, region.corner
        if not all(isinstance(extent, int) for extent in extents.values()):
            raise UserError(f"'{self.name}' is a view of a tile, so a slice of it needs constant extents.")
        shape = [extents.get(axis, 1) for axis in range(len(corner))]
        held = scratch(ir.Scope.local if is_private else ir.Scope.fragment, shape, self.dtype)

        @contextmanager
        def each_point() -> Iterator[tuple[list[Any], list[Any]]]:
            with loops.over_tile(shape, corner, is_private) as offsets:
                yield (
                    offsets,
                    [as_index(start) + offset for start, offset in zip(corner, offsets, strict=True)],
                )

        if reads:
            with each_point() as (offsets, point):
                held.store(offsets, Element(self, point))
        yield Region(held, [slice(0, n) if axis in extents else 0 for axis, n in enumerate(shape)]).record()
        if writes:
            with each_point() as (offsets, point):
                self.store(point, Element(held, offsets))


def _bits_of(value: Value) -> Value:
    return reinterpret(value, _BITS_OF_SIZE[value.dtype.bytes])


def _from_bits(bits: Any, dtype: DataType) -> Value:
    return reinterpret(cast(bits, _BITS_OF_SIZE[dtype.bytes]), dtype)


class _RetypedTile(_ViewOfTile):
    """An element is made of one or more of the base's, or is a part of one. The first part is the lowest."""

    def place(self, indices: Sequence[Any]) -> tuple[Buffer, Sequence[Any]]:
        raise UserError(
            f"'{self.name}' views a tile of {self.base.dtype} as {self.dtype}, so it has no address or atomics."
        )

    def _parts(self, indices: Sequence[Any]) -> list[tuple[list[Any], int]]:
        """Places in the base, each with its shift."""
        count = self.dtype.bytes // self.base.dtype.bytes
        first = flattened(indices, self.shape) * count
        return [(self._in_base(first + part), part * self.base.dtype.bits) for part in range(count)]

    def _holder(self, indices: Sequence[Any]) -> tuple[list[Any], Value]:
        """The place in the base of an element that is only a part, and the shift to it."""
        position, part = divmod(flattened(indices, self.shape), self.base.dtype.bytes // self.dtype.bytes)
        return self._in_base(position), cast(part * self.dtype.bits, _BITS_OF_SIZE[self.base.dtype.bytes])

    def load(self, indices: Sequence[Any]) -> ir.Term:
        if self.dtype.bytes < self.base.dtype.bytes:
            place, shift = self._holder(indices)
            return term_of(_from_bits(_bits_of(Element(self.base, place)) >> shift, self.dtype))
        word = _BITS_OF_SIZE[self.dtype.bytes]
        parts = [
            cast(_bits_of(Element(self.base, place)), word) << cast(shift, word)
            for place, shift in self._parts(indices)
        ]
        return term_of(_from_bits(functools.reduce(operator.or_, parts), self.dtype))

    def store(self, indices: Sequence[Any], value: Any) -> None:
        bits = _bits_of(cast(value, self.dtype)).named("bits")
        if self.dtype.bytes >= self.base.dtype.bytes:
            for place, lowest in self._parts(indices):
                self.base.store(place, _from_bits(bits >> cast(lowest, bits.dtype), self.base.dtype))
            return
        if self.scope != ir.Scope.local:
            raise UserError(
                f"threads cannot store parts of the {self.base.dtype} elements of '{self.base.name}'. Allocate it "
                f"as {self.dtype}, and view that as {self.base.dtype}."
            )
        place, shift = self._holder(indices)
        field = cast(2**self.dtype.bits - 1, shift.dtype) << shift
        merged = _bits_of(Element(self.base, place)) & ~field | cast(bits, shift.dtype) << shift
        self.base.store(place, _from_bits(merged, self.base.dtype))


def _differ_in_size(base: Buffer, viewer: Buffer) -> str:
    return (
        f"'{base.name}' is {base.shape} of {base.dtype}, and a view of {viewer.shape} of {viewer.dtype} has "
        "another number of bytes"
    )


def view(src: Any, shape: Any = None, dtype: Any = None) -> Buffer:
    """The same bytes, in row-major order. What is not given is the buffer's own."""
    if not isinstance(src, Buffer):
        raise UserError(f"a whole buffer is needed for a view, not {src!r}.")
    shape, dtype = src.shape if shape is None else as_tuple(shape), DataType(dtype or src.dtype)
    base = src.base if isinstance(src, _ViewOfArgument | _ViewOfTile) else src
    if isinstance(base, GlobalBuffer):
        return _ViewOfArgument(base, shape, dtype)
    if tuple(tile_shape(shape)) == base.shape and dtype == base.dtype:
        return base
    return (_ViewOfTile if dtype.core == base.dtype.core else _RetypedTile)(base, shape, dtype)


def reshape(src: Any, shape: Any) -> Buffer:
    return view(src, shape)
