"""The negative log-likelihood, with which cross entropy ends."""

import enum

import torch

from warpweld.lowering.spikes import spike
from warpweld.lowering.table import Operation, aten, lowers
from warpweld.lowering.value import Size, Unsupported, Value, coordinates, math_dtype, where


class Reduction(enum.IntEnum):
    NONE = 0
    MEAN = 1
    SUM = 2


def _targets(
    x: Value, target: Value, weight: Value | None, ignore_index: Size
) -> tuple[int, Value, Value, Value]:
    """The axis of the classes; whether each target counts; a class that is safe to look up; and its weight."""
    if not x.dtype.is_floating_point:
        raise Unsupported("its log-probabilities are integers")
    axis = min(x.rank - 1, 1)
    target = target.to(torch.int64).reshape(x.shape[:axis] + x.shape[axis + 1 :])
    counts = target.differs(ignore_index)
    chosen = where(counts, target, 0)
    dtype = math_dtype(x.dtype)
    return (
        axis,
        counts,
        chosen,
        x.graph.value(1 if weight is None else weight.gather(chosen.shape, [chosen]), dtype),
    )


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    op: Operation, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Size
) -> list[Value]:
    axis, counts, chosen, gain = _targets(x, target, weight, ignore_index)
    index: list[Size | Value] = [*coordinates(chosen.shape)]
    index.insert(axis, chosen)
    losses = where(counts, -x.gather(chosen.shape, index).widened() * gain, 0)
    if reduction == Reduction.NONE and x.rank > 1:
        return [losses, op.rounded(0)]
    total, total_weight = (
        each.sum(range(each.rank), keep=False) for each in (losses, where(counts, gain, 0))
    )
    return [total / total_weight if reduction == Reduction.MEAN else total, total_weight]


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    op: Operation, grad: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Size,
    total_weight: Value,
) -> Value:  # fmt: skip
    """A comparison with the target, which fuses, where eager scatters into zeros."""
    axis, counts, chosen, gain = _targets(x, target, weight, ignore_index)
    slope = op.rounded(grad / total_weight) if reduction == Reduction.MEAN else grad
    slope = op.rounded(where(counts, -slope.widened() * gain, 0)).unsqueeze([axis])
    return spike(x.shape, axis, chosen.unsqueeze([axis]), slope, 0)
