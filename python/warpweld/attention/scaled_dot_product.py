"""`torch.nn.functional.scaled_dot_product_attention`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx

from warpweld import compat
from warpweld.attention.checkpoints import Call, standing_for
from warpweld.attention.function import attend_like, can_fuse, excuse, is_trained
from warpweld.attention.operators import memory_order
from warpweld.attention.repeated_heads import keep_layout, read_as_groups
from warpweld.lowering.table import EXCUSES, aten, composite
from warpweld.trace import Step

_KERNELS_OF_ATEN = [
    f"_scaled_dot_product_{kind}"
    for kind in ("flash_attention", "cudnn_attention", "efficient_attention", "flash_attention_for_cpu")
]


def _may_be_fused() -> bool:
    """People who allow only the math back end want its float32 weights."""
    cuda: Any = torch.backends.cuda
    return bool(cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


@contextmanager
def _allowing_math() -> Iterator[None]:
    """`fuse` makes groups of heads that the program repeated, and the chosen back ends may take none."""
    cuda: Any = torch.backends.cuda
    was_allowed = cuda.math_sdp_enabled()
    cuda.enable_math_sdp(True)
    try:
        yield
    finally:
        cuda.enable_math_sdp(was_allowed)


def _calls_of_aten(q: Tensor, k: Tensor, v: Tensor, scores: Tensor) -> list[Call]:
    return [(getattr(aten, kernel).default, (q, k, v)) for kernel in _KERNELS_OF_ATEN]


def _as_bias(visible: Tensor, like: Tensor) -> Tensor:
    """This function's masks are added to the scores, so a NaN that they hide may spread."""
    return torch.where(visible, like.new_zeros(()), -math.inf)


def as_products(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *rest: Any, **settings: Any
) -> Tensor:
    """In the layout that eager's own choice of a kernel gives."""
    op = aten.scaled_dot_product_attention.default
    expected = compat.untraced_composite(op, query, key, value, mask, *rest, **settings)
    if mask is not None and mask.dtype == torch.bool:
        mask = _as_bias(mask, query)
    result, _ = aten._scaled_dot_product_attention_math(query, key, value, mask, *rest, **settings)
    return query.new_empty_strided(expected.shape, expected.stride()).copy_(result)


def _is_saved(result: Tensor) -> bool:
    """Whether eager keeps it for the backward pass. Its fused kernels do, whose result it may slice."""
    if result.is_meta or result.grad_fn is None:
        return result.ndim == 4
    makers = result.grad_fn, result.grad_fn.next_functions[0][0]
    return any(type(each).__name__.startswith("ScaledDotProduct") for each in makers)


@composite(aten.scaled_dot_product_attention.default)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    trains = is_trained(query, key, value, attn_mask)
    # PyTorch traces the statistics of its CPU kernel as float32, but that kernel's gradient needs them in float64.
    if trains and query.dtype == torch.float64 and query.device.type == "cpu":
        return as_products(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if not _may_be_fused() or not 0 <= dropout_p < 1:
        return NotImplemented
    if not can_fuse(query, key, value, [attn_mask], query.dtype, trains):
        return NotImplemented
    # Eager checks the arguments, and the rest of the program counts on the layout that it gives.
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    with _allowing_math() if enable_gqa else nullcontext():
        expected = compat.untraced_composite(
            aten.scaled_dot_product_attention.default, *arguments, scale=scale, enable_gqa=enable_gqa
        )
    if compat.can_stand_in(expected):
        return expected
    is_writable = not _is_saved(expected)
    if query.device.type == "meta" and expected.shape[:-1] == query.shape[:-1]:
        # These stand in for tensors on a GPU, where eager follows the queries.
        expected = torch.empty_permuted(expected.shape, memory_order(query), device="meta")
    factor = 1 / math.sqrt(int(query.shape[-1])) if scale is None else scale

    def change(products: Tensor, mask: Tensor | None) -> Tensor:
        score = products * factor
        if mask is not None:
            score = score + (_as_bias(mask, score) if mask.dtype == torch.bool else mask)
        if is_causal:
            queries, keys = (torch.arange(size, device=products.device) for size in products.shape[-2:])
            score = score + _as_bias(keys <= queries[:, None], score)
        return score

    with standing_for(_calls_of_aten):
        return attend_like(
            expected, query, key, value, change, [attn_mask], dropout=dropout_p, is_writable=is_writable
        )


def fuse(module: fx.GraphModule, node: fx.Node) -> bool:
    """A call is fused as it is traced. All that is left to do in Dynamo's graph is to see repeated heads."""
    out = compat.value_of(node)
    operands = [compat.value_of(each) for each in node.all_input_nodes]
    arguments: Any = node.args
    q, k, v = map(compat.value_of, arguments[:3])
    if not can_fuse(q, k, v, operands, out.dtype, out.requires_grad) or not read_as_groups(node):
        return False
    node.update_kwarg("enable_gqa", True)
    keep_layout(node, memory_order(out))
    return True


def _excuse(step: Step) -> str:
    """Why attention was left to one of ATen's kernels."""
    first = int("backward" in step.op)
    q, _, v = (operand.type for operand in step.args[first : first + 3])
    return excuse(q, v, "attention is fused where the program calls scaled_dot_product_attention")


for _kernel in _KERNELS_OF_ATEN:
    for _suffix in ("", "_backward"):
        EXCUSES[getattr(aten, _kernel + _suffix).default] = _excuse
