"""The values that Dynamo treats otherwise than Python does. Under `jit` each is a constant, or breaks the graph.

Each function here stands around a method of Dynamo's while `jit` traces, and gets that method as `stock`.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Sized
from typing import Any, NoReturn

import numpy
import torch
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import ConstantVariable, VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
from torch._dynamo.variables.torch_function import can_dispatch_torch_function
from torch.utils import _pytree as pytree
from torch.utils._device import _device_constructors

# Dynamo would make tensors of NumPy's scalars, and those promote otherwise.
SETTINGS = {"trace_numpy": False}

_NUMPY_SCALARS = (numpy.bool_, numpy.int32, numpy.int64, numpy.float32, numpy.float64)
_TAKE_NUMPYS_DTYPE = (torch.tensor, torch.as_tensor, torch.asarray)
_RECURRENT_LAYERS = (torch.lstm, torch.gru, torch.rnn_relu, torch.rnn_tanh)
_MOST_GROWTH = 2


class Lengths:
    """Finds the lists that grow from call to call, such as logs. A guard on their length would never hold again."""

    def __init__(self) -> None:
        # For each name: an address, a length, and how often that has grown.
        self._seen: dict[str, tuple[int, int, int]] = {}

    def keeps_growing(self, name: str, items: Sized) -> bool:
        address, length, growth = self._seen.get(name, (0, 0, 0))
        if growth < _MOST_GROWTH:
            growth = growth + (len(items) > length) if address == id(items) else 0
            self._seen[name] = id(items), len(items), growth
        return growth == _MOST_GROWTH


def wrappers(lengths: Lengths) -> list[tuple[type, str, Callable[..., Any]]]:
    return [
        (VariableBuilder, "_wrap", functools.partial(_wrap, lengths)),
        (ConstantVariable, "is_base_literal", _is_literal),
        (ConstantVariable, "__init__", _init_constant),
        (SubgraphTracer, "create_proxy", _record_call),
        (WrapperUserFunctionVariable, "call_function", _call_cached),
        (TorchInGraphFunctionVariable, "torch_function_override_enabled", _meets_modes),
    ]


def _break_graph(cause: str) -> NoReturn:
    unimplemented(gb_type=cause, context="", explanation="", hints=[])


class _Opaque(VariableTracker):
    """Any use of it breaks the graph."""

    def __init__(self, value: Any, **named: Any) -> None:
        super().__init__(**named)
        self.value = value

    def python_type(self) -> type:
        return type(self.value)


class _Pure(_Opaque):
    """A function that Dynamo cannot enter, but whose result follows from its arguments."""

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        return _folded(self.value, args, kwargs, f"numpy.{self.value.__name__} is given more than numbers")


def _folded(fn: Callable[..., Any], args: Any, kwargs: Any, otherwise: str) -> Any:
    """The result of a call that takes and gives only immutable constants."""
    given = [*args, *kwargs.values()]
    if all(each.is_python_constant() and _is_immutable(each.as_python_constant()) for each in given):
        with contextlib.suppress(Exception):  # The real call raises it again.
            result = fn(
                *(each.as_python_constant() for each in args),
                **{name: each.as_python_constant() for name, each in kwargs.items()},
            )
            if _is_immutable(result):
                return ConstantVariable.create(result)
    _break_graph(otherwise)


def _is_immutable(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_immutable, value))
    return bool(ConstantVariable.is_base_literal(value))


def _wrap(lengths: Lengths, stock: Any, self: Any, value: Any) -> Any:
    if type(value) in _NUMPY_SCALARS:
        self.install_guards(GuardBuilder.EQUALS_MATCH)
        return ConstantVariable.create(value, source=self.source)
    if type(value) is numpy.ufunc or value is numpy.prod:
        self.install_guards(GuardBuilder.ID_MATCH)
        return _Pure(value, source=self.source)
    is_growing = type(value) in (list, deque) and lengths.keeps_growing(self.source.name, value)
    if is_growing or issubclass(type(value), numpy.generic | numpy.ndarray):
        self.install_guards(GuardBuilder.TYPE_MATCH)
        return _Opaque(value, source=self.source)
    return stock(self, value)


def _is_literal(stock: Any, value: Any) -> bool:
    return type(value) in _NUMPY_SCALARS or stock(value)


def _init_constant(stock: Any, self: Any, value: Any = None, **named: Any) -> None:
    stock(self, value, **named)
    if type(value) in _NUMPY_SCALARS:
        self.value = value  # Dynamo has made a Python number of it.


def _record_call(stock: Any, self: Any, kind: str, target: Any, *operands: Any, **named: Any) -> Any:
    """A graph holds Python's numbers. Few operators make a difference between those and NumPy's."""
    if (
        target in _RECURRENT_LAYERS
    ):  # Traced, each step would be kernels of its own, where eager calls cuDNN once.
        _break_graph("It calls a recurrent layer")
    if any(type(each) in _NUMPY_SCALARS for each in pytree.tree_leaves((operands, named))):
        if target in _TAKE_NUMPYS_DTYPE:
            _break_graph("A tensor is made of NumPy's scalars")
        operands, named = pytree.tree_map_only(_NUMPY_SCALARS, lambda each: each.item(), (operands, named))
    return stock(self, kind, target, *operands, **named)


def _call_cached(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo would run a function under `functools.lru_cache` anew, and so miss the objects in its cache."""
    wrapper = self.wrapper_obj
    if not hasattr(wrapper, "cache_info") or str(wrapper.__module__).partition(".")[0] == "torch":
        return stock(self, tx, args, kwargs)
    if tx.symbolic_torch_function_state.in_torch_function_mode():  # Dynamo has lifted it for now.
        _break_graph("An lru_cache is called under a default device")
    return _folded(wrapper, [*self.self_args(), *args], kwargs, "An lru_cache holds more than constants")


def _meets_modes(stock: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo would give the default device to `zeros` and a few more, but not to `arange` or `randn`."""
    is_factory = self.get_function() in _device_constructors()
    return can_dispatch_torch_function(tx, args, kwargs) if is_factory else stock(self, tx, args, kwargs)
