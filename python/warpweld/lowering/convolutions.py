"""Convolutions that are not generated (`depthwise.py`) stay with cuDNN, and get the layout that it is fast on.

Its kernels for 16-bit floats work on channels-last tensors, and it would transpose others there and back. The
kernels on either side can take up that layout for nothing. What the user sees keeps eager's strides.
"""

from typing import Any

import torch

from warpweld import _core
from warpweld.compat import is_known_empty
from warpweld.lowering.depthwise import Depthwise
from warpweld.lowering.own_operators import define, ops
from warpweld.lowering.table import Operation, Result, aten, decomposes, feeds, lowers
from warpweld.lowering.value import CORE_DTYPES, Fresh, Shape, Tensor, Value, is_float

define("channels_last(Tensor x) -> Tensor", lambda x: x.clone(memory_format=torch.channels_last))


def wants_channels_last(x: Any) -> bool:
    """Of a convolution's input, whether a Value or a fake tensor."""
    return bool(len(x.shape) == 4 and x.dtype.itemsize == 2)


def _strides(shape: Shape) -> Shape:
    batch, *spatial, channels = _core.contiguous_strides((shape[0], *shape[2:], shape[1]))
    return batch, channels, *spatial


def _is_channels_last(x: Tensor | Result) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(x.shape, x.strides, _strides(x.shape), strict=True))


def _copy(x: Value) -> Tensor:
    """One for all its users. The program's caller never gets it, so a backward pass can have it too."""
    return x.graph.channels_last.setdefault(x.node, Tensor(x, _strides(x.shape)))


def _operand(x: Tensor) -> Tensor:
    if x.node in x.graph.channels_last or not _is_channels_last(x):
        return _copy(x)
    return Tensor(x, _strides(x.shape), x.root, x.offset)


def _call(op: Operation, *arguments: Any) -> list[Value | None]:
    results = [each and Result(each.dtype, each.shape, _strides(each.shape)) for each in op.results]
    values: list[Value | None] = op.call(results, *arguments)
    for i, (value, eager) in enumerate(zip(values, op.results, strict=True)):
        if value is None or eager is None:
            continue
        if _is_channels_last(eager):
            values[i] = Fresh(value, eager.strides)
        else:
            _copy(value).lies_in(value.node)
    return values


@feeds(aten.convolution.default)
def convolution(op: Operation, x: Tensor, weight: Tensor, bias: Value | None, *settings: Any) -> Any:
    if bias is None and (depthwise := Depthwise.generated(x, weight, *settings)):
        return depthwise.result(op)
    if not wants_channels_last(x) or (_is_channels_last(x) and _is_channels_last(op.first)):
        return NotImplemented
    return _call(op, _operand(x), _operand(weight), bias, *settings)


@feeds(aten.convolution_backward.default)
def convolution_backward(op: Operation, grad: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Any:
    if not op.results[2] and (depthwise := Depthwise.generated(x, weight, *settings[1:-1])):
        gradients = depthwise.input_gradient, depthwise.weight_gradient
        return [
            *(each(grad) if op.results[i] and op.wanted[i] else None for i, each in enumerate(gradients)),
            None,
        ]
    if not wants_channels_last(x) or op.results[2] or (_is_channels_last(x) and _is_channels_last(grad)):
        return NotImplemented
    return _call(op, _operand(grad), _operand(x), _operand(weight), *settings)


@lowers(ops.channels_last)
def saved_channels_last(op: Operation, x: Value) -> Value:
    return Fresh(op.graph.wrap(_copy(x).resident()), op.first.strides)


@decomposes(aten.convolution.default)
def convolution_then_bias(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *settings: Any
) -> Any:
    """Eager adds the bias in a kernel of its own. Here it joins the next one.

    An input of no channels gives a result of none, whatever the bias's length.
    """
    if bias is None or not is_float(x.dtype) or is_known_empty(x):
        return NotImplemented
    return aten.convolution.default(x, weight, None, *settings) + bias.view(-1, *[1] * (x.ndim - 2))


@decomposes(aten.convolution_backward.default)
def convolution_backward_then_bias(grad: torch.Tensor, *arguments: Any) -> Any:
    *others, wanted = arguments
    if not wanted[2] or grad.dtype not in CORE_DTYPES or is_known_empty(grad):
        return NotImplemented
    grad_x, grad_weight, _ = aten.convolution_backward.default(grad, *others, [*wanted[:2], False])
    return grad_x, grad_weight, grad.sum([0, *range(2, grad.ndim)])
