"""Warp specialisation by hand: roles for warpgroups, and the mbarriers by which they wait for each other."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile import loops
from warpweld.tile.buffers import as_tuple, emit_copy, paired, region_of
from warpweld.tile.hints import ignore_hints
from warpweld.tile.translation import KernelState, current
from warpweld.tile.values import Value, as_index, constant_of, dtype_of, is_scalar, term_of

WARPGROUP_THREADS = 128
_MOST_ARRIVALS = 2**20 - 1


@dataclass(frozen=True, eq=False, repr=False)
class Warpgroups:
    """What `with` takes. Its body is a branch, which the core recognises as a role."""

    condition: Value

    def __enter__(self) -> Any:
        raise UserError("T.ws belongs in a function that is decorated with T.prim_func or T.macro.")

    def __exit__(self, *error: Any) -> None:
        pass


def ws(*warp_group_idx: int) -> Warpgroups:
    """`with T.ws(1):` holds what threads 128 to 255 do."""
    kernel = current().kernel
    threads = math.prod(kernel.threads)
    groups = sorted({constant_of(each, "a warpgroup's number") for each in warp_group_idx})
    if not groups or groups != list(range(groups[0], groups[-1] + 1)):
        raise UserError(f"T.ws takes the numbers of neighbouring warpgroups, not {warp_group_idx}.")
    first, end = groups[0] * WARPGROUP_THREADS, (groups[-1] + 1) * WARPGROUP_THREADS
    if first < 0 or end > threads or threads % WARPGROUP_THREADS != 0:
        raise UserError(
            f"T.ws takes threads {first} to {end - 1} of a block of whole warpgroups, and this has {threads}."
        )
    kernel.is_specialised = True
    return Warpgroups((loops.thread_rank() >= first) & (loops.thread_rank() < end))


@dataclass(frozen=True, eq=False)
class Barriers:
    """Some of a kernel's, side by side."""

    kernel: KernelState
    first: Any
    count: int

    def __getitem__(self, index: Any) -> Barriers:
        if not is_scalar(index) or dtype_of(index).is_float:
            raise UserError(f"an index of a barrier must be an integer, not {index!r}.")
        if isinstance(index, int) and not -self.count <= index < self.count:
            raise UserError(f"there is no barrier {index} among {self.count}.")
        offset = index % self.count if isinstance(index, int) else as_index(index)
        return Barriers(self.kernel, self.first + offset, 1)

    def __iter__(self) -> Iterator[Barriers]:
        return (self[index] for index in range(self.count))

    def __len__(self) -> int:
        return self.count

    def __repr__(self) -> str:
        return "a barrier" if self.count == 1 else f"{self.count} barriers"


def alloc_barrier(arrive_count: int | Sequence[int]) -> Barriers:
    """One barrier for each count. A phase ends when so many threads have arrived, and its copies are done."""
    kernel = current().kernel
    counts = [constant_of(each, "a barrier's count") for each in as_tuple(arrive_count)]
    if not counts or not all(1 <= count <= _MOST_ARRIVALS for count in counts):
        raise UserError(f"a barrier waits for 1 to {_MOST_ARRIVALS} arrivals, not {arrive_count}.")
    kernel.barriers += counts
    kernel.is_specialised = True
    return Barriers(kernel, len(kernel.barriers) - len(counts), len(counts))


def _number_of(barrier: Any) -> ir.Term:
    if not isinstance(barrier, Barriers) or barrier.count != 1:
        raise UserError(f"one barrier of T.alloc_barrier's is needed here, not {barrier!r}.")
    if barrier.kernel is not current().kernel:
        raise UserError("this barrier belongs to another kernel.")
    return term_of(barrier.first)


def barrier_arrive(mbarrier: Any) -> None:
    """Each thread that comes here counts."""
    current().emit(ir.Statement.arrive, _number_of(mbarrier))


def barrier_wait(mbarrier: Any, parity: Any) -> None:
    """Waits for the end of phase n, counted from 0, if `parity` is n % 2. On a fresh barrier, 1 does not wait."""
    if dtype_of(parity).is_float:
        raise UserError(f"a parity must be an integer, not {dtype_of(parity)}.")
    current().emit(ir.Statement.wait, _number_of(mbarrier), term_of(parity))


def tma_copy(src: Any, dst: Any, *, barrier: Any = None, **hints: Any) -> None:
    """Starts a copy into shared memory, for which the barrier's current phase waits too. It is no arrival.

    A copy out of shared memory has no barrier, and is the same as T.copy.
    """
    ignore_hints("tma_copy", hints)
    if barrier is None and region_of(dst).buffer.scope == ir.Scope.shared:
        raise UserError("T.tma_copy into shared memory needs a `barrier`.")
    if barrier is None:
        return emit_copy(src, dst)
    source, target = paired(src, dst)
    if not target.buffer.is_recordable:
        raise UserError(f"T.tma_copy cannot fill the view '{target.buffer.name}'. Use T.copy.")
    with source.recording() as read:
        current().emit(ir.Statement.start_copy, read, target.record(), _number_of(barrier))
