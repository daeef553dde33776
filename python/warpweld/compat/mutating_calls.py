"""How tracing wraps a custom operator or a Triton kernel that writes to its operands: it gives that one clones."""

from collections.abc import Collection
from typing import Any

from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_functional


def is_triton_kernel(target: Any) -> bool:
    return target is triton_kernel_wrapper_functional


def has_descriptors(kwargs: dict[str, Any]) -> bool:
    """Of a call of a Triton kernel."""
    return bool(kwargs.get("tma_descriptor_metadata"))


def written_operands(target: Any, kwargs: dict[str, Any], results: Any) -> dict[Any, Any]:
    """By the item of the results that holds each one's clone."""
    if target is auto_functionalized_v2:
        return dict(enumerate(kwargs["_all_bases"], start=len(results) - len(kwargs["_all_bases"])))
    if target is triton_kernel_wrapper_functional:
        return {name: kwargs["kwargs"][name] for name in kwargs["tensors_to_clone"]}
    return {}


def has_fixed_offsets(target: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call makes a view at a constant place in a storage."""
    offsets = (value for name, value in kwargs.items() if name.endswith("_storage_offset"))
    return target is auto_functionalized_v2 and any(isinstance(offset, int) for offset in offsets)


def without_clones(
    target: Any, kwargs: dict[str, Any], results: Any, items: Collection[Any]
) -> dict[str, Any]:
    """The keyword arguments of a call that writes to the operands of these items themselves."""
    cloned = {
        place: item
        for place, item in enumerate(written_operands(target, kwargs, results))
        if item not in items
    }
    if target is auto_functionalized_v2:
        return kwargs | {"_only_clone_these_bases": tuple(cloned)}
    return kwargs | {"tensors_to_clone": list(cloned.values())}
