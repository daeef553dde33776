"""One CUDA graph of a pass, with the way of arguments into it and of results out of it.

A replay never overwrites a tensor that the caller still holds. What the user sees is copied out of the graph's
memory. Saved activations and gradients are as large as the model, so they are lent instead.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from warpweld import compat
from warpweld.compat.cuda import Pool
from warpweld.frontend.assemble import Translation
from warpweld.frontend.cudagraphs.loan import Loan
from warpweld.frontend.cudagraphs.recorder import recorder_for
from warpweld.lowering.random import seeds
from warpweld.runtime import runtime, stats
from warpweld.trace import Step

Run = Callable[[list[Any]], list[Any]]

_LAUNCHES_THAT_A_CUT_COSTS = 8  # It takes the host another replay, and a copy of the call's result.


def _span(tensor: Tensor) -> int:
    """In elements, from its first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


class _Extents:
    """The memory of some tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        extents = sorted((each.data_ptr(), each.data_ptr() + _span(each) * each.itemsize) for each in tensors)
        self._starts = [start for start, _ in extents]
        self._furthest_ends = [0, *itertools.accumulate((end for _, end in extents), max)]

    def overlap(self, start: int, size: int) -> bool:
        return self._furthest_ends[bisect.bisect_left(self._starts, start + size)] > start


@dataclass(frozen=True, slots=True)
class _View:
    """How a result lies in the memory of another tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # In bytes, from the other's first element.

    @staticmethod
    def between(result: Tensor, base: Tensor) -> "_View":
        offset = result.storage_offset() * result.itemsize - base.storage_offset() * base.itemsize
        return _View(result.dtype, tuple(result.shape), result.stride(), int(offset))

    def of(self, base: Tensor) -> Tensor:
        """Another tensor on that memory, of which autograd knows nothing."""
        if base.dtype is self.dtype:
            return compat.reinterpret(base, self.shape, self.strides, self.offset // self.dtype.itemsize)
        start = (base.storage_offset() * base.itemsize + self.offset) // self.dtype.itemsize
        return base.new_empty(0, dtype=self.dtype).set_(
            base.untyped_storage(), start, self.shape, self.strides
        )


class _Results:
    """Makes a replay's results, which share memory and identity with each other and the arguments as a run's do."""

    def __init__(self, results: list[Any], arguments: Sequence[Any], visible: int) -> None:
        self._numbers = [None if isinstance(each, Tensor) else each for each in results]
        tensors = {i: each for i, each in enumerate(arguments) if isinstance(each, Tensor)}

        # Autograd keeps a gradient without copying it if no one else has that very tensor.
        positions = {id(each): i for i, each in tensors.items()}
        firsts: dict[int, int] = {}
        self._arguments: list[tuple[int, int]] = []
        self._repeats: list[tuple[int, int]] = []
        places_by_storage: dict[UntypedStorage, list[int]] = {}
        for place, result in enumerate(results):
            if not isinstance(result, Tensor):
                continue
            if id(result) in positions:
                self._arguments.append((place, positions[id(result)]))
            elif firsts.setdefault(id(result), place) != place:
                self._repeats.append((place, firsts[id(result)]))
            else:
                places_by_storage.setdefault(result.untyped_storage(), []).append(place)

        def views(places: list[int], base: Tensor) -> list[tuple[int, _View]]:
            return [(place, _View.between(results[place], base)) for place in places]

        owners = {each.untyped_storage(): i for i, each in tensors.items()}
        self._in_arguments: list[tuple[int, list[tuple[int, _View]]]] = []
        self._copied: list[tuple[Tensor, list[tuple[int, _View]]]] = []
        self._lent: list[tuple[Tensor, list[tuple[int, _View]]]] = []
        for storage, places in places_by_storage.items():
            if (owner := owners.get(storage)) is not None:
                self._in_arguments.append((owner, views(places, arguments[owner])))
                continue
            narrowest = min((results[place] for place in places), key=Tensor.element_size)
            whole = narrowest.new_empty(0).set_(storage)
            (self._copied if places[0] < visible else self._lent).append((whole, views(places, whole)))
        self.lent_bytes = sum(whole.nbytes for whole, _ in self._lent)
        self.nbytes = self.lent_bytes + sum(whole.nbytes for whole, _ in self._copied)

    def lent_storages(self) -> list[UntypedStorage]:
        return [whole.untyped_storage() for whole, _ in self._lent]

    def make(self, arguments: Sequence[Any]) -> list[Any]:
        results = self._numbers.copy()
        in_arguments = [(arguments[owner], views) for owner, views in self._in_arguments]
        copies = [(whole.clone(), views) for whole, views in self._copied]
        for base, views in itertools.chain(in_arguments, copies, self._lent):
            for place, view in views:
                results[place] = view.of(base)
        for place, position in self._arguments:
            results[place] = arguments[position]
        for place, first in self._repeats:
            results[place] = results[first]
        return results


class Recording:
    """Some arguments are `copied` in before each replay. The others are used where they are: those that might move
    must be at their `fixed` addresses.

    The first `visible` results are copied out, and the rest are lent. Only one that lends nothing may be given
    another's `pool`.
    """

    def __init__(
        self,
        translation: Translation,
        arguments: Sequence[Any],
        fixed: Mapping[int, int],
        copied: Collection[int],
        written: Collection[int],
        visible: int,
        stream: torch.cuda.Stream,
        pool: Pool | None,
        cuts: Collection[Step],
    ) -> None:
        self.fixed, self.copied, self._stream_handle = fixed, copied, stream.cuda_stream
        self._translation = translation  # It owns the constants that the graph reads.
        self._written = _Extents([arguments[i] for i in written])
        given = list(arguments)
        self._buffers: dict[int, Tensor] = {}  # Each has all that its argument spans, which may be expanded.
        for i in copied:
            each = arguments[i]
            self._buffers[i] = torch.empty(_span(each), dtype=each.dtype, device=each.device)
            given[i] = compat.reinterpret(self._buffers[i], each.shape, each.stride(), 0)

        recorder, before = recorder_for(stream), stats()
        calls_pytorch = any(
            step.target is not seeds for step, _ in (*translation.externals, *translation.other_calls)
        )
        reserved = torch.cuda.memory_reserved(stream.device)
        try:
            self._graph, results = recorder.capture(
                functools.partial(translation.run, given.copy()), calls_pytorch, pool, cuts
            )
        finally:
            self._launches = stats().launches - before.launches
            self._fallbacks = stats().fallbacks - before.fallbacks
            self._count(-1)
        self._results = _Results(results, given, visible)
        self._loan = Loan(self._results.lent_storages(), recorder, self._graph.pool())
        # A shared pool need not grow to take the results.
        pool_bytes = max(torch.cuda.memory_reserved(stream.device) - reserved, self._results.nbytes)
        self._bytes = pool_bytes + sum(buffer.nbytes for buffer in self._buffers.values())

    def _count(self, times: int) -> None:
        runtime().count_launches(times * self._launches)
        runtime().count_fallbacks(times * self._fallbacks)

    def outweighs_its_cuts(self) -> bool:
        return (
            self._launches + len(self._translation.externals) >= _LAUNCHES_THAT_A_CUT_COSTS * self._graph.cuts
        )

    def pool_to_share(self, stream_handle: int) -> Pool | None:
        """Between replays, nothing is left in the memory of one that lends nothing."""
        is_idle = stream_handle == self._stream_handle and not self._results.lent_storages()
        return self._graph.pool() if is_idle else None

    def is_held(self) -> bool:
        return self._loan.is_held()

    def reclaim(self) -> bool:
        return self._loan.reclaim()

    def idle_bytes(self) -> int:
        return self._bytes - self._results.lent_bytes * self.is_held()

    def can_copy_in(self, addresses: Mapping[int, int]) -> bool:
        """A copy would hide from the executable that an argument has no memory, or overlaps one that is written."""
        return all(
            addresses[i] and not self._written.overlap(addresses[i], buffer.nbytes)
            for i, buffer in self._buffers.items()
        )

    def replay(self, arguments: list[Any], lends_to_user: bool) -> list[Any]:
        for i, buffer in self._buffers.items():
            buffer.copy_(compat.reinterpret(arguments[i], buffer.shape, (1,), 0))
        self._graph.replay()
        self._count(1)
        self._loan.begin(lends_to_user)
        results = self._results.make(arguments)
        arguments.clear()
        return results
