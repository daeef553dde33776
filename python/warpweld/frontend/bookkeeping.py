"""Tensors that ATen's operators keep for themselves: workspaces, generators' states, results not asked for.

Their fake implementations often give other sizes than the kernels do, or an empty tensor for an undefined one. So
where no generated kernel reads one, it is handed on as it comes.
"""

import operator
from collections import defaultdict

from warpweld.frontend import calls
from warpweld.lowering.table import VIEWED_VALUES, aten, lowering_of
from warpweld.trace import Step, TensorType, Trace

Source = tuple[Step, int | None]  # An argument with None, or a call with the place among its results.


def _is_atens(step: Step) -> bool:
    is_ours = lowering_of(step.target) or step.target in VIEWED_VALUES or step.target is aten.copy_.default
    return not is_ours and not calls.is_library(step.target) and not calls.is_tile_kernel(step)


def find(trace: Trace, kind: str) -> set[Source]:
    readers: dict[Step, list[Step]] = defaultdict(list)
    for step in trace.steps:
        for each in step.inputs:
            readers[each].append(step)

    found: set[Source] = set()
    read_by_kernels: set[Source] = set()
    for step in trace.steps:
        if not isinstance(step.type, TensorType):
            continue
        if step.target is operator.getitem and _is_atens(step.args[0]):
            source = step.args[0], step.args[1]
        elif step.kind == "argument" and kind == "backward":
            source = step, None
        else:
            continue
        if 0 in step.type.shape or (kind != "inference" and not step.type.dtype.is_floating_point):
            (found if all(map(_is_atens, readers[step])) else read_by_kernels).add(source)
    return found - read_by_kernels
