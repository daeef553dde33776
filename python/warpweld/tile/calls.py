"""Calls of C++ functions: the user's own, and CUDA's."""

import re
from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile.buffers import Buffer, Element, Pointer, Region, Variable, region_of
from warpweld.tile.maths import reinterpret
from warpweld.tile.translation import current
from warpweld.tile.values import Computed, DataType, Value, cast, dtype_of, term_of

_FUNCTION_NAME = re.compile(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*(<[\w:, -]*>)?", re.ASCII)
_NO_RESULT = ("handle", "void", "")


def call(function: str, kind: ir.Callee, *arguments: Any) -> None:
    current().emit(ir.Statement.call, function, kind, _records(arguments))


def value_of_call(dtype: Any, function: str, kind: ir.Callee, *arguments: Any) -> Value:
    """The call happens here, wherever its value is used."""
    records, stored_as = _records(arguments), DataType(dtype).core
    result = current().variable("result", stored_as)
    current().emit(ir.Statement.call, function, kind, records, result)
    return Computed(ir.Term.read(result, stored_as))


def _records(arguments: tuple[Any, ...]) -> list[ir.Term | ir.Pointer]:
    for each in arguments:
        if isinstance(each, Buffer | Region):
            raise UserError(f"a C++ function takes scalars and addresses, not {each}. Use T.address_of.")
    return [each.record() if isinstance(each, Pointer) else term_of(each) for each in arguments]


def _call_by_name(kind: ir.Callee, dtype: Any, name: str, arguments: tuple[Any, ...]) -> Value | None:
    if not isinstance(name, str) or not _FUNCTION_NAME.fullmatch(name):
        raise UserError(f"{name!r} is not the name of a C++ function. The dtype of the result comes first.")
    if dtype is None or (isinstance(dtype, str) and dtype in _NO_RESULT):
        call(name, ir.Callee.impure, *arguments)
        return None
    return value_of_call(dtype, name, kind, *arguments)


def call_extern(*args: Any, dtype: Any = None) -> Value | None:
    """`(dtype, name, *arguments)`, with "handle" for no result, or `(name, *arguments, dtype=...)`."""
    return _call_by_name(ir.Callee.impure, *_dtype_name_and_arguments(args, dtype))


def call_pure_extern(*args: Any, dtype: Any = None) -> Value | None:
    """The same, for a function that has no effect and gives all threads one result for the same arguments."""
    return _call_by_name(ir.Callee.pure, *_dtype_name_and_arguments(args, dtype))


def _dtype_name_and_arguments(args: tuple[Any, ...], dtype: Any) -> tuple[Any, str, tuple[Any, ...]]:
    given = args if dtype is None else (dtype, *args)
    if len(given) < 2:
        raise UserError("an external call needs the dtype of its result and the function's name.")
    return given[0], given[1], given[2:]


def import_source(source: str | None = None) -> None:
    """C++ that comes before the function's kernels, from the one that is open on."""
    if source is not None and not isinstance(source, str):
        raise UserError(f"C++ source must be text, not {source!r}.")
    if source and source not in current().sources:
        current().sources.append(source)


def address_of(obj: Any) -> Pointer:
    return access_ptr(obj, "rw")


def access_ptr(base: Any, access_type: str = "r", *extents: Any, offset: Any = 0) -> Pointer:
    """The address of an element, or of the first of a buffer or a slice. With "r", nothing is written through it."""
    if access_type not in ("r", "w", "rw"):
        raise UserError(f"an access is 'r', 'w' or 'rw', not {access_type!r}.")
    if not isinstance(base, Buffer | Region | Element | Variable):
        raise UserError(f"only a buffer or a part of one has an address, not {base!r}.")
    if not isinstance(offset, int) or offset != 0:
        raise UserError("an address takes no offset. Index the buffer.")
    region = region_of(base)
    return Pointer(region.buffer, region.corner, "w" in access_type)


def _count_bits(narrow_function: str, wide_function: str, x: Any) -> Value:
    dtype = dtype_of(x)
    if not dtype.is_integer:
        raise UserError(f"only the bits of an integer can be counted, not those of {dtype}.")
    if dtype.bytes == 8:
        return value_of_call("int32", wide_function, ir.Callee.pure, x)
    bits = cast(reinterpret(x, f"uint{dtype.bits}"), "uint32")
    return value_of_call("int32", narrow_function, ir.Callee.pure, bits)


def popcount(x: Any) -> Value:
    return _count_bits("__popc", "__popcll", x)


def clz(x: Any) -> Value:
    """The zeros before its first one, in its own width."""
    return _count_bits("__clz", "__clzll", x) - max(32 - dtype_of(x).bits, 0)
