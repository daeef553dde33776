"""A compiled tile function, as its user sees it."""

from __future__ import annotations

from typing import Any

from torch.compiler import is_dynamo_compiling

from warpweld import host
from warpweld._core import tile as ir
from warpweld.tile import tracing
from warpweld.tile.launcher import Launcher
from warpweld.tile.profiler import Profiler, Supply
from warpweld.tile.program import PrimFunc
from warpweld.tile.settings import PassConfigKey

__all__ = ["JITKernel", "PassConfigKey", "compile"]


class JITKernel(Launcher):
    """Called with its parameters, less those in `out_idx`, which it allocates and returns."""

    # `autotune` sets these. Times are in milliseconds.
    config: dict[str, Any] | None = None
    latency: float | None = None
    ref_latency: float | None = None

    def __init__(self, func: PrimFunc, out_idx: Any = None, **settings: Any) -> None:
        super().__init__(func, out_idx, **settings)
        self.handle = tracing.register(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Where `_try_run` can make a call, the interpreter does not come here."""
        if is_dynamo_compiling():
            return tracing.call(self.handle, args, kwargs)
        args = self._in_order(args, kwargs)
        if host.count_dispatch_modes() or any(map(tracing.is_watched, args)):
            return tracing.call(self.handle, args, {})
        return self.run(args)

    def get_profiler(self, tensor_supply_type: Supply | None = None) -> Profiler:
        return Profiler(self, tensor_supply_type, self.device)

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    @property
    def kernel(self) -> JITKernel:
        """So that a tuned kernel is also the tuner's result."""
        return self

    def __deepcopy__(self, memo: Any) -> JITKernel:
        return self

    def __repr__(self) -> str:
        return f"<tile kernel {self.prim_func.name}({', '.join(self.names)})>"


ir.call_try_run_first(JITKernel)


@host.outside_dynamo
def compile(func: PrimFunc, out_idx: Any = None, **settings: Any) -> JITKernel:
    """Each variant is compiled by the first call that needs it."""
    return JITKernel(func, out_idx, **settings)
