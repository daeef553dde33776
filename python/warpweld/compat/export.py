"""The private names that tracing an exported program again needs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv


class _Environment(ShapeEnv):
    """Can answer that a size is above 1, and neither guard on that nor remember it."""

    ignores_ones = False

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        if self.ignores_ones and len(symbols := orig_expr.free_symbols) == 1:
            (size,) = symbols
            if self.var_to_range[size].lower == 1:
                if orig_expr in (sympy.Ne(size, 1), sympy.Gt(size, 1), sympy.Ge(size, 2)):
                    return sympy.true
                if orig_expr in (sympy.Eq(size, 1), sympy.Le(size, 1), sympy.Lt(size, 2)):
                    return sympy.false
        return super().evaluate_expr(orig_expr, *args, **kwargs)


class Symbols:
    """Sizes of one trace's own, so that what it assumes is neither lost nor left in the user's program."""

    def __init__(self) -> None:
        self._environment = _Environment(specialize_zero_one=False, duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._environment, allow_non_fake_inputs=True)

    def new(self, hint: int, lowest: int | None, highest: int | None) -> sympy.Symbol:
        environment = self._environment
        source = LocalSource(f"size_{len(environment.var_to_range)}")
        is_positive = True if lowest is not None and lowest > 0 else None
        symbol: Any = environment.create_symbol(
            hint, source, DimDynamic.DYNAMIC, positive=is_positive, do_not_specialize_zero_one=True
        )
        known = environment.var_to_range[symbol]
        bounds: Any = known.lower if lowest is None else lowest, known.upper if highest is None else highest
        environment.constrain_symbol_range(symbol, *bounds)
        return symbol

    def integer(self, size: sympy.Expr, hint: int) -> Any:
        return self._environment.create_symintnode(size, hint=hint)

    def current(self, size: sympy.Basic) -> sympy.Basic:
        """Without the symbols that have turned out to be constants, or others."""
        return self._environment.replace(size)

    @property
    def guards(self) -> list[sympy.Basic]:
        return [guard.expr for guard in self._environment.guards]

    @contextmanager
    def propagating(self) -> Iterator[None]:
        """For working out fake values ahead of the trace."""
        with self._mode, enable_python_dispatcher(), self._environment.ignore_fresh_unbacked_symbols():
            yield

    @contextmanager
    def ignoring_ones(self) -> Iterator[None]:
        """For work that asks whether a size is 1 only to spare a copy, as `contiguous` does."""
        with mock.patch.object(self._environment, "ignores_ones", True):
            yield

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """As in an exported program, layouts are those of larger sizes even where a size is 1."""
        with tracing(TracingContext(self._mode)), _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            yield


@contextmanager
def without_cpu_libraries() -> Iterator[None]:
    """Choosing between them guards on sizes, and some have operators of their own."""
    backends: Any = torch.backends
    before = backends.mkldnn.enabled
    torch._C._set_mkldnn_enabled(False)
    try:
        with backends.nnpack.flags(enabled=False):
            yield
    finally:
        torch._C._set_mkldnn_enabled(before)


def module_for_any_layout(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """Without the guards on how its examples lay in memory."""
    guards = getattr(program, "_guards_code", [])
    on_sizes = [each for each in guards if not re.search(r"\.(stride\(|storage_offset\(|_base\b)", each)]
    with mock.patch.object(program, "_guards_code", on_sizes, create=True):
        return program.module()


def is_guard(node: fx.Node) -> bool:
    """Whether it is the call with which an exported program's module checks its arguments."""
    return node.op == "call_module" and node.target == "_guards_fn"


def parameter_names(program: torch.export.ExportedProgram) -> Sequence[str]:
    signature = program.module_call_graph[0].signature if program.module_call_graph else None
    return (signature and signature.forward_arg_names) or ()
