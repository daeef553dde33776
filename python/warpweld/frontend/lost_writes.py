"""PyTorch turns each write into a new value. For two kinds of view, the graph that it makes is wrong."""

from collections.abc import Collection

from warpweld import compat
from warpweld.compat import mutating_calls
from warpweld.frontend.in_place import written_by
from warpweld.lowering.table import aten
from warpweld.trace import Step, TensorType, Trace

_BY_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default)


def updated_then_strided(trace: Trace, written: Collection[int]) -> set[Step]:
    """The arguments whose new value `as_strided` addresses. That value starts its storage and has no gaps."""
    found = set()
    for step in trace.steps:
        if step.target not in _BY_STORAGE:
            continue
        source, is_new = step.args[0], False
        while source.kind == "call" and source.args and isinstance(source.args[0], Step):
            source, is_new = source.args[0], is_new or not compat.returns_view(source.target)
        if is_new and source.kind == "argument" and source.target in written:
            found.add(source)
    return found


def viewed_by_custom_operators(trace: Trace) -> set[Step]:
    """The arguments of which one writes a view. Tracing may fix where in the storage that view starts."""
    found = set()
    for step in trace.steps:
        if mutating_calls.has_fixed_offsets(step.target, step.kwargs):
            for base in mutating_calls.written_operands(step.target, step.kwargs, step.type).values():
                while earlier := written_by(base):
                    base = earlier
                found.add(base)
    return {step for step in found if step.kind == "argument"}


def _has_gaps(type_: TensorType) -> bool:
    pending = {stride: size for size, stride in zip(type_.shape, type_.strides, strict=True) if size != 1}
    reach = 1
    while reach in pending:
        reach *= pending.pop(reach)
    return bool(pending)


def _leaves_out_elements(step: Step) -> bool:
    windows, shape, dim, size, stride = step.args
    if not all(isinstance(each, int) for each in (*shape, size, stride)):
        return True
    return bool(shape) and windows.type.shape[dim % len(shape)] * size < shape[dim]


def reason_to_distrust(trace: Trace, written: Collection[int]) -> str | None:
    """For a forward pass, in which a gradient's operator can only be the way back from a view."""
    for step in trace.steps:
        if step.target is aten.unfold_backward.default and _leaves_out_elements(step):
            return "PyTorch traces a write through `unfold` as if it zeroed the other elements"
    for argument in updated_then_strided(trace, written):
        if isinstance(argument.type, TensorType) and _has_gaps(argument.type):
            return "PyTorch traces `as_strided` of an updated argument as if that had no gaps"
    return None
