"""`associative_scan`, whose combiner becomes a function inside a generated scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpweld import _core, compat
from warpweld.lowering.table import Operation, Result, aten, lowering_of, lowers, prims
from warpweld.lowering.value import CORE_DTYPES, Graph, Tensor, Unsupported, Value, is_float8, math_dtype
from warpweld.trace import Step, TensorType, Trace, substitute

MOST_STATE_BYTES = 128  # As in the scheduler of scans.

# These are elementwise too, though they lack the tag.
_UNTAGGED_NAMES = """_to_copy alias detach copy scalar_tensor full full_like zeros_like ones_like fill masked_fill
    floor_divide rsub softplus softplus_backward where"""
_UNTAGGED = {prims.convert_element_type, *(getattr(aten, name) for name in _UNTAGGED_NAMES.split())}


@dataclass(frozen=True)
class Combiner:
    """Takes a slice of each scanned tensor, and then a later one of each."""

    trace: Trace

    def __call__(self, *operands: Any) -> Any:
        """For a scan that is left to ATen, which passes many slices at once. The trace may count on the shape of one."""
        count = len(self.trace.results)
        if len(operands[0]) == 0:
            return operands[:count]
        axes = [0 if i < 2 * count else None for i in range(len(operands))]
        return torch.vmap(self._run, in_dims=tuple(axes))(*operands)

    def _run(self, *operands: Any) -> Any:
        values: dict[Step, Any] = {}
        for step in self.trace.steps:
            args, kwargs = substitute((step.args, step.kwargs), Step, values.__getitem__)
            given = operands[step.target] if step.kind == "argument" else step.target
            values[step] = given(*args, **kwargs) if step.kind == "call" else given
        return substitute(self.trace.results, Step, values.__getitem__)


def _for_one_element(graph: Graph, step: Step, values: dict[Step, Value]) -> Value:
    """Each value keeps its rank, on which the promotion of its dtype depends."""
    if not isinstance(step.type, TensorType) or step.type.dtype not in CORE_DTYPES:
        raise Unsupported(f"its combiner has a value of type {step.type}")
    dtype, ones = step.type.dtype, (1,) * len(step.type.shape)
    if step.kind == "argument":
        return Tensor(graph.wrap(graph.builder.input(CORE_DTYPES[dtype], ones, ones)), ones)
    if step.kind == "constant":
        if ones:
            raise Unsupported("its combiner makes a tensor of its own")
        return graph.value(step.target.item(), dtype)
    if step.target is aten.lift_fresh_copy.default:
        return values[step.args[0]]
    lowering = lowering_of(step.target)
    if lowering is None or not (
        torch.Tag.pointwise in step.target.tags or step.target.overloadpacket in _UNTAGGED
    ):
        raise Unsupported(f"its combiner uses {step.op}")
    args, kwargs = substitute((step.args, step.kwargs), Step, values.__getitem__)
    lowered: Any = lowering(Operation(graph, [Result(dtype, ones, ones)]), *args, **kwargs)
    return Tensor(graph.value(lowered, dtype).expand(ones), ones)


def _as_function(combiner: Combiner, outer: Graph) -> _core.Graph:
    graph = Graph(outer.place, outer.matmul)
    values: dict[Step, Value] = {}
    for step in combiner.trace.steps:
        values[step] = _for_one_element(graph, step, values)
    results = [values[step] for step in combiner.trace.results]
    return graph.builder.finish([graph.builder.store(each.node, each.shape) for each in results])


@lowers(compat.associative_scan)
def associative_scan(op: Operation, combiner: Combiner, xs: Sequence[Value], captured: Any) -> list[Value]:
    if captured:
        raise Unsupported("its combiner captures a number that changes, or a tensor that it cannot carry")
    if any(is_float8(x.dtype) for x in xs):
        raise Unsupported("it scans 8-bit floats")
    if (len(xs) + 1) * max(4, *(math_dtype(x.dtype).itemsize for x in xs)) > MOST_STATE_BYTES:
        raise Unsupported(f"it scans {len(xs)} tensors at once")
    for x in xs:
        x.require_shape(op.shape)
    nodes = [x.widened().expand(op.shape).node for x in xs]
    return list(map(op.graph.wrap, op.graph.builder.scan_with(nodes, _as_function(combiner, op.graph), 0)))
