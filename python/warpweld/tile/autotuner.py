"""Chooses among a kernel's configurations by timing them."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from warpweld.errors import UserError
from warpweld.host import count_dispatch_modes, is_emulating, outside_dynamo
from warpweld.tile import tracing
from warpweld.tile.direct import DirectFunction
from warpweld.tile.factory import jit
from warpweld.tile.kernel import JITKernel
from warpweld.tile.profiler import Supply, copies, do_bench
from warpweld.tile.settings import Settings, check_keywords
from warpweld.tile.specializing import Specializer, frozen, is_constant
from warpweld.tile.spelling import suggestion

__all__ = ["AutoTuner", "autotune", "jit", "set_autotune_inputs"]

Config = Mapping[str, Any]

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
    supply_type: Supply | None = None
    supply_prog: Callable[..., Sequence[Any]] | None = None
    ref_prog: Callable[..., Any] | None = None
    skip_check: bool = False
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    manual_check_prog: Callable[[list[Any], list[Any]], Any] | None = None
    timeout: float | None = None
    cache_input_tensors: bool = True
    keys: Sequence[str] = ()

    def updated(self, given: Mapping[str, Any]) -> Trials:
        check_keywords(given, self.__dataclass_fields__)
        return replace(self, **given)

    def inputs_for(self, kernel: JITKernel) -> Sequence[Any]:
        return (
            self.supply_prog(kernel.inputs)
            if self.supply_prog
            else kernel.get_profiler(self.supply_type).inputs()
        )

    def check(self, kernel: JITKernel, inputs: Sequence[Any]) -> None:
        if not self.ref_prog or self.skip_check:
            return
        if self.manual_check_prog:
            kernel.get_profiler().manual_assert_close(self.ref_prog, inputs, self.manual_check_prog)
        else:
            kernel.get_profiler().assert_allclose(
                self.ref_prog, inputs, self.atol, self.rtol, self.max_mismatched_ratio
            )

    def time(self, function: Callable[..., Any], inputs: Sequence[Any]) -> float:
        """In the emulator it is not a number."""
        if is_emulating():
            return math.nan
        return float(do_bench(functools.partial(function, *copies(inputs)), self.warmup, self.rep, "median"))


class _Contest:
    """Among configurations. One that does not compile, or whose result is wrong, is passed over."""

    def __init__(self, make: Callable[..., JITKernel], configs: Sequence[Config], trials: Trials) -> None:
        self._trials = trials
        self._failures: list[str] = []
        self._entries: list[tuple[Config, JITKernel, Sequence[Any]]] = []
        supplied: dict[str, Sequence[Any]] = {}  # Kernels with the same parameters share their inputs.
        for config in configs:
            with self._attempting(config):
                kernel = make(**config)
                parameters = repr([(getattr(each, "shape", None), each.dtype) for each in kernel.inputs])
                if parameters not in supplied:
                    supplied[parameters] = trials.inputs_for(kernel)
                self._entries.append((config, kernel, supplied[parameters]))

    @contextmanager
    def _attempting(self, config: Config) -> Iterator[None]:
        try:
            yield
        except (UserError, AssertionError) as error:
            self._failures.append(f"{dict(config)}: {error}")

    def _finishers(self) -> Iterator[tuple[JITKernel, Sequence[Any]]]:
        for config, kernel, inputs in self._entries:
            with self._attempting(config):
                kernel.get_kernel_source(*inputs)
                self._trials.check(kernel, inputs)
                tuned = copy.copy(kernel)
                tuned.config, tuned.latency = dict(config), self._trials.time(kernel, inputs)
                yield tuned, inputs

    def winner(self, place: str) -> JITKernel:
        if is_emulating():
            best = next(self._finishers(), None)
        else:
            with ThreadPoolExecutor() as pool:  # NVRTC works on all at once, and ends before any is timed.
                for _, kernel, inputs in self._entries:
                    pool.submit(kernel.get_binaries, *inputs)
            best = min(self._finishers(), key=lambda each: each[0].latency or 0, default=None)
        if best is None:
            summary = f"{place}: none of the {len(self._failures)} configurations works."
            raise UserError("\n".join([summary, *self._failures[:5]]))
        kernel, inputs = best
        kernel.ref_latency = (
            self._trials.time(self._trials.ref_prog, inputs) if self._trials.ref_prog else None
        )
        return kernel


def _outside_any_trace(work: Callable[[], JITKernel]) -> JITKernel:
    """A tracer's fake tensors are its own thread's."""
    if not count_dispatch_modes():
        return work()
    choose_gpu = (
        None if is_emulating() else functools.partial(torch.cuda.set_device, torch.cuda.current_device())
    )
    with ThreadPoolExecutor(1, initializer=choose_gpu) as pool:
        return pool.submit(copy_context().run, work).result()


class _Tuned(Specializer):
    def __init__(self, inner: Specializer, configs: Any, trials: Trials) -> None:
        super().__init__(inner.function, inner.settings)
        self._inner, self._trials = inner, trials
        self._configs = configs if callable(configs) else list(configs)
        self._winners: dict[Hashable, JITKernel] = {}

    def _choices(self, args: Any, kwargs: Mapping[str, Any]) -> list[dict[str, Any]]:
        """What the caller gives is not tuned."""
        configs = self._configs
        if callable(configs):
            configs = configs(*args, **kwargs) if inspect.signature(configs).parameters else configs()
        given = {*self.signature.bind_partial(*args).arguments, *kwargs}
        choices = [{name: value for name, value in config.items() if name not in given} for config in configs]
        for name in {name for choice in choices for name in choice} - self.signature.parameters.keys():
            raise UserError(
                f"{self.place}: a configuration sets {name!r}, which is not a parameter.{suggestion(name, self.signature.parameters)}"
            )
        return list({frozen(choice): choice for choice in choices}.values())

    def _winner(
        self, key: Hashable, args: Any, kwargs: Mapping[str, Any], inputs: Sequence[Any] | None
    ) -> JITKernel:
        if key in self._winners:
            return self._winners[key]
        make = functools.partial(self._inner.compile, *args, **kwargs)
        choices = self._choices(args, kwargs)
        if choices == [{}]:
            return self._winners.setdefault(key, make())
        trials = self._trials if inputs is None else replace(self._trials, supply_prog=lambda _: inputs)
        winner = _outside_any_trace(lambda: _Contest(make, choices, trials).winner(self.place))
        return self._winners.setdefault(key, winner)

    @outside_dynamo
    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        return self._winner(frozen((args, kwargs)), args, kwargs, _inputs.get())


class _TunedDirect(_Tuned):
    """It is timed on copies of the first call's arguments. Calls that differ only in dynamic sizes share the choice."""

    _inner: DirectFunction

    @outside_dynamo
    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        inner, given = self._inner, self._inner.named(args, kwargs)
        described = inner.described(given)
        if (winner := self._winners.get(key := frozen(described))) is not None:
            return winner
        inputs = [given[name] for name in inner.runtime_names if given.get(name) is not None]
        are_real = bool(inputs) and not any(
            tracing.is_watched(each) or type(each) is tuple for each in inputs
        )
        shared_key = "masked", frozen(inner.masked(described, inner.origins(**described)))
        winner = self._winner(shared_key, (), given, inputs if are_real else _inputs.get())
        return self._winners.setdefault(key, winner)

    def for_dynamo(self, *args: Any, **kwargs: Any) -> Any:
        return tuple((self.compile(**kwargs).config or {}).items())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = self._inner.named(args, kwargs)
        if is_dynamo_compiling() and is_constant(described := self._inner.described(given)):
            return self._inner(**given, **dict(self.traced("for_dynamo", (), described)))
        return self._inner(**given, **(self.compile(**given).config or {}))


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
