"""How tracing wraps a custom operator or a Triton kernel that writes to its operands: it gives that one clones."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_functional
from torch._ops import OpOverload
from torch._prims_common import clone_preserve_strides

from warpweld.compat.operators import fastest_callable

Invocation: TypeAlias = tuple[Callable[..., Any], list[Any], dict[str, Any]]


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


def unwrapped(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Invocation | None:
    """A call with the same results that does without the wrapper, which works out its arguments anew each time.

    Operands may be stand-ins, which keep their places in the list of arguments.
    """
    if target is auto_functionalized_v2 and isinstance(args[0], OpOverload):
        return _unwrapped_operator(args[0], dict(kwargs))
    if (
        target is triton_kernel_wrapper_functional
        and len(kwargs["grid"]) == 1
        and not has_descriptors(kwargs)
    ):
        return _unwrapped_triton_kernel(kwargs)
    return None


def _with_clones(args: Sequence[Any], places: Collection[int]) -> Sequence[Any]:
    return [clone_preserve_strides(x) if i in places else x for i, x in enumerate(args)] if places else args


def _unwrapped_operator(operator: OpOverload, given: dict[str, Any]) -> Invocation | None:
    """If each tensor that it writes is whole, and is one positional argument."""
    bases = given.pop("_all_bases")
    cloned = given.pop("_only_clone_these_bases", range(len(bases)))
    names = [each.name for each in operator._schema.arguments]
    positional = [each.name for each in operator._schema.arguments if not each.kwarg_only]
    written = {name: given.pop(key) for name in positional if (key := f"_{name}_base_index") in given}
    places = {base: positional.index(name) for name, base in written.items() if base is not None}
    given |= {name: None if base is None else bases[base] for name, base in written.items()}
    is_each_once = len(places) == len(bases) == sum(base is not None for base in written.values())
    if not is_each_once or given.keys() != set(names):
        return None
    returned, copied = [places[base] for base in range(len(bases))], {places[base] for base in cloned}
    function = fastest_callable(operator)

    def call(*args: Any, **kwargs: Any) -> Any:
        operands = _with_clones(args, copied)
        out = function(*operands, **kwargs)
        return *(out if type(out) is tuple else (out,)), *[operands[place] for place in returned]

    return call, [given.pop(name) for name in positional], given


def _unwrapped_triton_kernel(wrapped: dict[str, Any]) -> Invocation | None:
    if wrapped["kernel_idx"] not in kernel_side_table.id_to_kernel:
        return None
    kernel: Any = kernel_side_table.get_kernel(wrapped["kernel_idx"])
    given = wrapped["kwargs"] | kernel_side_table.get_constant_args(wrapped["constant_args_idx"])
    # Triton's hooks see only the arguments that are passed by position.
    positional = list(itertools.takewhile(given.__contains__, kernel.arg_names))
    if not set(wrapped["tensors_to_clone"]) <= set(positional):
        return None
    (grid,) = wrapped["grid"]
    axes, places = len(grid), {name: positional.index(name) for name in wrapped["tensors_to_clone"]}
    copied = set(places.values())

    def call(*args: Any, **kwargs: Any) -> Any:
        operands = _with_clones(args[axes:], copied)
        kernel[args[:axes]](*operands, **kwargs)
        return {name: operands[place] for name, place in places.items()}

    return call, [*grid, *(given.pop(name) for name in positional)], given
