"""The common activations and their gradients. PyTorch's decompositions cover the rest, but trace slowly."""

import math

import torch

from warpweld._core import ScalarOp
from warpweld.lowering.table import Operation, aten, formula, lowers_cheaply
from warpweld.lowering.value import Operand, Value, apply, fma, where

_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@lowers_cheaply(aten.relu)
def relu(op: Operation, x: Value) -> Value:
    return x.at_least(0)


@lowers_cheaply(aten.threshold_backward)
def threshold_backward(op: Operation, grad: Value, x: Value, threshold: Operand) -> Value:
    return where(op.rounded(x) <= op.checked(threshold), 0, op.rounded(grad))


@formula(aten.hardtanh)
def hardtanh(x: Value, min_val: Operand = -1, max_val: Operand = 1) -> Value:
    return x.at_least(min_val).at_most(max_val)


@formula(aten.leaky_relu)
def leaky_relu(x: Value, negative_slope: Operand = 0.01) -> Value:
    return where(x > 0, x, x * negative_slope)


@formula(aten.elu)
def elu(x: Value, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1) -> Value:
    factor = x.graph.value(alpha, x.dtype) * scale
    return where(x > 0, x * scale, apply(ScalarOp.expm1, x * input_scale) * factor)


@formula(aten.sigmoid)
def sigmoid(x: Value) -> Value:
    return (1 + (-x).exp()).reciprocal()


# Eager computes these two in the tensors' own dtype, and so rounds 16-bit floats after each step.


@lowers_cheaply(aten.sigmoid_backward)
def sigmoid_backward(op: Operation, grad: Value, y: Value) -> Value:
    return op.rounded(grad) * (1 - op.rounded(y)) * op.rounded(y)


@lowers_cheaply(aten.tanh_backward)
def tanh_backward(op: Operation, grad: Value, y: Value) -> Value:
    y = op.rounded(y)
    return op.rounded(grad) * (1 - y * y if op.dtype.itemsize == 2 else fma(-y, y, op.rounded(1)))


@formula(aten.silu)
def silu(x: Value) -> Value:
    return x / (1 + (-x).exp())


@formula(aten.silu_backward)
def silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * fma(x, 1 - gate, x.graph.value(1, x.dtype))


def _gelu_gate(x: Value, approximate: str) -> Value:
    """Twice the normal distribution's function at x."""
    if approximate == "tanh":
        return 1 + (_GELU_SCALE * fma(_GELU_CUBIC, x * x * x, x)).tanh()
    return 1 + apply(ScalarOp.erf, x * math.sqrt(0.5))


@lowers_cheaply(aten.gelu)
def gelu(op: Operation, x: Value, approximate: str = "none") -> Value:
    x = op.precise(x)
    if approximate == "none" and op.dtype == torch.bfloat16:
        return apply(ScalarOp.fast_gelu, x)
    return x * 0.5 * _gelu_gate(x, approximate)


@lowers_cheaply(aten.gelu_backward)
def gelu_backward(op: Operation, grad: Value, x: Value, approximate: str = "none") -> Value:
    grad, x = op.precise(grad), op.precise(x)
    if approximate == "none" and op.dtype.itemsize == 2:
        return grad * apply(ScalarOp.fast_gelu_slope, x)
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        inner_slope = fma(x * x, 1.5 * _GELU_CUBIC * _GELU_SCALE, x.graph.value(0.5 * _GELU_SCALE, x.dtype))
        density = gate * (2 - gate) * inner_slope
    else:
        density = (-0.5 * x * x).exp() * (0.5 * _GELU_SCALE)
    return grad * fma(x, density, 0.5 * gate)
