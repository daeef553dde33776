"""A graph's random operators each ask for a seed. One launch can draw them all."""

import operator

from torch import fx

from warpweld.compat import aot
from warpweld.frontend import effects
from warpweld.lowering.own_operators import ops
from warpweld.lowering.random import seeds
from warpweld.trace import Step, Trace


def keep_seeds(joint: fx.GraphModule) -> None:
    """Even under activation checkpointing: with its seed, the backward pass draws the same numbers again."""
    for node in joint.graph.find_nodes(op="call_function", target=ops.seed.default):
        aot.mark_saved(node)


def merge_seeds(trace: Trace) -> None:
    """Not across a barrier, which may seed the generator."""
    groups: dict[tuple[object, int], list[Step]] = {}
    barriers = 0
    for step in trace.steps:
        barriers += effects.is_barrier(step)
        if step.target is ops.seed.default:
            groups.setdefault((step.args[0], barriers), []).append(step)
    for (device, _), steps in groups.items():
        types = tuple(step.type for step in steps)
        merged = Step("call", f"all_{steps[0].name}", seeds, types, (len(steps), device))
        trace.steps.insert(trace.steps.index(steps[0]), merged)
        for position, step in enumerate(steps):
            step.target, step.args, step.inputs = operator.getitem, (merged, position), (merged,)
