"""The way from a tile function into the core's call path."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from warpweld import host
from warpweld._core import tile as ir
from warpweld.errors import OverlapWarning, UserError, warn_caller
from warpweld.options import Overrides, overrides_in_force
from warpweld.runtime import runtime
from warpweld.tile import dlpack
from warpweld.tile.buffers import Argument
from warpweld.tile.program import PrimFunc
from warpweld.tile.settings import Settings
from warpweld.tile.translation import located
from warpweld.tile.values import Symbol, evaluate

_CPU_ORDINAL = -1


def default_ordinal() -> int:
    """Where a call runs that has no tensor to tell."""
    return _CPU_ORDINAL if host.is_emulating() else torch.cuda.current_device()


def _admit_cpu() -> bool:
    if host.is_emulating():
        host.announce_emulator()
    return host.is_emulating()


@functools.cache
def _callbacks() -> ir.Callbacks:
    warn = functools.partial(warn_caller, category=OverlapWarning)
    return ir.Callbacks(
        (torch.Tensor, torch.nn.Parameter),
        host.count_dispatch_modes,
        _admit_cpu,
        default_ordinal,
        warn,
        host.mark_changed,
    )


def _outputs(function: PrimFunc, out_idx: Any) -> list[Argument]:
    indices = [] if out_idx is None else out_idx if isinstance(out_idx, Iterable) else [out_idx]
    outputs: list[Argument] = []
    for index in indices:
        count = len(function.parameters)
        output = function.parameters[index] if isinstance(index, int) and -count <= index < count else None
        if not isinstance(output, Argument) or output in outputs:
            raise located(
                function.location,
                f"out_idx must name each output once, by its place among the {count} parameters, and only tensors. "
                f"It is {out_idx!r}.",
            )
        outputs.append(output)
    return outputs


class Launcher:
    """Runs a function at once, whatever PyTorch may be tracing. It allocates and returns those in `out_idx`."""

    def __init__(self, func: PrimFunc, out_idx: Any = None, **settings: Any) -> None:
        if not isinstance(func, PrimFunc):
            raise UserError(f"a function that is decorated with T.prim_func is needed, not {func!r}.")
        chosen, self._settings = Settings.parse(settings), settings
        if func.rules.heeds_arguments:
            chosen.check_flags()
        self.prim_func, self.outputs = func, _outputs(func, out_idx)
        self.inputs = [each for each in func.parameters if not any(each is output for output in self.outputs)]
        self._emulated = (overrides_in_force.get() or Overrides()).device
        tensors = [each for each in (*func.parameters, *func.workspaces) if isinstance(each, Argument)]
        self.definition = (
            func.definition.with_fast_math() if chosen.uses_fast_math(func.rules) else func.definition
        )
        self._core = ir.TileKernel(
            runtime(),
            host.pytorch(),
            _callbacks(),
            self.definition,
            [tensors.index(output) for output in (*self.outputs, *func.workspaces)],
            len(self.outputs),
            [isinstance(each, Argument) for each in self.inputs],
            chosen.debug,
            self._emulated,
        )
        self._try_run, self.as_external_call = self._core.try_run, self._core.as_external_call
        self.written = [
            each for each, is_written in zip(tensors, self._core.written, strict=True) if is_written
        ]
        self.names = tuple(each.name for each in self.inputs)
        # For each argument: a tensor, a real or an integer.
        self.kinds = "".join(
            "t" if isinstance(each, Argument) else "r" if each.dtype.is_float else "i" for each in self.inputs
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self._in_order(args, kwargs))

    def run(self, args: Sequence[Any]) -> Any:
        return self._core.run(*dlpack.exported(self._in_order(args, {}), self.inputs))

    @functools.cached_property
    def without_outputs(self) -> Launcher:
        """The same kernel, for a caller that passes the outputs too."""
        return Launcher(self.prim_func, **self._settings) if self.outputs else self

    def _in_order(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        if len(args) > len(self.names) or kwargs.keys() != set(self.names[len(args) :]):
            given = [f"{len(args)} by position", *map(repr, kwargs)] if kwargs else [str(len(args))]
            allocated = ", ".join(each.name for each in self.outputs)
            raise located(
                self.prim_func.location,
                f"'{self.prim_func.name}' takes {len(self.names)} arguments ({', '.join(self.names)}), but is given "
                f"{' and '.join(given)}.{f' It allocates and returns {allocated}.' if allocated else ''}",
            )
        return (*args, *(kwargs[name] for name in self.names[len(args) :]))

    def output_layouts(self, args: Sequence[Any]) -> list[tuple[list[Any], list[Any], torch.dtype]]:
        """Sizes, strides and dtypes, for arguments whose sizes may be symbolic."""
        pairs = list(zip(self.inputs, self._in_order(args, {}), strict=True))
        symbols = {declared.name: given for declared, given in pairs if isinstance(declared, Symbol)}
        tensors = [(declared, given) for declared, given in pairs if isinstance(declared, Argument)]
        for symbol, position, axis, is_stride, factor in self._core.symbol_sources:
            declared, given = tensors[position]
            if given.ndim != len(declared.shape):
                raise located(
                    declared.location,
                    f"argument '{declared.name}' has shape {tuple(given.shape)}, but is declared with shape {declared.shape}.",
                )
            formula, size = (
                (declared.strides[axis], given.stride(axis))
                if is_stride
                else (declared.shape[axis], given.shape[axis])
            )
            symbols[self.prim_func.symbols[symbol].name] = (size - evaluate(formula, symbols)) // factor
        return [
            (
                [evaluate(n, symbols) for n in each.shape],
                [evaluate(n, symbols) for n in each.strides],
                each.dtype.as_torch(),
            )
            for each in self.outputs
        ]

    # What a call would run

    def _variant(self, args: Sequence[Any], arch: str | None) -> tuple[tuple[Any, ...] | None, int | str]:
        given = dlpack.exported(self._in_order(args, {}), self.inputs)[0] if args else None
        ordinal = next(
            (each.get_device() for each in args if isinstance(each, torch.Tensor) and each.is_cuda), None
        )
        ordinal = default_ordinal() if ordinal is None else ordinal
        return given, arch or self._emulated or ("sm_90" if ordinal == _CPU_ORDINAL else ordinal)

    def get_kernel_source(self, *args: Any, arch: str | None = None) -> str:
        """The CUDA C++ that these arguments get. Without any, that for round, aligned tensors that do not overlap."""
        return "\n".join(self._core.sources(*self._variant(args, arch)))

    def get_binaries(self, *args: Any, arch: str | None = None) -> list[ir.Binary]:
        """The same, compiled: one for each T.Kernel, with `ptx`, `cubin`, `registers` and `spill_bytes`."""
        return self._core.binaries(*self._variant(args, arch))

    @property
    def device(self) -> torch.device:
        """Where it runs unless its arguments say otherwise."""
        ordinal = default_ordinal()
        return torch.device("cpu") if ordinal == _CPU_ORDINAL else torch.device("cuda", ordinal)
