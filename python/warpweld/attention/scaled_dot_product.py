"""`torch.nn.functional.scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from warpweld import compat
from warpweld.attention.function import attend_like, can_fuse, excuse, is_trained
from warpweld.attention.operators import memory_order
from warpweld.attention.repeated_heads import keep_layout, read_as_groups
from warpweld.lowering.table import EXCUSES, aten, composite
from warpweld.trace import Step

_KERNELS_OF_ATEN = "flash_attention flash_attention_for_cpu efficient_attention cudnn_attention"


def _as_products(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *rest: Any, **settings: Any
) -> Tensor:
    """PyTorch traces the statistics of its CPU kernel as float32, but that kernel's gradient needs them in float64."""
    op = aten.scaled_dot_product_attention.default
    expected = compat.untraced_composite(op, query, key, value, mask, *rest, **settings)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), -math.inf)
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
    if trains and query.dtype == torch.float64 and query.device.type == "cpu":
        return _as_products(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if not 0 <= dropout_p < 1 or not can_fuse(query, key, value, [attn_mask], query.dtype, trains):
        return NotImplemented
    # Eager checks the arguments, and the rest of the program counts on the layout that it gives.
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    expected = compat.untraced_composite(
        aten.scaled_dot_product_attention.default, *arguments, scale=scale, enable_gqa=enable_gqa
    )
    is_writable = not _is_saved(expected)
    if query.device.type == "meta" and expected.shape[:-1] == query.shape[:-1]:
        # These stand in for tensors on a GPU, where eager follows the queries.
        expected = torch.empty_permuted(expected.shape, memory_order(query), device="meta")
    factor = 1 / math.sqrt(int(query.shape[-1])) if scale is None else scale

    def change(products: Tensor, mask: Tensor | None) -> Tensor:
        score = products * factor
        if mask is not None:
            score = torch.where(mask, score, -math.inf) if mask.dtype == torch.bool else score + mask
        if is_causal:
            queries, keys = (torch.arange(size, device=products.device) for size in products.shape[-2:])
            score = torch.where(keys <= queries[:, None], score, -math.inf)
        return score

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


for _kernel in _KERNELS_OF_ATEN.split():
    for _suffix in ("", "_backward"):
        EXCUSES[getattr(aten, f"_scaled_dot_product_{_kernel}{_suffix}").default] = _excuse
