"""Attention with any elementwise change to its scores, as a differentiable function that is only ever traced."""

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from warpweld import _core, compat
from warpweld.attention import in_aten
from warpweld.attention.in_aten import DROPOUT_STEPS, Settings
from warpweld.attention.operators import memory_order
from warpweld.lowering.own_operators import ops
from warpweld.lowering.products import is_for_tensor_cores
from warpweld.lowering.value import CORE_DTYPES
from warpweld.runtime import runtime
from warpweld.trace import TensorType

# The name of the device that the graph being traced is for, if it is not where its tensors are.
planned_device: ContextVar[str | None] = ContextVar("planned_device", default=None)
generates_all = ContextVar("generates_all", default=False)  # Even where ATen's kernels may be faster.

# Of queries and of keys. In float32, ATen is as fast on fewer, and without TF32 on heads over 64.
# There the lead in training is also too small to pay for loading a mask.
_SHORTEST_IN_TF32, _SHORTEST_IN_FLOAT32, _LARGEST_IN_FLOAT32 = 128, 1024, 64


@dataclass(frozen=True)
class Blocks:
    """FlexAttention's lists: counts and indices of masked blocks and, optionally, the same of whole ones."""

    queries: int = 0
    keys: int = 0
    lists: Sequence[Tensor] = ()
    transposed_lists: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Variant:
    """Both functions take the products of queries and keys, in float32, and then `captures`."""

    change: Callable[..., Tensor]
    captures: Sequence[Any] = ()
    mask: Callable[..., Tensor] | None = None
    dropout: float = 0
    blocks: Blocks = Blocks()
    is_formula: bool = False
    blind_is_nan: bool = False
    # Whether eager's backward pass does without the result, so that it may be updated.
    is_writable: bool = False

    def settings(self) -> list[int]:
        dropped = min(max(round(self.dropout * DROPOUT_STEPS), 1), DROPOUT_STEPS - 1) if self.dropout else 0
        flags = self.is_formula, self.blind_is_nan, torch.are_deterministic_algorithms_enabled()
        return list(Settings(dropped, self.blocks.queries, self.blocks.keys, *map(int, flags)))


def is_trained(*operands: Any) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in operands)


def _refusal(
    device: torch.device, dtype: torch.dtype, head_size: int, value_size: int, trains: bool
) -> str | None:
    if dtype not in CORE_DTYPES:
        return f"attention is not fused in {dtype}"
    target = planned_device.get() or (device.index if device.type == "cuda" else "sm_90")
    return _core.attention_refusal(runtime(), target, CORE_DTYPES[dtype], head_size, value_size, trains)


def are_plain(*values: Any) -> bool:
    """Whether kernels can read these tensors and numbers. It is safe to ask about the sizes of those that they can."""

    def is_plain(x: Any) -> bool:
        if not isinstance(x, Tensor):
            return not compat.depends_on_data(x)
        if compat.is_transformed(x) or x.is_nested or x.layout != torch.strided or x.dtype not in CORE_DTYPES:
            return False
        return not any(map(compat.depends_on_data, (*x.shape, *x.stride())))

    return all(map(is_plain, values))


def _pays_in_float32(length: int, size: int, trains_with_mask: bool) -> bool:
    if generates_all.get():
        return True
    if is_for_tensor_cores(torch.float32):
        return length >= _SHORTEST_IN_TF32
    return length >= _SHORTEST_IN_FLOAT32 and size <= _LARGEST_IN_FLOAT32 and not trains_with_mask


def _is_wanted_in_float32(q: Tensor, k: Tensor, v: Tensor, trains_with_mask: bool) -> bool:
    """Either answer is right for any size, so this leaves no guard."""
    queries, keys, *sizes = (
        compat.hint_of(each, default=0) for each in (q.shape[-2], *k.shape[-2:], v.shape[-1])
    )
    return q.dtype == k.dtype == v.dtype == torch.float32 and _pays_in_float32(
        min(queries, keys), max(sizes), trains_with_mask
    )


def can_fuse(
    q: Tensor, k: Tensor, v: Tensor, captures: Sequence[Any], dtype: torch.dtype, trains: bool
) -> bool:
    """Whether there are kernels for these operands, once they are cast to `dtype`. Fixes the sizes of heads."""
    if dtype.itemsize not in (2, 4) or not are_plain(q, k, v, *captures):
        return False
    if any(x.ndim < 2 or x.numel() == 0 for x in (q, k, v)):
        return False
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        return False
    has_mask = any(isinstance(x, Tensor) and not any(x is y for y in (q, k, v)) for x in captures)
    if dtype.itemsize == 4 and not _is_wanted_in_float32(q, k, v, trains and has_mask):
        return False
    return _refusal(q.device, dtype, int(q.shape[-1]), int(v.shape[-1]), trains) is None


def excuse(q: TensorType, v: TensorType, otherwise: str) -> str:
    """Why attention was left to ATen, as far as the types of its operands tell."""
    head_size, value_size = (size if isinstance(size, int) else 1 for size in (q.shape[-1], v.shape[-1]))
    reasons = (_refusal(q.device, q.dtype, head_size, value_size, trains) for trains in (False, True))
    length = min(x.shape[-2] if isinstance(x.shape[-2], int) else 0 for x in (q, v))
    if q.dtype == torch.float32 and not _pays_in_float32(length, max(head_size, value_size), True):
        otherwise = (
            "ATen may be as fast in float32, so it is fused only if the option 'matmul' is 'generated'"
        )
    return next(filter(None, reasons), otherwise)


def _problem(variant: Variant, products: Tensor, captures: Sequence[Any]) -> tuple[Tensor, Tensor | None]:
    score = variant.change(products, *captures).float().expand(products.shape)
    return score, variant.mask(products.detach(), *captures).expand(products.shape) if variant.mask else None


def _forward(
    variant: Variant,
    order: Sequence[int],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seed: Tensor | None,
    *captures: Any,
) -> Any:
    """The result, the log-sum-exp, and the two numbers whose sum that is."""
    problem = _problem(variant, ops.products(q, k), captures)
    out, parts = ops.attention(q, k, v, *problem, seed, variant.settings(), variant.blocks.lists, order)
    return out, parts[..., 0] + parts[..., 1], parts


def _capture_gradients(
    variant: Variant, q: Tensor, k: Tensor, captures: Sequence[Any], wanted: Sequence[bool], of_scores: Tensor
) -> list[Any]:
    """The products are computed for real here, and dropped again unless a gradient depends on them."""
    products = in_aten.products(q, k)
    with torch.enable_grad():
        leaves = [
            x.detach().requires_grad_() if is_wanted else x
            for x, is_wanted in zip(captures, wanted, strict=True)
        ]
        score, visible = _problem(variant, products, leaves)
        score = score if visible is None else torch.where(visible, score, -math.inf)
    chosen = [x for x, is_wanted in zip(leaves, wanted, strict=True) if is_wanted]
    gradients = iter(
        torch.autograd.grad(score, chosen, of_scores.float(), allow_unused=True)
        if score.requires_grad
        else ()
    )
    return [next(gradients, None) if is_wanted else None for is_wanted in wanted]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, variant: Variant, order: Sequence[int], *operands: Any) -> Any:
        out, log_sum_exp, parts = _forward(variant, order, *operands)
        ctx.variant, ctx.numbers = variant, [None if isinstance(x, Tensor) else x for x in operands]
        ctx.save_for_backward(out, parts, *(x if isinstance(x, Tensor) else None for x in operands))
        ctx.set_materialize_grads(False)
        return out, log_sum_exp

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, of_log_sum_exp: Tensor | None) -> Any:
        variant = ctx.variant
        tensors: list[Any] = [x if x is None else x.detach() for x in ctx.saved_tensors]
        out, log_sum_exp, *saved = tensors
        q, k, v, seed, *captures = (
            number if x is None else x for x, number in zip(saved, ctx.numbers, strict=True)
        )
        gradient = torch.zeros_like(out) if gradient is None else gradient

        # As they depend on the gradient, the scores belong to the backward pass, and no part of them is saved.
        products = ops.products(q, k, gradient)
        with torch.enable_grad():
            score, visible = _problem(variant, products.requires_grad_(), captures)
        ones = torch.ones_like(products)
        slope = (
            torch.autograd.grad(score, products, ones)[0] if score.requires_grad else torch.zeros_like(ones)
        )
        *of_operands, of_scores = ops.attention_backward(
            q, k, v, score.detach(), visible, seed, variant.settings(),
            variant.blocks.lists, variant.blocks.transposed_lists,
            slope, out, log_sum_exp, gradient, of_log_sum_exp,
        )  # fmt: skip

        wanted = ctx.needs_input_grad[-len(captures) :] if captures else ()
        of_captures = (
            _capture_gradients(variant, q, k, captures, wanted, of_scores)
            if any(wanted)
            else [None] * len(captures)
        )
        return None, None, *of_operands, None, *of_captures


def attend(q: Tensor, k: Tensor, v: Tensor, variant: Variant, order: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Takes [batch, head, position, size]. Returns the result, laid out in `order`, and the log-sum-exp."""
    seed = ops.seed(q.device) if variant.dropout else None
    if not is_trained(q, k, v, *variant.captures):
        with torch.no_grad():
            return _forward(variant, order, q, k, v, seed, *variant.captures)[:2]  # type: ignore[no-any-return]
    # The program may go on to change a mask, which eager would not have saved. Copies cost nothing here.
    captures = [x.clone() if isinstance(x, Tensor) else x for x in variant.captures]
    out, log_sum_exp = _Attention.apply(variant, order, q, k, v, seed, *captures)
    return out.clone() if variant.is_writable else out, log_sum_exp  # See `drop_copies_of_results`.


def drop_copies_of_results(joint: fx.Graph) -> None:
    """A traced graph updates nothing in place. So the saved result needs a copy only if the caller gets it."""
    for attention in joint.find_nodes(op="call_function", target=ops.attention.default):
        for copy in [user for result in attention.users for user in result.users]:
            if copy.target is torch.ops.aten.clone.default and not copy.kwargs and not _is_returned(copy):
                copy.replace_all_uses_with(copy.all_input_nodes[0])
                joint.erase_node(copy)


def _is_returned(node: fx.Node) -> bool:
    views = (
        user for user in node.users if user.target is operator.getitem or compat.returns_view(user.target)
    )
    return any(user.op == "output" for user in node.users) or any(map(_is_returned, views))


def attend_like(
    expected: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    change: Callable[..., Tensor],
    captures: Sequence[Any],
    **choices: Any,
) -> Tensor:
    """For operands of any rank whose leading axes broadcast. The result has the shape and layout of `expected`."""
    result_shape = _traced_shape(expected, (q, k, v))
    *leading, queries, _ = result_shape
    *outer, heads = [1, 1, *leading][-max(2, len(leading)) :]
    fewer, more = sorted(x.shape[-3] if x.ndim > 2 else 1 for x in (k, v))
    key_heads = more if more % fewer == 0 else heads  # The kernels take as many heads of keys as of values.

    def with_four_axes(x: Tensor, heads: int) -> Tensor:
        if x.ndim > 2 and x.shape[-3] not in (1, heads):
            x = x.repeat_interleave(heads // x.shape[-3], -3)
        x = x if x.shape[:-2] == (*outer, heads) else x.expand(*outer, heads, *x.shape[-2:])
        return x if x.ndim == 4 else x.reshape(math.prod(outer), *x.shape[-3:])

    def change_with_four_axes(products: Tensor, *captures: Any) -> Tensor:
        shape = (*leading, queries, products.shape[-1])
        return change(products.view(shape), *captures).expand(shape).reshape(products.shape)

    is_as_given = expected.ndim == 4
    variant = Variant(change if is_as_given else change_with_four_axes, captures, **choices)
    operands = with_four_axes(q, heads), with_four_axes(k, key_heads), with_four_axes(v, key_heads)
    out, _ = attend(*operands, variant, memory_order(expected) if is_as_given else range(4))
    return _laid_out_like(expected, out if is_as_given else out.view(result_shape))


def _traced_shape(expected: Tensor, operands: Sequence[Tensor]) -> list[int]:
    """PyTorch may spell a leading size as `n * n // n`, which the trace of a region cannot compute."""

    def as_operands_have_it(axis: int) -> int:
        size = expected.shape[axis]
        theirs = (x.shape[axis] for x in operands if axis < -2 and x.ndim >= -axis)
        return next((each for each in theirs if compat.hint_of(each, 0) == compat.hint_of(size, -1)), size)

    return [as_operands_have_it(axis) for axis in range(-expected.ndim, 0)]


def _laid_out_like(expected: Tensor, x: Tensor) -> Tensor:
    """`expected` is dense, but for padding after each row. Its symbolic strides are not in the trace, so they are
    made again from sizes."""
    ours, theirs = map(compat.stride_hints, (x, expected))
    axes = sorted((axis for axis in range(x.ndim) if x.shape[axis] != 1), key=theirs.__getitem__)
    if all(ours[axis] == theirs[axis] for axis in axes):
        return x
    pitch = min((theirs[axis] for axis in axes if axis != x.ndim - 1), default=1)
    strides, step = [1] * x.ndim, pitch
    for axis in axes:
        if axis != x.ndim - 1 or theirs[axis] != 1:
            strides[axis], step = step, step * x.shape[axis]
    return x.new_empty_strided(x.shape, strides).copy_(x)
