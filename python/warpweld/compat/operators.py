"""What is known of an operator, and how to replace its kernels while tracing."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch._decomp
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._library.custom_ops import _maybe_get_opdef
from torch._ops import HigherOrderOperator, OpOverload, resolve_key
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode

_Key = torch._C.DispatchKey
_COMPOSITE = _Key.CompositeImplicitAutograd

FLEX_OPERATORS = (flex_attention, flex_attention_backward)


def _call_region(body: Callable[..., Any], identifier: str | None, *operands: Any) -> Any:
    return body(*operands)


def _call_branch(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Sequence[Any]
) -> Any:
    return (if_true if predicate else if_false)(*operands)


# A higher-order operator is dispatched in Python, which takes longer than most kernels.
_UNDISPATCHED: dict[str, Callable[..., Any]] = {"invoke_subgraph": _call_region, "cond": _call_branch}


def _below_autograd(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args, **kwargs)


def fastest_callable(target: Any) -> Any:
    if isinstance(target, HigherOrderOperator):
        return _UNDISPATCHED.get(target.name(), target)
    if type(target) is not OpOverload:
        return target
    # A traced graph has its gradients already. For a custom operator, autograd is Python that only passes the call on.
    is_custom = _maybe_get_opdef(target) is not None
    return functools.partial(_below_autograd, target._op) if is_custom else target._op


def is_control_flow(target: Any) -> bool:
    """Whether it only calls the graphs that it is given, on plain tensors."""
    names = "invoke_subgraph", "cond", "while_loop", "while_loop_stack_output", "scan", "map_impl"
    return isinstance(target, HigherOrderOperator) and target.name() in names


def is_region(target: Any) -> bool:
    """Whether it calls its first argument, once."""
    return isinstance(target, HigherOrderOperator) and target.name() == "invoke_subgraph"


associative_scan: Any = torch.ops.higher_order.associative_scan


def is_foreach_map(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) and target.name() == "foreach_map"


def writes_arguments(target: Any) -> bool:
    return isinstance(target, OpOverload) and target._schema.is_mutable


def has_results(target: OpOverload) -> bool:
    return bool(target._schema.returns)


def returns_view(target: Any) -> bool:
    """Whether the results share the first argument's memory."""
    unannotated = (
        torch.ops.aten._unsafe_view,
        torch.ops.aten.unsafe_split,
        torch.ops.aten.unsafe_split_with_sizes,
    )
    return isinstance(target, OpOverload) and (target.is_view or target.overloadpacket in unannotated)


def waits_for_data(target: Any) -> bool:
    tags = target.tags if isinstance(target, OpOverload) else ()
    has_dynamic_shape = torch.Tag.dynamic_output_shape in tags and target is not torch.ops.aten.index.Tensor
    return has_dynamic_shape or torch.Tag.data_dependent_output in tags


def stock_decompositions(beyond_core: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    return {
        **torch._decomp._core_aten_decompositions_post_autograd(),
        **torch._decomp.get_decompositions(beyond_core),
    }


@contextmanager
def _with_python_kernels(kernels: Mapping[Any, Mapping[Any, Callable[..., Any]]]) -> Iterator[None]:
    """Takes effect under the Python dispatcher, which is to say while tracing."""
    with ExitStack() as stack:
        for op, by_key in kernels.items():
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, by_key))
            op._dispatch_cache.clear()
        yield


def replaced_composites(replacements: Mapping[Any, Callable[..., Any]]) -> AbstractContextManager[None]:
    def kernels_for(op: Any, replacement: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
        original = op.py_kernels.get(_COMPOSITE) or functools.partial(op._op_dk, _COMPOSITE)

        def attempt(*args: Any, **kwargs: Any) -> Any:
            result = replacement(*args, **kwargs)
            return original(*args, **kwargs) if result is NotImplemented else result

        has_own_gradient = _Key.Autograd in op.py_kernels or not op.has_kernel_for_dispatch_key(_COMPOSITE)
        return dict.fromkeys([_COMPOSITE, _Key.Autograd] if has_own_gradient else [_COMPOSITE], attempt)

    return _with_python_kernels(
        {op: kernels_for(op, replacement) for op, replacement in replacements.items()}
    )


def is_dispatched(packet: Any, overload: str) -> bool:
    """Whether the overload is one for tensors, and not one of TorchScript's or one that takes an `out`."""
    op = getattr(packet, overload)
    return torch._C._dispatch_has_kernel(op.name()) and not any(each.is_out for each in op._schema.arguments)


def wrapped_operators(wrappers: Mapping[Any, Callable[..., Any]]) -> AbstractContextManager[None]:
    """Between autocast and autograd. A wrapper's first argument is the kernel that would have been called."""

    def kernel_for(op: Any, key: Any) -> Callable[..., Any]:
        found = resolve_key(op, key)
        return functools.partial(
            wrappers[op], op.py_kernels.get(found) or functools.partial(op._op_dk, found)
        )

    keys = _Key.AutogradCPU, _Key.AutogradCUDA, _Key.AutogradMeta
    return _with_python_kernels({op: {key: kernel_for(op, key) for key in keys} for op in wrappers})


def differentiable_on_meta() -> AbstractContextManager[None]:
    """Some composites also have a meta kernel, which hides their parts from autograd on the meta device."""
    known = (op for table in torch._decomp.global_decomposition_table.values() for op in table)
    hidden = [
        op
        for op in known
        if isinstance(op, OpOverload)
        and _Key.Meta in op.py_kernels
        and not op.py_kernels.keys() & {_Key.Autograd}
        and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)
        and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _Key.Autograd)
    ]
    return _with_python_kernels({op: {_Key.AutogradMeta: op.decompose} for op in hidden})


def untraced_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """What PyTorch's own form of a replaced composite gives. It leaves nothing in the trace."""
    for each in args:
        if isinstance(each, torch.Tensor):
            each.detach()  # After a write to its memory, a tensor is made anew on first use. That must be traced.
    with disable_proxy_modes_tracing():
        return op._op_dk(_COMPOSITE, *args, **kwargs)


def can_stand_in(result: torch.Tensor) -> bool:
    """Whether a result of PyTorch's own composite will do for that of its replacement. AOTAutograd's first run of a
    program records nothing, and only asks what is written and what kind of tensors come out."""
    is_plain = result._base is None and not result._has_symbolic_sizes_strides and not result.is_meta
    return is_plain and get_proxy_mode() is None


def untraced(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """An example of the result, which leaves nothing in the trace."""
    with disable_proxy_modes_tracing():
        return op(*args, **kwargs)


def differentiated_whole(op: OpOverload, *args: Any) -> Any:
    """With eager's rule for its gradient, where tracing would take the operator apart before autograd sees it."""
    return op._op_dk(_Key.Autograd, *args)
