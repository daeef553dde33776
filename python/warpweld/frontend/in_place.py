"""Finds the writes to parts of an argument that can go straight into its memory.

Tracing turns each into a new tensor, puts that back into the views that it was made through, and ends with one `copy_`
of the whole. If nothing reads a version of the argument once the next exists, they can all be the same memory.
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
from warpweld.trace import Step, TensorType, Trace, substitute

_INDEXED = {
    aten.index_put, aten._unsafe_index_put, aten.index_copy, aten.index_add, aten.index_fill, aten.scatter, aten.scatter_add
}  # fmt: skip
SLICED = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}
_RESHAPES = {aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias}
_BY_STORAGE = {aten.as_strided, aten.as_strided_scatter}


class NotInPlace(Exception):
    """A chain that has this operator cannot be lowered after all."""

    def __init__(self, step: Step) -> None:
        self.target = step.target


@dataclass(eq=False)
class Chain:
    """The steps that lead from an argument to its new contents."""

    argument: Step
    bases: dict[Step, Step] = field(default_factory=dict)  # Each member has the memory of its base.
    writes: list[Step] = field(
        default_factory=list
    )  # The members that change it. The others only put a part back.
    places: dict[Step, TensorType] = field(
        default_factory=dict
    )  # Of members and views, from the argument's start.
    aliases: set[Step] = field(default_factory=set)
    dependents: set[Step] = field(default_factory=set)  # All that is computed from those.


def _packet(step: Step) -> Any:
    return getattr(step.target, "overloadpacket", None)


def _is_view(step: Step) -> bool:
    """One with a single result, which needs no call of ATen's."""
    is_lowered = (
        isinstance(step.type, TensorType) and lowering_of(step.target) and _packet(step) not in _BY_STORAGE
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
    if {_packet(outer), _packet(inner)} <= _RESHAPES:
        return bool(_type(outer).shape == _type(inner.args[0]).shape)
    if outer.target is aten.permute.default is inner.target:
        rank = len(outer.args[1])
        return [inner.args[1][axis] % rank for axis in outer.args[1]] == list(range(rank))
    return (
        outer.target is inner.target
        and _packet(outer) in (aten.t, aten.transpose)
        and outer.args[1:] == inner.args[1:]
    )


def _type(step: Step) -> TensorType:
    assert isinstance(step.type, TensorType)
    return step.type


def _written_by_call(step: Step) -> Step | None:
    """The operand whose new contents this is, if it is a result of a custom operator or a Triton kernel."""
    if step.target is not operator.getitem:
        return None
    call, item = step.args
    return mutating_calls.written_operands(call.target, call.kwargs, call.type).get(item)


def _unwind(step: Step, chain: Chain) -> Step:
    """Goes back to the tensor that `step` is an update of, and adds the way to the chain."""
    while True:
        inner = Chain(chain.argument)
        if step.target in SLICED:
            base, part, *where = step.args
            view = _unwind(part, inner)
            is_put_back = (
                view.target is SLICED[step.target]
                and list(view.args[1:]) == where
                and _are_same(view.args[0], base)
            )
        elif _is_view(step):
            view = _unwind(step.args[0], inner)
            if not (is_put_back := bool(inner.writes) and _undoes(step, view)):
                return step
            base = view.args[0]
        elif base := step.args[0] if _packet(step) in _INDEXED else _written_by_call(step):
            is_put_back = False
        else:
            return step
        chain.bases |= (inner.bases if is_put_back else {}) | {step: base}
        chain.writes += inner.writes if is_put_back else [step]
        step = base


def writer_of(write: Step) -> Step:
    """The step at which memory changes."""
    return write.args[0] if write.target is operator.getitem else write


def _reads(step: Step, chain: Chain) -> Sequence[Step]:
    """The operands whose contents count."""
    if step.target is aten.copy_.default:
        return step.args[1:2]
    only_renames = _is_view(step) or (step in chain.bases and step not in chain.writes)
    return () if only_renames else step.inputs


def _locate(step: Step, chain: Chain) -> None:
    """A member may be traced with another layout than that of its memory. Its views then have no known place."""
    if step in chain.bases:
        if place := chain.places.get(chain.bases[step]):
            chain.places[step] = place
    elif (place := chain.places.get(source := step.args[0])) and place.strides == _type(source).strides:
        chain.places[step] = dataclasses.replace(
            _type(step), offset=place.offset + _type(step).offset - _type(source).offset
        )


def _can_share_memory(chain: Chain, trace: Trace, visible: int) -> bool:
    """Also fills in the rest of the chain. The results after the first `visible` are saved for the backward pass."""
    writers = {writer_of(write) for write in chain.writes}
    versions, latest = {chain.argument: 0}, 0
    chain.places[chain.argument] = dataclasses.replace(_type(chain.argument), offset=0)
    for step in trace.steps:
        if step.kind != "call" or step.target in calls.LAYOUT_QUERIES:
            continue
        used = [each for each in step.inputs if each in versions]
        if any(versions.get(each, latest) != latest for each in _reads(step, chain)):
            return False
        latest += step in writers
        if step in chain.bases or (_is_view(step) and step.args[0] in versions):
            versions[step] = latest if step in chain.writes else max(versions[each] for each in used)
            _locate(step, chain)
        elif used and (compat.returns_view(step.target) or calls.is_collective(step.target)):
            return False  # It would go on to use the memory.
        elif used or not chain.dependents.isdisjoint(step.inputs):
            chain.dependents.add(step)
    chain.aliases = set(versions)
    returned: list[Step] = []
    substitute(trace.results[:visible], Step, returned.append)
    is_saved = any(isinstance(each, Step) and each in versions for each in trace.results[visible:])
    is_stale = any(versions.get(each, latest) != latest for each in returned)
    is_lost = any(_packet(each) in _BY_STORAGE for each in chain.dependents)
    return not (is_saved or is_stale or is_lost) and chain.places.keys() >= chain.bases.keys()


def find_chains(trace: Trace, convention: aot.Convention) -> dict[Step, Chain]:
    """By the `copy_` that ends each."""
    visible = convention.visible if convention.kind == "forward" else len(trace.results)
    chains = {}
    for step in trace.steps:
        if step.target is aten.copy_.default and isinstance(step.args[0].type, TensorType):
            chain = Chain(step.args[0])
            if (
                _unwind(step.args[1], chain) is chain.argument
                and chain.writes
                and _can_share_memory(chain, trace, visible)
            ):
                chains[step] = chain
    return chains
