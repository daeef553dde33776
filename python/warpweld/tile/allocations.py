"""How a kernel gets memory."""

from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile.buffers import Buffer, Variable, allocate, new_variable
from warpweld.tile.parameters import Tensor
from warpweld.tile.spelling import no_such
from warpweld.tile.translation import current
from warpweld.tile.values import is_scalar

_AFTER_ALL_INPUTS = 1 << 30  # As a position among parameters.
_SCOPES = {
    "shared": ir.Scope.shared,
    "shared.dyn": ir.Scope.shared,
    "local.fragment": ir.Scope.fragment,
    "local": ir.Scope.local,
    "local.var": ir.Scope.local,
}


def _scope(usual: ir.Scope, named: str) -> ir.Scope:
    if not current().rules.heeds_arguments:
        return usual
    if named not in _SCOPES:
        raise no_such("scope", named, _SCOPES)
    return _SCOPES[named]


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Buffer:
    """A tile in the block's shared memory."""
    return allocate(_scope(ir.Scope.shared, scope), shape, dtype)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Buffer:
    """A tile that is spread over the registers of the block's threads."""
    return allocate(_scope(ir.Scope.fragment, scope), shape, dtype)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Buffer:
    """An array of which each thread has its own."""
    return allocate(_scope(ir.Scope.local, scope), shape, dtype)


def alloc_var(dtype: Any, *args: Any, init: Any = None, scope: str = "local.var") -> Variable:
    """A scalar of which each thread has its own. It starts as `init`, or as zero.

    The two may also be given by position, either alone or in that order.
    """
    if len(args) > 2:
        raise UserError("T.alloc_var takes a dtype, a first value and a scope.")
    for each in args:
        init, scope = (init, each) if isinstance(each, str) else (each, scope)
    if _scope(ir.Scope.local, scope) != ir.Scope.local:
        raise UserError(f"a variable is one thread's, so its scope cannot be {scope!r}.")
    variable = new_variable(dtype)
    variable.assign(0 if init is None else init)
    return variable


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Buffer:
    """A workspace that each call allocates, and that the function's kernels share. It starts with any values."""
    translation = current()
    translation.check_no_kernel_yet("a T.alloc_global")
    if scope != "global":
        raise UserError(f"a workspace is in global memory, so its scope cannot be {scope!r}.")
    workspace = Tensor(shape, dtype).argument(None)
    translation.workspaces.append(workspace)
    return workspace


def empty(*shape: Any, dtype: Any = "float32") -> Buffer:
    """A tensor that each call allocates, in a function that takes its tensors directly."""
    translation = current()
    if translation.constants is None:
        raise UserError(
            "T.empty is for functions under T.jit that take tensors. Use a parameter and out_idx."
        )
    if len(shape) > 1 and not is_scalar(shape[-1]):
        shape, dtype = shape[:-1], shape[-1]
    output = Tensor(shape[0] if len(shape) == 1 else shape, dtype).argument(None)
    translation.add_parameter("an output", output, position=_AFTER_ALL_INPUTS)
    translation.outputs.append(output)
    return output
