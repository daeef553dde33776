"""Finds the writes to parts of a tensor that can go straight into its memory.

Tracing turns each into a new tensor, puts that back into the views that it was made through, and for an argument ends with
one `copy_` of the whole. If nothing reads a version of the tensor once the next exists, they can all be the same memory.
"""

import dataclasses
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from warpweld import compat
from warpweld.compat import aot, mutating_calls
from warpweld.frontend import calls
from warpweld.lowering.table import aten, lowering_of
from warpweld.trace import Step, TensorType, Trace

_INDEXED = {
    aten.index_put, aten._unsafe_index_put, aten.index_copy, aten.index_add, aten.index_fill, aten.scatter, aten.scatter_add
}  # fmt: skip
SLICED = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
RESHAPES = {aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias}
_BY_STORAGE = {aten.as_strided, aten.as_strided_scatter}


class NotInPlace(Exception):
    """A chain that has this operator cannot be lowered after all."""

    def __init__(self, step: Step) -> None:
        self.step = step


@dataclass(eq=False)
class Chain:
    """The steps that lead from a tensor to its new contents."""

    origin: Step
    # Each member has the memory of its base. Those that are no writes only put a part back where it already is.
    bases: dict[Step, Step] = field(default_factory=dict)
    writes: list[Step] = field(default_factory=list)

    # The origin, the members and all their views. Each has a version, which counts the writes before it.
    versions: dict[Step, int] = field(default_factory=dict)
    places: dict[Step, TensorType] = field(default_factory=dict)  # From the origin's start.
    dependents: set[Step] = field(default_factory=set)  # All that is computed from them.

    # Of a temporary: the step whose result it is, but for reshapes, if nothing else has that memory.
    maker: Step | None = None

    @property
    def is_temporary(self) -> bool:
        return self.origin.kind == "call"


def packet_of(step: Step) -> Any:
    return getattr(step.target, "overloadpacket", None)


def _is_view(step: Step) -> bool:
    """One with a single result, which needs no call of ATen's."""
    is_lowered = (
        isinstance(step.type, TensorType) and lowering_of(step.target) and packet_of(step) not in _BY_STORAGE
    )
    return step.kind == "call" and compat.returns_view(step.target) and bool(is_lowered)


def _are_same(a: Step, b: Step) -> bool:
    """Tracing makes a view anew each time that it needs it."""
    return a is b or (
        _is_view(a)
        and (a.target, a.args[1:], a.kwargs) == (b.target, b.args[1:], b.kwargs)
        and _are_same(a.args[0], b.args[0])
    )


def _undoes(outer: Step, inner: Step) -> bool:
    """Whether the view `outer` turns a tensor like the view `inner` back into one like its source."""
    if not _is_view(inner):
        return False
    if {packet_of(outer), packet_of(inner)} <= RESHAPES:
        return bool(type_of(outer).shape == type_of(inner.args[0]).shape)
    if outer.target is aten.permute.default is inner.target:
        rank = len(outer.args[1])
        return [inner.args[1][axis] % rank for axis in outer.args[1]] == list(range(rank))
    return (
        outer.target is inner.target
        and packet_of(outer) in (aten.t, aten.transpose)
        and outer.args[1:] == inner.args[1:]
    )


def type_of(step: Step) -> TensorType:
    assert isinstance(step.type, TensorType)
    return step.type


def _written_by_call(step: Step) -> Step | None:
    """The operand whose new contents this is, if it is a result of a custom operator or a Triton kernel."""
    if step.target is not operator.getitem:
        return None
    call, item = step.args
    return mutating_calls.written_operands(call.target, call.kwargs, call.type).get(item)


def _put_back(step: Step, inner: Chain) -> Step | None:
    """The tensor into which the step returns a view of it, if it does. `inner` gets the updates of that view."""
    if step.target in SLICED:
        base, part, *where = step.args
        view = _unwind(part, inner)
        is_that_part = view.target is SLICED[step.target] and list(view.args[1:]) == where
        return base if is_that_part and _are_same(view.args[0], base) else None
    if _is_view(step):
        view = _unwind(step.args[0], inner)
        return view.args[0] if inner.writes and _undoes(step, view) else None
    return None


def written_by(step: Step) -> Step | None:
    """The tensor of which the step is a copy with some elements changed, if it is."""
    return step.args[0] if step.target in SLICED or packet_of(step) in _INDEXED else _written_by_call(step)


def _unwind(step: Step, chain: Chain) -> Step:
    """Goes back to the tensor that `step` is an update of, and adds the way to the chain."""
    while step is not chain.origin:
        inner = Chain(chain.origin)
        if base := _put_back(step, inner):
            chain.bases |= inner.bases
            chain.writes += inner.writes
        elif base := written_by(step):
            chain.writes.append(step)
        else:
            break
        chain.bases[step], step = base, base
    return step


def writer_of(write: Step) -> Step:
    """The step at which memory changes."""
    return write.args[0] if write.target is operator.getitem else write


def _reads(step: Step, chain: Chain) -> Sequence[Step]:
    """The operands whose contents count."""
    if step.target is aten.copy_.default:
        return step.args[1:2]
    only_renames = _is_view(step) or (step in chain.bases and step not in chain.writes)
    return () if only_renames or step.target in calls.LAYOUT_QUERIES else step.inputs


def _locate(step: Step, chain: Chain) -> None:
    """A member may be traced with another layout than that of its memory. Its views then have no known place."""
    if step in chain.bases:
        if place := chain.places.get(chain.bases[step]):
            chain.places[step] = place
    elif (place := chain.places.get(source := step.args[0])) and place.strides == type_of(source).strides:
        chain.places[step] = dataclasses.replace(
            type_of(step), offset=place.offset + type_of(step).offset - type_of(source).offset
        )


def _follow(chain: Chain, trace: Trace) -> None:
    """Finds the versions, places and dependents."""
    writers, count = {writer_of(write) for write in chain.writes}, 0
    chain.versions[chain.origin] = 0
    chain.places[chain.origin] = dataclasses.replace(type_of(chain.origin), offset=0)
    for step in trace.steps:
        count += step in writers
        used = [chain.versions[each] for each in step.inputs if each in chain.versions]
        if step in chain.bases or (_is_view(step) and step.args[0] in chain.versions):
            chain.versions[step] = count if step in chain.writes else max(used)
            _locate(step, chain)
        elif (
            used or not chain.dependents.isdisjoint(step.inputs)
        ) and step.target not in calls.LAYOUT_QUERIES:
            chain.dependents.add(step)


def _reads_only_latest(chain: Chain, trace: Trace) -> bool:
    writers, count = {writer_of(write) for write in chain.writes}, 0
    for step in trace.steps:
        if any(chain.versions.get(each, count) != count for each in _reads(step, chain)):
            return False
        count += step in writers
    return all(chain.versions.get(each, count) == count for each in trace.results if isinstance(each, Step))


def _outlives_its_version(step: Step, chain: Chain) -> bool:
    """Whether this dependent goes on to use the memory, or addresses it as traced."""
    keeps_operand = compat.returns_view(step.target) or calls.is_collective(step.target)
    return packet_of(step) in _BY_STORAGE or (
        keeps_operand and not chain.versions.keys().isdisjoint(step.inputs)
    )


def _can_share_memory(chain: Chain, trace: Trace, saved: Sequence[Any]) -> bool:
    return (
        chain.places.keys() >= chain.bases.keys()
        and _reads_only_latest(chain, trace)
        and not any(each in chain.versions for each in saved if isinstance(each, Step))
        and not any(_outlives_its_version(each, chain) for each in chain.dependents)
    )


def _returns_apart(chain: Chain, trace: Trace, end: Step | None) -> bool:
    """Whether a result is a tensor of its own in eager, and would have the memory of `end` or of the argument."""
    return any(each in chain.bases and each is not end for each in trace.results if isinstance(each, Step))


def unwound(end: Step, origin: Step | None = None) -> Chain:
    """The updates that lead to `end`, from `origin` or else from as far back as they go."""
    chain = Chain(origin or Step("constant", "", None, None))
    chain.origin = _unwind(end, chain)
    return chain


def follow_temporary(chain: Chain, trace: Trace, end: Step) -> bool:
    """Completes the chain, and says whether it can be one memory."""
    _follow(chain, trace)
    return _can_share_memory(chain, trace, saved=()) and not _returns_apart(chain, trace, end)


def find_chains(trace: Trace, convention: aot.Convention) -> dict[Step, Chain]:
    """Those of arguments, by the `copy_` that ends each."""
    saved = trace.results[convention.visible :] if convention.kind == "forward" else ()
    chains = {}
    for end in (step for step in trace.steps if step.target is aten.copy_.default):
        chain = Chain(end.args[0])
        if _unwind(end.args[1], chain) is chain.origin and chain.writes:
            _follow(chain, trace)
            if _can_share_memory(chain, trace, saved) and not _returns_apart(chain, trace, None):
                chains[end] = chain
    return chains
