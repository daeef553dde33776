"""`T.jit`, for a function that makes a kernel and for one that is a kernel."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from warpweld.errors import UserError
from warpweld.host import outside_dynamo
from warpweld.options import overrides_in_force
from warpweld.tile.direct import DirectFunction
from warpweld.tile.kernel import JITKernel
from warpweld.tile.program import PrimFunc
from warpweld.tile.settings import Settings
from warpweld.tile.source import find_source, own_nodes
from warpweld.tile.specializing import Specializer, frozen


class KernelFactory(Specializer):
    """Calling it gives the kernel for those arguments, and the same kernel each time."""

    def __init__(self, function: Callable[..., PrimFunc], settings: Mapping[str, Any]) -> None:
        super().__init__(function, settings)
        self._kernels: dict[Hashable, JITKernel] = {}

    @outside_dynamo
    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        key = frozen(args), frozen(kwargs), overrides_in_force.get()
        if (kernel := self._kernels.get(key)) is None:
            made = self.function(*args, **kwargs)
            if not isinstance(made, PrimFunc):
                raise UserError(
                    f"{self.place}: a function under T.jit must return a T.prim_func, not {made!r}."
                )
            kernel = self._kernels.setdefault(key, JITKernel(made, **self.settings))
        return kernel


def _opens_kernel(function: Callable[..., Any]) -> bool:
    source = find_source(function)
    return source is not None and any(
        isinstance(node, ast.withitem) and ast.unparse(node.context_expr).partition("(")[0].endswith("Kernel")
        for node in own_nodes(source.node.body)
    )


@outside_dynamo
def jit(func: Any = None, **settings: Any) -> Any:
    """Decorates a function that returns a `prim_func`, a `prim_func` itself, or a function that takes tensors."""
    Settings.parse(settings)
    if func is None:
        return functools.partial(jit, **settings)
    if isinstance(func, PrimFunc):
        return JITKernel(func, **settings)
    if not callable(func):
        raise UserError(f"T.jit takes a function, not {func!r}. Give out_idx by name.")
    return (DirectFunction if _opens_kernel(func) else KernelFactory)(func, settings)
