"""What the functions under `T.jit` and `T.autotune` share: they turn Python's values into a kernel."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch.compiler import is_dynamo_compiling

from warpweld import host
from warpweld.errors import UserError
from warpweld.tile import tracing
from warpweld.tile.kernel import JITKernel
from warpweld.tile.values import Value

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
    if isinstance(value, Value) or hasattr(value, "__dlpack__"):  # Their `==` gives no truth value.
        return _Identity(value)
    if isinstance(value, Hashable):
        return type(value), value.hex() if isinstance(value, float) else value
    if isinstance(value, set) or hasattr(value, "__dict__"):
        return type(value), frozenset(value) if isinstance(value, set) else frozen(vars(value))
    raise UserError(f"a kernel cannot be specialized for a {type(value).__name__}, which cannot be hashed.")


@host.constant_for_dynamo
def _untraced(
    serial: int, method: str, args: Sequence[Any], names: Sequence[str], values: Sequence[Any]
) -> Any:
    return getattr(_by_serial[serial], method)(*args, **dict(zip(names, values, strict=True)))


def _call_traced(handle: tracing.Handle, *args: Any, **kwargs: Any) -> Any:
    return tracing.call(handle, args, kwargs)


def _fixed(value: Any) -> Any:
    """Has Dynamo specialize on an integer that it has made symbolic."""
    if isinstance(value, tuple | list):
        return tuple([_fixed(each) for each in value])
    return operator.index(value) if isinstance(value, int) and not isinstance(value, bool) else value


class Specializer:
    def __init__(self, function: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function, self.settings, self.signature = function, dict(settings), inspect.signature(function)
        self._serial = next(_serials)
        _by_serial[self._serial] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return functools.partial(_call_traced, self.traced("for_dynamo", args, kwargs))
        return self.compile(*args, **kwargs)

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. Nothing runs."""
        raise NotImplementedError

    @property
    def place(self) -> str:
        code = getattr(self.function, "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(self.function)

    def for_dynamo(self, *args: Any, **kwargs: Any) -> Any:
        """What a traced call needs, as constants."""
        return self.compile(*args, **kwargs).handle

    def traced(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Has Dynamo run a method once, and not look into it."""
        return _untraced(self._serial, method, _fixed(args), tuple(kwargs), _fixed(tuple(kwargs.values())))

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
