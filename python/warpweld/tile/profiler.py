"""Checks and times a kernel on inputs that are made for it."""

from __future__ import annotations

import enum
import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch

from warpweld import host, timing
from warpweld.errors import UserError
from warpweld.tile.buffers import Argument
from warpweld.tile.launcher import Launcher
from warpweld.tile.translation import located
from warpweld.tile.values import evaluate, symbols_in

_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "mean": statistics.mean,
    "median": statistics.median,
}


class Supply(enum.Enum):
    """How made-up inputs are filled. Each module has its own members, of these names."""

    def values(self, like: torch.Tensor) -> torch.Tensor:
        """As float32, since PyTorch draws no random numbers of the narrowest dtypes."""
        values = torch.empty_like(like, dtype=torch.float32)
        if self.name in ("Zero", "One"):
            return values.fill_(self.name == "One")
        if self.name == "Integer" or not like.is_floating_point():
            return values.random_(-2 if like.dtype.is_signed else 0, 2 if like.dtype == torch.bool else 3)
        return values.normal_() if self.name in ("Normal", "Randn") else values.uniform_(-1, 1)


class TensorSupplyType(Supply):
    Integer = enum.auto()
    Uniform = enum.auto()
    Normal = enum.auto()
    Randn = enum.auto()
    Zero = enum.auto()
    One = enum.auto()
    Auto = enum.auto()


def copies(inputs: Sequence[Any]) -> list[Any]:
    """For a kernel that may write to its arguments."""
    return [
        each.new_empty_strided(each.shape, each.stride()).copy_(each.detach())
        if isinstance(each, torch.Tensor)
        else each
        for each in inputs
    ]


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    return_mode: str = "mean",
    *,
    quantiles: Sequence[float] | None = None,
    **_: Any,
) -> Any:
    """Milliseconds on the GPU, from a cold L2 cache. It warms up for `warmup` milliseconds and measures for `rep`.

    With several `quantiles`, it gives a list.
    """
    if return_mode not in _SUMMARIES:
        raise UserError(f"the return_mode is one of {', '.join(_SUMMARIES)}, not {return_mode!r}.")
    if host.is_emulating():
        raise UserError("timing needs a GPU. A time in the emulator says nothing about one.")
    fn()
    turn = statistics.median(timing.times(fn, 3)) / 1e3 + 0.1  # Clearing the cache takes time too.
    timing.times(fn, int(warmup / turn))
    times = [each / 1e3 for each in timing.times(fn, max(3, int(rep / turn)))]
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = numpy.quantile(times, quantiles).tolist()
    return found[0] if len(found) == 1 else found


def assert_mostly_close(
    subject: str,
    got: torch.Tensor,
    wanted: torch.Tensor,
    rtol: float,
    atol: float,
    max_mismatched_ratio: float,
    equal_nan: bool = True,
) -> None:
    if got.shape != wanted.shape:
        raise AssertionError(f"{subject} has shape {tuple(got.shape)}, not {tuple(wanted.shape)}.")
    is_close = torch.isclose(got.double(), wanted.to(got.device, torch.float64), rtol, atol, equal_nan)
    if (wrong := int((~is_close).sum())) > max_mismatched_ratio * got.numel():
        raise AssertionError(f"{subject} differs from the reference in {wrong} of {got.numel()} elements.")


class Profiler:
    def __init__(self, kernel: Launcher, supply: Supply | None, device: torch.device) -> None:
        self.kernel = self.func = self.adapter = kernel
        self._supply, self._device = supply or TensorSupplyType.Auto, device

    def inputs(self, sizes: Mapping[str, int] | None = None) -> list[Any]:
        """`sizes` has the values of symbolic ones."""
        made, sizes = [], sizes or {}
        for each in self.kernel.inputs:
            if not isinstance(each, Argument) or symbols_in([*each.shape, *each.strides]) - sizes.keys():
                raise located(
                    self.kernel.prim_func.location,
                    f"no value can be made up for '{each.name}', which is a scalar or has a symbolic size. "
                    "Pass `input_tensors`, or tune under `set_autotune_inputs`.",
                )
            shape, strides = ([evaluate(n, sizes) for n in extents] for extents in (each.shape, each.strides))
            tensor = torch.empty_strided(shape, strides, dtype=each.dtype.as_torch(), device=self._device)
            made.append(tensor.copy_(self._supply.values(tensor)))
        return made

    _get_inputs = inputs

    def __call__(self, *args: Any) -> Any:
        return self.kernel(*args)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.kernel)(*self.inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        input_tensors: Sequence[Any] | None = None,
        *,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        **settings: Any,
    ) -> Any:
        """Of the kernel, or of another function of the same inputs."""
        inputs = self.inputs(dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        return do_bench(functools.partial(func or self.kernel, *inputs), **settings)

    def _results(
        self, reference_program: Callable[..., Any], input_tensors: Sequence[Any] | None
    ) -> tuple[list[Any], list[Any]]:
        """What the two return. If the kernel returns nothing, the arguments that it writes."""
        inputs = self.inputs() if input_tensors is None else input_tensors
        ours, theirs = copies(inputs), copies(inputs)
        got, wanted = self.kernel(*ours), reference_program(*theirs)
        if got is None:
            written = [
                i for i, each in enumerate(self.kernel.inputs) if any(each is w for w in self.kernel.written)
            ]
            got, wanted = (
                [ours[i] for i in written],
                [theirs[i] for i in written] if wanted is None else wanted,
            )
        got, wanted = ([each] if isinstance(each, torch.Tensor) else list(each) for each in (got, wanted))
        return got, wanted

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """A result for which the reference gives None is not compared."""
        pairs = zip(*self._results(reference_program, input_tensors), strict=True)
        for position, (got, wanted) in enumerate(pairs):
            if wanted is not None:
                assert_mostly_close(f"result {position}", got, wanted, rtol, atol, max_mismatched_ratio)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Callable[[list[Any], list[Any]], Any] = torch.testing.assert_close,
    ) -> None:
        manual_check_prog(*self._results(reference_program, input_tensors))

    def assert_consistent(self, repeat: int = 10) -> None:
        """That the kernel gives the same results each time, up to rounding."""
        inputs = self.inputs()
        for _ in range(repeat):
            self.assert_allclose(self.kernel, inputs, atol=1e-8, rtol=1e-5, max_mismatched_ratio=0)
