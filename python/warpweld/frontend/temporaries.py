"""Chooses the temporaries that are updated where they lie.

Out of place, most updates are elementwise and fuse with what makes the tensor or with what uses it, so they cost no
pass over it. In place they cost launches, and put the tensor in memory. That pays where it saves a pass over a large one.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator

import sympy
import torch

from warpweld import compat
from warpweld.compat import mutating_calls
from warpweld.frontend import calls, in_place
from warpweld.frontend.in_place import RESHAPES, SLICED, Chain, packet_of, type_of
from warpweld.lowering.table import aten, lowering_of
from warpweld.trace import Step, TensorType, Trace

LEAST_BYTES = 4 << 20  # A pass over so many takes as long as a launch or two.
_LEAST_RATIO = 4  # Of a tensor's elements to those that one write changes.

_PUTS = (aten.index_put, aten._unsafe_index_put)
_SCATTERS = (aten.scatter, aten.scatter_add)


def _uses_memory(step: Step) -> bool:
    """Whether its operands and its result lie in memory, whatever is around it."""
    if step.target in (operator.getitem, aten.copy_.default, *calls.LAYOUT_QUERIES):
        return False
    return calls.is_library(step.target) or lowering_of(step.target) is None


class _Chooser:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._hints = {size: sympy.Integer(known.hint) for size, known in trace.known.items()}
        self._results = {each for each in trace.results if isinstance(each, Step)}
        self._users: dict[Step, list[Step]] = defaultdict(list)
        for step in trace.steps:
            for each in step.inputs:
                self._users[each].append(step)

    def chains(self, taken: Collection[Step]) -> Iterator[tuple[Step, Chain]]:
        seen = set(taken)
        for end in reversed(self._trace.steps):
            if end in seen or not isinstance(end.type, TensorType):
                continue
            whole = in_place.unwound(end)
            is_free = seen.isdisjoint(whole.bases)
            seen.update(whole.bases)
            if whole.writes and is_free and (chain := self._choose(end, whole)):
                yield end, chain

    def _choose(self, end: Step, whole: Chain) -> Chain | None:
        """If the tensor itself must stay as it is, the first update makes a copy that the others can write."""
        first = end
        while whole.bases[first] is not whole.origin:
            first = whole.bases[first]
        for chain in (whole, in_place.unwound(end, first)):
            if not chain.writes or not chain.is_temporary or not self._suits(chain):
                continue
            chain.maker = self._maker(chain.origin)
            passes = sum(map(self._takes_a_pass, chain.writes))
            passes += chain.maker is not None and _uses_memory(chain.maker)
            # One pass is needed in any case, unless the tensor is in memory at both ends.
            can_share = passes > 0 and in_place.follow_temporary(chain, self._trace, end)
            if can_share and (passes > 1 or self._ends_in_memory(chain)):
                return chain
        return None

    def _sizes(self, sizes: Collection[object]) -> list[float]:
        """In the traced call. NaN for one that depends on data."""
        values = (sympy.sympify(size).xreplace(self._hints) for size in sizes)
        return [int(value) if value.is_Integer else math.nan for value in values]

    def _shape(self, step: Step) -> list[float]:
        return self._sizes(type_of(step).shape)

    def _suits(self, chain: Chain) -> bool:
        """Whether the tensor is dense and large, and each write small."""
        type_, shape = type_of(chain.origin), self._shape(chain.origin)
        elements, launches = math.prod(shape), sum(not self._takes_a_pass(each) for each in chain.writes)
        if not elements * type_.dtype.itemsize >= LEAST_BYTES * max(launches, 1):
            return False
        span = 1 + sum((n - 1) * step for n, step in zip(shape, self._sizes(type_.strides), strict=True))
        return span == elements and all(
            self._written(each) * _LEAST_RATIO <= elements for each in chain.writes
        )

    def _written(self, write: Step) -> float:
        """How many elements. None count for a call, unless it must find the tensor at the start of a storage."""
        if write.target is operator.getitem:
            call = write.args[0]
            return math.inf if mutating_calls.has_fixed_offsets(call.target, call.kwargs) else 0
        if write.target in SLICED:
            return math.prod(self._shape(write.args[1]))
        shape = self._shape(write)
        if packet_of(write) in _SCATTERS:
            return math.prod(self._shape(write.args[2]))
        given = enumerate(write.args[1]) if packet_of(write) in _PUTS else [write.args[1:3]]
        indices = {axis % max(len(shape), 1): each for axis, each in given if each is not None}
        if any(type_of(each).dtype not in (torch.int32, torch.int64) for each in indices.values()):
            return math.inf
        sizes = [self._shape(each)[::-1] for each in indices.values()]
        places = (
            max(each[axis] for each in sizes if axis < len(each)) for axis in range(max(map(len, sizes)))
        )
        return math.prod(places) * math.prod(size for axis, size in enumerate(shape) if axis not in indices)

    def _takes_a_pass(self, write: Step) -> bool:
        """Out of place: to clone the tensor, or to fill a table as large. One index to a row takes neither."""
        if packet_of(write) in _SCATTERS:
            return type_of(write.args[2]).shape[write.args[1] :][:1] not in ((), (1,))
        if packet_of(write) in _PUTS:
            accumulates = write.args[3:] == (True,) or write.kwargs.get("accumulate", False)
            return accumulates and not len(write.args[1]) == len(type_of(write).shape) == 2
        return write.target is operator.getitem or packet_of(write) is aten.index_add

    def _maker(self, step: Step) -> Step | None:
        """A custom operator may keep what it returns, but ATen's do not."""
        while packet_of(step) in RESHAPES or step.target is operator.getitem:
            source = step.args[0]
            rivals = [
                user
                for user in self._users[source]
                if user.target is not operator.getitem or user.args == step.args
            ]
            if rivals != [step] or source in self._results:
                return None
            step = source
        is_aten = step.kind == "call" and getattr(step.target, "namespace", None) == "aten"
        return step if is_aten and not compat.returns_view(step.target) else None

    def _ends_in_memory(self, chain: Chain) -> bool:
        last = max(chain.versions.values())
        return any(write.target is operator.getitem for write in chain.writes) or any(
            step in self._results or any(map(_uses_memory, self._users[step]))
            for step, version in chain.versions.items()
            if version == last
        )


def find_chains(trace: Trace, of_arguments: Collection[Chain]) -> dict[Step, Chain]:
    """By the step that ends each."""
    return dict(_Chooser(trace).chains([member for chain in of_arguments for member in chain.bases]))
