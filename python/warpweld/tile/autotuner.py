"""Chooses among a kernel's configurations by timing them."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torch.compiler import is_dynamo_compiling

from warpweld.errors import UserError
from warpweld.host import outside_dynamo
from warpweld.tile.direct import DirectFunction
from warpweld.tile.factory import jit
from warpweld.tile.kernel import JITKernel, Settings
from warpweld.tile.profiler import TensorSupplyType, copies
from warpweld.tile.specializing import Specializer, frozen, is_constant

__all__ = ["AutoTuner", "autotune", "jit", "set_autotune_inputs"]

_inputs: ContextVar[Sequence[Any] | None] = ContextVar("inputs", default=None)


@contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """What is tuned inside the block is timed on copies of these."""
    token = _inputs.set(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else inputs)
    try:
        yield
    finally:
        _inputs.reset(token)


@dataclass(frozen=True)
class Trials:
    """How configurations are checked and timed. Those from `timeout` on have no effect."""

    warmup: float = 5
    rep: float = 20
    supply_type: TensorSupplyType | None = None
    supply_prog: Callable[..., Sequence[Any]] | None = None
    ref_prog: Callable[..., Any] | None = None
    skip_check: bool = False
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    timeout: float | None = None
    cache_input_tensors: bool = True
    keys: Sequence[str] = ()

    def updated(self, given: Mapping[str, Any]) -> Trials:
        for name in given.keys() - self.__dataclass_fields__.keys():
            raise UserError(
                f"unknown argument {name!r}. The arguments are {', '.join(self.__dataclass_fields__)}."
            )
        return replace(self, **given)

    def inputs_for(self, kernel: JITKernel) -> Sequence[Any]:
        return (
            self.supply_prog(kernel.inputs)
            if self.supply_prog
            else kernel.get_profiler(self.supply_type).inputs()
        )

    def latency(self, kernel: JITKernel, inputs: Sequence[Any]) -> float:
        """Raises if the kernel cannot run or is wrong. In the emulator the time is not a number."""
        profiler = kernel.get_profiler()
        if self.ref_prog and not self.skip_check:
            profiler.assert_allclose(self.ref_prog, inputs, self.atol, self.rtol, self.max_mismatched_ratio)
        return self.time(kernel, kernel, inputs)

    def time(self, kernel: JITKernel, function: Callable[..., Any], inputs: Sequence[Any]) -> float:
        if kernel.device.type == "cpu":
            return math.nan
        settings = {"warmup": self.warmup, "rep": self.rep, "return_mode": "median"}
        return kernel.get_profiler().do_bench(function, copies(inputs), **settings)


def _tune(
    make: Callable[..., JITKernel], configs: Sequence[Mapping[str, Any]], trials: Trials, place: str
) -> JITKernel:
    """A configuration that does not compile, or whose result is wrong, is passed over."""
    failures: list[str] = []
    candidates: list[tuple[Mapping[str, Any], JITKernel, Sequence[Any]]] = []
    supplied: dict[str, Sequence[Any]] = {}  # Configurations with the same parameters share their inputs.

    @contextmanager
    def attempting(config: Mapping[str, Any]) -> Iterator[None]:
        try:
            yield
        except (UserError, AssertionError) as error:
            failures.append(f"{dict(config)}: {error}")

    for config in configs:
        with attempting(config):
            kernel = make(**config)
            parameters = repr([(getattr(each, "shape", None), each.dtype) for each in kernel.inputs])
            if parameters not in supplied:
                supplied[parameters] = trials.inputs_for(kernel)
            candidates.append((config, kernel, supplied[parameters]))

    best: JITKernel | None = None
    with ThreadPoolExecutor() as pool:
        # NVRTC works on all at once, and has ended before any is timed. The emulator takes the first that works.
        on_gpu = bool(candidates) and candidates[0][1].device.type != "cpu"
        for _, kernel, inputs in candidates if on_gpu else ():
            pool.submit(kernel.get_binaries, *inputs)
    for config, kernel, inputs in candidates:
        with attempting(config):
            kernel.get_kernel_source(*inputs)
            latency = trials.latency(kernel, inputs)
            if best is None or latency < (best.latency or 0):
                best, best_inputs = copy.copy(kernel), inputs
                best.config, best.latency = dict(config), latency
        if best and not on_gpu:
            break
    if best is None:
        raise UserError(
            "\n".join([f"{place}: none of the {len(configs)} configurations works.", *failures[:5]])
        )
    best.ref_latency = trials.ref_prog and trials.time(best, trials.ref_prog, best_inputs)
    return best


class _Tuned(Specializer):
    def __init__(self, inner: Specializer, configs: Any, trials: Trials) -> None:
        super().__init__(inner.function, inner.settings)
        self._inner, self._configs, self._trials = (
            inner,
            configs if callable(configs) else list(configs),
            trials,
        )
        self._winners: dict[Hashable, JITKernel] = {}

    def _choices(self, args: Any, kwargs: Mapping[str, Any]) -> list[dict[str, Any]]:
        """What the caller gives is not tuned."""
        configs = self._configs
        if callable(configs):
            configs = configs(*args, **kwargs) if inspect.signature(configs).parameters else configs()
        given = self.signature.bind_partial(*args, **kwargs).arguments
        choices = [{name: value for name, value in config.items() if name not in given} for config in configs]
        for name in {name for choice in choices for name in choice} - self.signature.parameters.keys():
            raise UserError(f"{self.place}: a configuration sets {name!r}, which is not a parameter.")
        return list({frozen(choice): choice for choice in choices}.values())

    @outside_dynamo
    def _winner(self, args: Any, kwargs: Mapping[str, Any], inputs: Sequence[Any] | None) -> JITKernel:
        key = frozen((args, kwargs))
        if key not in self._winners:
            make, choices = (
                functools.partial(self._inner.compile, *args, **kwargs),
                self._choices(args, kwargs),
            )
            trials = self._trials if inputs is None else replace(self._trials, supply_prog=lambda _: inputs)
            self._winners[key] = make() if choices == [{}] else _tune(make, choices, trials, self.place)
        return self._winners[key]

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        return self._winner(args, kwargs, _inputs.get())


class _TunedDirect(_Tuned):
    """It is timed on copies of the first call's arguments."""

    _inner: DirectFunction

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        given = self._inner.named(args, kwargs)
        inputs = [given[name] for name in self._inner.runtime_names if given.get(name) is not None]
        return self._winner((), self._inner.described(given), inputs or _inputs.get())

    def for_dynamo(self, *args: Any, **kwargs: Any) -> Any:
        return tuple((self._winner((), kwargs, _inputs.get()).config or {}).items())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self._inner.named(args, kwargs)
        config = (
            self.traced("for_dynamo", (), self._inner.described(given))
            if is_dynamo_compiling() and is_constant(self._inner.described(given))
            else self.compile(**given).config
        )
        return self._inner(**given, **dict(config or ()))


def _tuned(function: Any, configs: Any, trials: Trials, **settings: Any) -> _Tuned:
    inner = function if isinstance(function, Specializer) else jit(function, **settings)
    return (_TunedDirect if isinstance(inner, DirectFunction) else _Tuned)(inner, configs, trials)


def autotune(*, configs: Any, **trials: Any) -> Callable[[Any], Any]:
    """Goes above `jit`. `configs` is a list of keyword arguments, or a function of the call's arguments that gives one."""
    return functools.partial(_tuned, configs=configs, trials=Trials().updated(trials))


class AutoTuner:
    """The same in steps: `AutoTuner.from_kernel(function, configs).set_compile_args(out_idx=-1).run()`."""

    def __init__(self, kernel: Callable[..., Any], configs: Any) -> None:
        self._function, self._configs, self._trials = kernel, configs, Trials()
        self._settings: dict[str, Any] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Any) -> AutoTuner:
        return cls(kernel, configs)

    def set_compile_args(self, **settings: Any) -> AutoTuner:
        self._settings |= {
            name: settings.pop(name) for name in Settings.__dataclass_fields__ if name in settings
        }
        return self.set_profile_args(**settings)

    def set_profile_args(self, **trials: Any) -> AutoTuner:
        self._trials = self._trials.updated(trials)
        return self

    def run(self, **trials: Any) -> JITKernel:
        return _tuned(self._function, self._configs, self._trials.updated(trials), **self._settings).compile()
