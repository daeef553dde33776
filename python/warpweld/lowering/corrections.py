"""Operators whose traced result has other strides, or another dtype, than eager's kernels give it.

Each is traced as before, and then copied to eager's layout. Such a copy fuses, and so costs nothing.
`hunt.py layouts` looks for more.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warpweld import compat
from warpweld.lowering.table import aten, corrects

# From an operator's result and its first argument, to the result in eager's layout.
Layout = Callable[[Tensor, Tensor], Tensor]


def _overloads(names: str) -> list[Any]:
    """Of a name without an overload, all but those that take an `out`."""
    found = []
    for name, _, overload in (each.partition(".") for each in names.split()):
        packet = getattr(aten, name)
        chosen = [overload] if overload else packet.overloads()
        found += [getattr(packet, each) for each in chosen if compat.is_dispatched(packet, each)]
    return found


def _contiguous(result: Tensor, x: Tensor) -> Tensor:
    return result.contiguous()


def _in_format_of_argument(result: Tensor, x: Tensor) -> Tensor:
    return result.contiguous(memory_format=compat.suggest_memory_format(x))


def _like_argument(result: Tensor, x: Tensor) -> Tensor:
    if compat.axis_order(result) == compat.axis_order(x):
        return result
    return torch.empty_like(x, dtype=result.dtype).copy_(result)


def _laid_out(on_gpu: Layout, on_cpu: Layout, traced: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    results = traced(*args, **kwargs)
    first, *others = results if isinstance(results, tuple) else (results,)
    first = (on_cpu if first.device.type == "cpu" else on_gpu)(first, args[0])
    return (first, *others) if others else first


for _names, _on_gpu, _on_cpu in (
    ("pow.Scalar normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", _contiguous, _contiguous),
    ("pixel_shuffle pixel_unshuffle channel_shuffle max_unpool2d", _contiguous, _in_format_of_argument),
    (
        "reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d",
        _contiguous,
        _in_format_of_argument,
    ),
    (
        "native_batch_norm _batch_norm_with_update _batch_norm_no_update",
        _like_argument,
        _in_format_of_argument,
    ),
    ("native_dropout", _like_argument, _like_argument),
):
    corrects(*_overloads(_names))(functools.partial(_laid_out, _on_gpu, _on_cpu))


@corrects(
    *_overloads("""upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d""")
)
def interpolate(traced: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In eager, the overload for `interpolate` calls one that a GPU's autocast widens. Tracing skips that call."""
    if x.is_cuda and torch.is_autocast_enabled("cuda") and x.dtype in (torch.float16, torch.bfloat16):
        x = x.float()
    result = traced(x, *args, **kwargs)
    return result if x.dtype == torch.uint8 and x.is_cpu else _in_format_of_argument(result, x)


def _is_permuted(x: Tensor) -> bool:
    """Whether it fills its memory, but not in the order of its axes."""
    order, strides, reach = compat.axis_order(x), compat.stride_hints(x), 1
    for axis in reversed(order):
        if strides[axis] != reach:
            return False
        reach *= compat.hint_of(x.shape[axis], default=2)
    return order != sorted(order)


@corrects(
    *_overloads("""masked_fill_ masked_scatter_ tril_ triu_ cumsum_ cumprod_ scatter_ scatter_add_ scatter_reduce_
    index_add_ index_copy_ index_reduce_ index_fill_ put_ renorm_ zero_ bernoulli_ addmm_ addbmm_ baddbmm_ addr_""")
)
def update(traced: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Tracing replaces a tensor by the result of the form that is not in place, which for these is contiguous."""
    if not _is_permuted(x):
        return traced(x, *args, **kwargs)
    return x.copy_(traced(x.contiguous(), *args, **kwargs))
