"""The part of a translation that follows the chains of `in_place` through their tensors' memory."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from warpweld.compat import mutating_calls
from warpweld.errors import UserError
from warpweld.frontend.in_place import SLICED, Chain, NotInPlace, writer_of
from warpweld.lowering import views
from warpweld.lowering.overwrites import Overwritten, Target, overwrite, stored
from warpweld.lowering.table import Operation, aten, lowering_of
from warpweld.lowering.value import Tensor, Unsupported, coordinates
from warpweld.trace import Step, TensorType, substitute

if TYPE_CHECKING:
    from warpweld.frontend.translate import Translator


class Overwriter:
    def __init__(self, translator: Translator, chains: Collection[Chain]) -> None:
        self._translator, self._chains = translator, chains
        self._places = {step: place for place, step in enumerate(translator.trace.steps)}
        self._memories: dict[Chain, int] = {}  # The node of each one's latest contents.
        self.chain_of = {member: chain for chain in chains for member in chain.bases}
        self._temporaries = {chain.origin: chain for chain in chains if chain.is_temporary}
        # Each with the members that are its results.
        self.writing_calls: dict[Step, list[Step]] = defaultdict(list)
        for member in self.chain_of:
            if member.target is operator.getitem:
                self.writing_calls[writer_of(member)].append(member)

    def adopt(self, step: Step, bound: Any) -> Any:
        """Gives a temporary that will be written a memory that nothing else has."""
        chain = self._temporaries.get(step)
        if chain is None or not isinstance(bound, Tensor):
            return bound
        if chain.maker is not None and chain.maker not in self.chain_of and bound.root.memory is not None:
            return bound
        assert isinstance(step.type, TensorType)
        memory = bound.graph.builder.store(bound.node, bound.strides)
        return self._translator.root(bound.graph.wrap(memory), step.type, bound.strides, memory)

    def translate(self, member: Step) -> Tensor:
        translator, chain = self._translator, self.chain_of[member]
        assert isinstance(member.type, TensorType)
        try:
            if member in chain.writes and member.target is not operator.getitem:
                translator.store_tensors(chain.dependents, self._places[member] + 1)
                self._memories[chain] = self._write(member, chain).node
            found, strides = self._locate(member, chain), translator.as_result(member.type).strides
        except (Unsupported, UserError, OverflowError):
            raise NotInPlace(member) from None
        return translator.root(
            found, member.type, strides, memory=found.node if found.strides == strides else None
        )

    def prepare_call(self, step: Step) -> dict[str, Any] | None:
        """Its keyword arguments, if it is a call that is given a chain's memory to write."""
        if step not in self.writing_calls:
            return None
        members = self.writing_calls[step]
        for member in members:
            chain = self.chain_of[member]
            base = chain.bases[member]
            if not isinstance(base.type, TensorType) or base.type.strides != chain.places[base].strides:
                raise NotInPlace(member)  # It would be given a copy.
            self._translator.store_tensors(chain.dependents, self._places[step])
        return mutating_calls.without_clones(
            step.target, step.kwargs, step.type, [each.args[1] for each in members]
        )

    def check_views(self) -> None:
        """One that was left to ATen, or is out of the kernels' reach, does not follow the writes."""
        for chain in self._chains:
            for alias in chain.versions:
                bound = self._translator.binding(alias)
                if not isinstance(bound, Tensor) or bound.root in self._translator.exposed:
                    raise NotInPlace(chain.writes[0])

    def _locate(self, member: Step, chain: Chain) -> Target:
        translator, place = self._translator, chain.places[member]
        memory = (
            self._memories[chain] if chain in self._memories else translator.operand(chain.origin).resident()
        )
        layout = translator.as_result(place)
        node = translator.graph.builder.window(
            memory, layout.shape, layout.strides, translator.sizes.convert(place.offset)
        )
        target = Target(translator.graph.wrap(node), layout.strides)
        target.lies_in(node)
        return target

    def _write(self, step: Step, chain: Chain) -> Overwritten:
        def operand(each: Step) -> Any:
            bound = self._translator.operand(each)
            reads_target = each in chain.versions or each in chain.dependents
            return stored(bound) if reads_target and isinstance(bound, Tensor) else bound

        target = self._locate(step, chain)
        args, kwargs = substitute((step.args[1:], step.kwargs), Step, operand)
        if step.target in SLICED:
            part = views.assigned_part(
                target, *args, selects=step.target is aten.select_scatter.default, **kwargs
            )
            return overwrite(
                part, coordinates(part.shape), target.graph.value(args[0], part.dtype).expand(part.shape)
            )
        if lowering := lowering_of(step.target):
            operation = Operation(target.graph, [self._translator.as_result(step.type)])
            if isinstance(result := lowering(operation, target, *args, **kwargs), Overwritten):
                return result
        raise NotInPlace(step)
