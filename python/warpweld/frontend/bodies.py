"""Compiles the graphs that regions and control flow call. PyTorch still chooses the branch and runs the loop."""

from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from warpweld import compat, trace
from warpweld.compat.aot import Convention
from warpweld.frontend import effects
from warpweld.frontend.faults import Resilient
from warpweld.frontend.islands import Island, outline_islands
from warpweld.lowering.combiners import Combiner
from warpweld.options import Options


def _read(module: fx.GraphModule) -> trace.Trace:
    return trace.read(module, [None] * len(module.graph.find_nodes(op="placeholder")))


class Body(nn.Module):
    """Stands for a graph. Blocks of one kind share a graph, and so are compiled once."""

    def __init__(self, compiled: Island, has_one_result: bool, module: fx.GraphModule | None = None) -> None:
        super().__init__()
        self._compiled, self._has_one_result, self.trace = compiled, has_one_result, compiled.trace
        # PyTorch's operators look at these.
        self.graph, self.meta = (module.graph, module.meta) if module else (fx.Graph(), {})

    @staticmethod
    def of(module: fx.GraphModule, options: Options) -> "Body":
        graph = _read(module)
        compile_bodies(graph, options)
        outline_islands(graph, Convention("inference"), options)
        return Body(
            Island(graph, options), not isinstance(module.graph.output_node().args[0], list | tuple), module
        )

    @property
    def resilient(self) -> Resilient:
        return self._compiled.resilient

    def __reduce__(self) -> tuple[Any, ...]:
        return Body, (self._compiled, self._has_one_result)

    def forward(self, *operands: Any) -> Any:
        results = self._compiled(*operands)
        return results[0] if self._has_one_result else tuple(results)


def _attach_combiners(graph: trace.Trace) -> None:
    """A combiner is part of its scan's kernel, so it becomes an argument of that step."""
    holders = set()
    for step in graph.steps:
        if step.target is compat.associative_scan and not effects.is_barrier(step):
            holders.add(holder := step.args[0])
            step.args = Combiner(_read(holder.target)), *step.args[1:]
            step.inputs = tuple(each for each in step.inputs if each is not holder)
    graph.steps = [step for step in graph.steps if step not in holders]


def compile_bodies(graph: trace.Trace, options: Options) -> None:
    """One with an effect stays as it is, since only a whole graph knows how to keep their order."""
    _attach_combiners(graph)
    compiled: dict[fx.GraphModule, Body] = {}
    for step in graph.steps:
        if compat.is_control_flow(step.target) and not effects.is_barrier(step):
            for each in step.inputs:
                if isinstance(module := each.target, fx.GraphModule):
                    each.target = compiled[module] = compiled.get(module) or Body.of(module, options)


def bodies_in(graph: trace.Trace) -> Iterator[Body | Island]:
    """Each once, with those inside it."""
    for body in dict.fromkeys(step.target for step in graph.steps if isinstance(step.target, Body | Island)):
        yield body
        yield from bodies_in(body.trace)
