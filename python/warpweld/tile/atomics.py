"""Accesses that other threads may make at the same time. Each is atomic for the whole GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile.buffers import Buffer, Element, Variable, emit_copy, region_of, run_from
from warpweld.tile.calls import address_of, call, value_of_call
from warpweld.tile.hints import ignore_hints
from warpweld.tile.spelling import no_such
from warpweld.tile.translation import current
from warpweld.tile.values import Computed, Value, cast, is_scalar, term_of

# Whether a fence comes before the access, and whether one comes after it.
_FENCES = {
    "relaxed": (False, False),
    "consume": (False, True),
    "acquire": (False, True),
    "release": (True, False),
    "acq_rel": (True, True),
    "seq_cst": (True, True),
}


@contextmanager
def _ordered(memory_order: str | None) -> Iterator[None]:
    order = memory_order or "relaxed"
    if order not in _FENCES:
        raise no_such("memory order", order, _FENCES)
    before, after = _FENCES[order]
    if before:
        call("__threadfence", ir.Callee.impure)
    yield
    if after:
        call("__threadfence", ir.Callee.impure)


def _update(combiner: ir.Combiner, dst: Element | Variable, value: Any, return_prev: bool) -> Value | None:
    translation, (holder, indices) = current(), dst.buffer.place(dst.indices)
    fields = combiner, holder.id, [term_of(each) for each in indices], term_of(value)
    if not return_prev:
        translation.emit(ir.Statement.atomic, *fields)
        return None
    previous = translation.variable("previous", dst.dtype.core)
    translation.emit(ir.Statement.atomic, *fields, previous)
    return Computed(ir.Term.read(previous, dst.dtype.core))


def _atomic(combiner: ir.Combiner, name: str) -> Callable[..., Value | None]:
    def atomic(
        dst: Any, value: Any, memory_order: str | None = None, return_prev: bool = False, **hints: Any
    ) -> Value | None:
        ignore_hints(name, hints)
        if isinstance(dst, Buffer) and is_scalar(value) and all(type(n) is int and n == 1 for n in dst.shape):
            dst = dst[(0,) * len(dst.shape)]
        with _ordered(memory_order):
            if isinstance(dst, Element | Variable) and is_scalar(value):
                return _update(combiner, dst, value, return_prev)
            if return_prev:
                raise UserError("an atomic on a whole tile cannot return what was there.")
            if not region_of(dst).buffer.is_recordable:
                raise UserError("an atomic on a view of a tile takes one element at a time.")
            emit_copy(value, dst, combiner)
            return None

    return atomic


atomic_add = _atomic(ir.Combiner.sum, "atomic_add")
atomic_max = _atomic(ir.Combiner.max, "atomic_max")
atomic_min = _atomic(ir.Combiner.min, "atomic_min")


def _packed_add(count: int) -> Callable[..., None]:
    def add(dst: Any, value: Any, return_prev: bool = False) -> None:
        """Each side is the first of some neighbours. As in hardware, each element is updated by itself."""
        if return_prev:
            raise UserError("a packed atomic cannot return what was there. Use T.atomic_add.")
        pairs = zip(run_from(region_of(dst), count), run_from(region_of(value), count), strict=True)
        for target, addend in list(pairs):
            _update(ir.Combiner.sum, target, addend, False)

    return add


atomic_addx2, atomic_addx4 = _packed_add(2), _packed_add(4)


def _check_in_memory(element: Any) -> None:
    if region_of(element).buffer.scope not in (ir.Scope.argument, ir.Scope.shared):
        raise UserError(
            f"'{region_of(element).buffer.name}' is in registers, and atomics need an argument or shared memory."
        )


def atomic_load(src: Any, memory_order: str = "seq_cst") -> Value:
    _check_in_memory(src)
    with _ordered(memory_order):
        return value_of_call(src.dtype, "ww::atomic_load", ir.Callee.impure, address_of(src))


def atomic_store(dst: Any, src: Any, memory_order: str = "seq_cst") -> None:
    _check_in_memory(dst)
    with _ordered(memory_order):
        call("ww::atomic_store", ir.Callee.impure, address_of(dst), cast(src, dst.dtype))
