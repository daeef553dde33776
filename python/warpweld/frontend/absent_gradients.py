"""A result that the loss does not depend on has no gradient. Autograd would fill a tensor with zeros in its place,
for the backward pass to read. For a huge one, such as the logits that a language model returns beside its loss, that
pass is translated once more without it."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, cast

import torch

from warpweld.compat import aot
from warpweld.frontend.islands import copied, plain_symbols
from warpweld.lowering.table import aten
from warpweld.trace import Step, TensorType, Trace, substitute, symbols_in

Run = Callable[[list[Any]], list[Any]]

LEAST_SPARED_BYTES = 128 << 20  # It takes a second translation, so it must save much.
_MOST_VARIANTS = 4


class AbsentGradients:
    """Runs a backward pass whose arriving gradients may be None."""

    def __init__(self, run: Run, trace: Trace, compile_variant: Callable[[Trace], Run]) -> None:
        self._run = run
        self._types = {
            step.target: step.type
            for step in trace.arguments
            if aot.is_arriving_gradient(step.name) and isinstance(step.type, TensorType)
        }
        self._sources = {
            symbol: (step.target, axis)
            for step in trace.arguments
            if step.target not in self._types
            for symbol, axis in plain_symbols(step.type)
        }
        hints = {symbol: known.hint for symbol, known in trace.known.items()}
        is_sized = all(symbols_in(type_) <= self._sources.keys() & hints for type_ in self._types.values())
        self._huge = {place for place, type_ in self._types.items() if is_sized and _is_huge(type_, hints)}
        self._variant = functools.lru_cache(_MOST_VARIANTS)(
            lambda places: compile_variant(_with_zeros(trace, places))
        )

    @property
    def may_spare(self) -> bool:
        return bool(self._huge) and len(self._types) > 1

    def __call__(self, arguments: list[Any]) -> list[Any]:
        absent = [place for place in self._types if arguments[place] is None]
        if not absent:
            return self._run(arguments)
        values = {
            symbol: arguments[place] if axis is None else arguments[place].shape[axis]
            for symbol, (place, axis) in self._sources.items()
        }
        spared = frozenset(self._huge.intersection(absent))
        for place in absent:
            type_ = self._types[place]
            arguments[place] = _zeros(_repeating(type_) if place in spared else type_, values)
        return (self._variant(spared) if spared else self._run)(arguments)


def _evaluated(sizes: Collection[Any], values: dict[Any, int]) -> list[int]:
    return [size if isinstance(size, int) else int(size.xreplace(values)) for size in sizes]


def _is_huge(type_: TensorType, hints: dict[Any, int]) -> bool:
    shape, strides = _evaluated(type_.shape, hints), _evaluated(type_.strides, hints)
    like = torch.empty_strided(shape, strides, dtype=type_.dtype, device="meta")
    return like.is_contiguous() and like.nbytes >= LEAST_SPARED_BYTES


def _repeating(type_: TensorType) -> TensorType:
    return dataclasses.replace(type_, strides=(0,) * len(type_.shape), offset=0)


def _zeros(type_: TensorType, values: dict[Any, int]) -> torch.Tensor:
    shape, strides = _evaluated(type_.shape, values), _evaluated(type_.strides, values)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return torch.zeros(max(span, 0), dtype=type_.dtype, device=type_.device).as_strided(shape, strides)


def _with_zeros(graph: Trace, places: Collection[int]) -> Trace:
    """These arguments then only tell their shapes."""
    steps: list[Step] = []
    copies: dict[Step, Step] = {}
    for step in graph.steps:
        steps.append(copy := copied(step, copies))
        if step.kind == "argument" and step.target in places:
            copy.type = _repeating(cast(TensorType, step.type))
            layout = {"memory_format": torch.contiguous_format}
            name = f"{step.name}_zeros"
            steps.append(Step("call", name, aten.zeros_like.default, step.type, (copy,), layout, (copy,)))
        copies[step] = steps[-1]
    steps.sort(key=lambda step: step.kind != "argument")
    return dataclasses.replace(
        graph, steps=steps, results=substitute(graph.results, Step, copies.__getitem__)
    )
