"""What the functions under `T.jit` and `T.autotune` share: they turn Python's values into a kernel."""

from __future__ import annotations

import builtins
import enum
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from warpweld import host
from warpweld.errors import UserError
from warpweld.tile import tracing
from warpweld.tile.kernel import JITKernel
from warpweld.tile.values import DataType, Symbol, Value

_PLAIN_TYPES = frozenset((int, str, type(None)))
_by_serial: weakref.WeakValueDictionary[int, Specializer] = weakref.WeakValueDictionary()
_serials = itertools.count()


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def frozen(value: Any) -> Any:
    """A key that tells apart what a kernel could, such as 1, 1.0 and True."""
    if isinstance(value, tuple | list):
        return tuple([each if type(each) in _PLAIN_TYPES else frozen(each) for each in value])
    if isinstance(value, dict):
        return (dict, *[(name, frozen(each)) for name, each in value.items()])
    if isinstance(value, Symbol):
        return Symbol, value.name, value.dtype
    if isinstance(value, Value) or hasattr(value, "__dlpack__"):  # Their `==` gives no truth value.
        return _Identity(value)
    has_own_hash = any("__hash__" in vars(each) for each in type(value).__mro__[:-1])
    if not has_own_hash and hasattr(value, "__dict__"):  # It may have changed since.
        return value, frozen({name: each for name, each in vars(value).items() if is_constant(each)})
    if isinstance(value, Hashable):
        return type(value), value.hex() if isinstance(value, float) else value
    if isinstance(value, set) or hasattr(value, "__dict__"):
        return type(value), frozenset(value) if isinstance(value, set) else frozen(vars(value))
    raise UserError(f"a kernel cannot be specialized for a {type(value).__name__}, which cannot be hashed.")


def is_constant(value: Any) -> bool:
    """Whether Dynamo can take it as one. Any other object breaks the graph."""
    if isinstance(value, tuple | list | dict):
        return all(is_constant(each) for each in (value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, (int, float, str, Symbol, torch.dtype, enum.Enum, FunctionType))


def _packed(value: Any) -> Any:
    """As a constant of Dynamo's, which it guards on. Each part is a pair of a kind and what there is to know."""
    if isinstance(value, DataType):
        return "dtype", value.name
    if isinstance(value, Symbol):
        return "size", (value.name, value.dtype.name)
    if isinstance(value, dict):
        return "dict", tuple([_packed(item) for item in value.items()])
    if isinstance(value, tuple | list):
        return "list" if isinstance(value, list) else "tuple", tuple([_packed(each) for each in value])
    return "plain", host.specialized(value) if isinstance(value, int | float) else value


def _unpacked(packed: Any) -> Any:
    kind, value = packed
    if kind in ("dict", "list", "tuple"):
        return getattr(builtins, kind)([_unpacked(each) for each in value])
    if kind == "size":
        return Symbol(value[0], DataType(value[1]))
    return DataType(value) if kind == "dtype" else value


@host.constant_for_dynamo
def _untraced(serial: int, method: str, packed: Any) -> Any:
    args, kwargs = _unpacked(packed)
    return getattr(_by_serial[serial], method)(*args, **kwargs)


def _call_traced(handle: tracing.Handle, *args: Any, **kwargs: Any) -> Any:
    return tracing.call(handle, args, kwargs)


class Specializer:
    def __init__(self, function: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.settings, self.signature = function, dict(settings), inspect.signature(function)
        self._serial = next(_serials)
        _by_serial[self._serial] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and is_constant((args, kwargs)):
            return functools.partial(_call_traced, self.traced("for_dynamo", args, kwargs))
        return self.compile(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. Nothing runs."""
        raise NotImplementedError

    def __deepcopy__(self, memo: Any) -> Specializer:
        return self

    @property
    def place(self) -> str:
        code = getattr(self.function, "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(self.function)

    def for_dynamo(self, *args: Any, **kwargs: Any) -> Any:
        """What a traced call needs, as constants."""
        return self.compile(*args, **kwargs).handle

    def traced(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Has Dynamo run a method once, and not look into it."""
        return _untraced(self._serial, method, _packed((args, kwargs)))

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def par_compile(self, configs: Iterable[Any], num_workers: int | None = None) -> list[JITKernel]:
        """A kernel for each dict or tuple of arguments, with NVRTC at work on several at once."""
        kernels = [
            self.compile(**each) if isinstance(each, Mapping) else self.compile(*each) for each in configs
        ]
        with ThreadPoolExecutor(num_workers) as pool:
            list(pool.map(JITKernel.get_binaries, kernels))
        return kernels
