"""Calls with effects that no tensor shows, and which no kernel may pass.

An effectful operator is a barrier among a graph's kernels. Where tracing itself loses the order, as it does for
streams, events and freed storages, the graph runs in eager PyTorch.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx

from warpweld import compat
from warpweld.compat import effects
from warpweld.frontend import calls, placement
from warpweld.options import Options
from warpweld.trace import OpaqueType, Step, Trace

_TOKEN = OpaqueType("a token that orders effects")
_ON_STREAMS = (
    "record_stream",
    torch.accelerator.set_stream,
    torch.accelerator.synchronize,
    torch.cuda.set_stream,
    torch.cuda.synchronize,
)


def _calls_in(module: torch.nn.Module) -> Iterator[fx.Node]:
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            yield from (node for node in each.graph.nodes if node.op.startswith("call"))


# Operators with effects


def _is_effectful(target: Any, args: tuple[Any, ...]) -> bool:
    """ATen's own only print or check their operands. A collective is ordered by its operands and its wait."""
    if target is effects.with_effects:
        return not effects.operator_name(args[1]).startswith("aten::")
    if not isinstance(target, compat.OpOverload) or target.namespace in ("aten", "prims"):
        return False
    is_declared = effects.is_marked_effectful(target) or not compat.has_results(target)
    return is_declared and not calls.is_collective(target)


def is_barrier(step: Step) -> bool:
    """Whether all that precedes a step must be launched before it, and all that follows after it."""
    bodies = [each.target for each in step.inputs if isinstance(each.target, torch.nn.Module)]
    return _is_effectful(step.target, step.args) or any(
        _is_effectful(node.target, node.args) for body in bodies for node in _calls_in(body)
    )


def hold_tokens(trace: Trace) -> None:
    """The tokens that chain effectful operators are traced as empty tensors, but may be None in a call."""
    for step in trace.steps:
        if step.target is effects.with_effects and isinstance(step.type, tuple):
            step.args[0].type, step.type = _TOKEN, (_TOKEN, *step.type[1:])


def reason_to_distrust(trace: Trace, written: Collection[int]) -> str | None:
    """Tracing moves every write to an argument to the graph's end."""
    barrier = next(filter(is_barrier, trace.steps), None) if written else None
    if barrier is None:
        return None
    name = barrier.args[1] if barrier.target is effects.with_effects else barrier.op
    return f"PyTorch would put its updates in place after {name}, which has an effect"


# Effects that tracing loses


def _uses_streams(node: fx.Node) -> bool:
    return (
        effects.has_stream(node)
        or node.target in _ON_STREAMS
        or effects.operator_name(node.target).startswith("streams::")
        or any(isinstance(compat.value_of(each), torch.Stream | torch.Event) for each in node.all_input_nodes)
    )


def reason_for_eager(module: torch.nn.Module) -> str | None:
    """For a graph of Dynamo's."""
    for node in _calls_in(module):
        if _uses_streams(node):
            return "it uses streams or events"
        if effects.operator_name(node.target) == "inductor::resize_storage_bytes_":
            return "it resizes a storage"
    return None


class _OnStreams(fx.Interpreter):
    """Runs each node on its stream. It frees nothing early, since another stream may still be reading."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        with (node.op.startswith("call") and effects.stream_of(node)) or nullcontext():
            return super().run_node(node)


def in_eager(module: fx.GraphModule, reason: str, options: Options) -> Callable[..., Any]:
    """For the backend. The function's own code serves best, since Dynamo's graph keeps only part of its meaning."""
    placement.announce_aten(reason, options)
    if effects.may_skip_frame():
        effects.skip_frame(reason)
    if not any(map(effects.has_stream, _calls_in(module))):
        return placement.counted(module)
    return placement.counted(lambda *args: _OnStreams(module).run(*args))
