"""Dynamo's conversion of a Python frame into guards, a graph and new bytecode, without `torch.compile` around it."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, cast
from unittest import mock

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import convert_frame, eval_frame, guards, pgo
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import builder

from warpweld import compat
from warpweld.compat import missing_guards, python_values

# Makes Dynamo, or nothing, watch the frames that this thread enters, and returns what did before.
set_frame_hook: Callable[[Any], Any] = set_eval_frame

_MOST_VERSIONS = 64  # Of one piece. Each call tries their guards in turn.
_MOST_FAILURES = 2

_SETTINGS = {
    "allow_rnn": True,  # Or Dynamo would give up all of a frame that holds one.
    "assume_static_by_default": True,
    "automatic_dynamic_local_pgo": False,
    "disable": False,
    "error_on_recompile": False,
    "optimize_ddp": False,
    "record_runtime_overhead": False,
    "suppress_errors": False,
    # This module's callers set their own limits.
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
}


class Untraceable(Exception):
    """Dynamo cannot make one graph of a call. Nothing has run."""


@dataclass
class History:
    """What earlier conversions have seen. By it, a later one leaves open what keeps changing."""

    numbers: Any = None  # Dynamo's own record, which torch.compile keeps for the whole process.
    lengths: python_values.Lengths = field(default_factory=python_values.Lengths)


def _around(owner: type, name: str, wrapper: Callable[..., Any]) -> Any:
    """For a while, `wrapper` takes the calls of a method, with the method, or None, as its first argument."""
    stock = getattr(owner, name, None)

    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    is_static = isinstance(vars(owner).get(name), staticmethod)
    return mock.patch.object(owner, name, staticmethod(method) if is_static else method, create=True)


def _guard_inlined_hooks(stock: Any, *arguments: Any) -> None:
    """Hooks on saved tensors need no guard unless they are in the graph. This one runs Python in each call."""
    if compat.has_saved_tensor_hooks():
        stock(*arguments)


@contextlib.contextmanager
def _converting(history: History, is_symbolic: bool) -> Iterator[None]:
    """Changes Dynamo for one conversion. Its lock keeps every other one out."""
    config: Any = torch._dynamo.config
    settings = _SETTINGS | missing_guards.SETTINGS | python_values.SETTINGS
    settings["automatic_dynamic_shapes"] = is_symbolic
    with compat.compile_lock, contextlib.ExitStack() as stack:
        eval_frame.TorchPatcher.patch()
        # A release that lacks a setting lacks what it chooses.
        stack.enter_context(
            config.patch({name: settings[name] for name in settings if hasattr(config, name)})
        )
        for wrapper in (*missing_guards.wrappers(), *python_values.wrappers(history.lengths)):
            stack.enter_context(_around(*wrapper))
        stack.enter_context(
            _around(guards.GuardBuilder, "AUTOGRAD_SAVED_TENSORS_HOOKS", _guard_inlined_hooks)
        )
        if is_symbolic:  # Dynamo would keep the integers in globals and modules constant.
            stack.enter_context(mock.patch.object(builder, "is_int_specialization_case", lambda *_: False))
        stack.enter_context(mock.patch.object(pgo, "_CODE_STATE", history.numbers))
        try:
            yield
        finally:
            history.numbers = pgo._CODE_STATE


def _cause(error: Exception) -> str:
    """In a line. A warning that the user has made an error is raised instead."""
    inner = getattr(error, "inner_exception", error)
    if isinstance(inner, Warning):
        raise inner from None
    return compat.in_short(str(inner)) or type(inner).__name__


# A whole call


@dataclass(frozen=True, slots=True)
class Capture:
    holds: Callable[[dict[str, Any]], bool]  # Takes the arguments of `run`, by the names fn, args and kwargs.
    run: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
    known_by_address: list[Any]  # While these live, no other object can pass their guards.


def _call(fn: Any, args: Any, kwargs: Any, bait: Any = torch.nn.Module) -> Any:
    """Dynamo would skip a frame that holds nothing of PyTorch's."""
    return fn(*args, **kwargs)


class _Converted(BaseException):
    """Ends a call before its first instruction."""


def capture(
    fn: Any, args: Any, kwargs: Any, backend: compat.Backend, history: History, is_symbolic: bool
) -> Capture:
    """Runs nothing, and leaves nothing in Dynamo's caches or in the user's globals."""
    scope = {"__name__": __name__, "__builtins__": __builtins__}
    routes: list[Callable[..., Any]] = []
    known: list[Any] = []

    def compile_graph(module: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        routes.append(backend(module, inputs))
        return routes[-1]

    def keep(manager: Any, value: Any, *unused: Any) -> int:
        known.append(value)
        return id(value)

    def convert(frame: Any, *unused: Any) -> None:
        converter = convert_frame.catch_errors_wrapper(
            convert_frame.convert_frame_assert(compile_graph), Hooks()
        )
        with (
            _converting(history, is_symbolic),
            mock.patch.object(guards.CheckFunctionManager, "id_ref", keep),
        ):
            raise _Converted(converter(frame, None, {}).guarded_code)

    entry = FunctionType(_call.__code__.replace(), scope, argdefs=_call.__defaults__)
    hook = set_frame_hook(convert)
    try:
        entry(fn, args, kwargs)
    except _Converted as converted:
        set_frame_hook(hook)
        (guarded,) = converted.args
    except Exception as error:
        set_frame_hook(hook)
        raise Untraceable(_cause(error)) from None
    finally:
        set_frame_hook(hook)
    if guarded is None:
        raise Untraceable("Dynamo skips it")

    # Dynamo wraps a graph so as to lift its hook, which takes a microsecond. No hook is set here.
    scope |= {name: route for name, value in scope.items() for route in routes if _wraps(value, route)}
    run = FunctionType(guarded.code, scope, argdefs=_call.__defaults__)
    return Capture(guarded.guard_manager.root.check, run, known)


def _wraps(value: Any, function: Any) -> bool:
    return isinstance(value, FunctionType) and vars(value).get("__wrapped__") is function


# A call with graph breaks


class Pieces:
    """Compiles each frame that a call enters, from one graph break to the next, as `torch.compile` does.

    The results lie in Dynamo's cache, where only this object finds them.
    """

    def __init__(self, backend: compat.Backend, on_giving_up: Callable[[str], None]) -> None:
        converter = convert_frame.convert_frame(backend, Hooks())
        self._converter = convert_frame.catch_errors_wrapper(converter, Hooks())
        self._on_giving_up = on_giving_up

    def run(self, fn: Any, args: Any, kwargs: Any) -> Any:
        hook = set_frame_hook(self)
        try:
            return fn(*args, **kwargs)
        finally:
            set_frame_hook(hook)

    def __call__(self, frame: Any, cached: Any, of_code: dict[Any, Any]) -> Any:
        """Dynamo's hook calls this if no version in the cache suits a frame."""
        piece = of_code.setdefault(self, _Piece())
        not_now = ConvertFrameReturn(apply_to_code=False)  # A lasting refusal would bind torch.compile too.
        if piece.versions == _MOST_VERSIONS or piece.failures == _MOST_FAILURES:
            self._on_giving_up(f"{frame.f_code.co_name} {piece.cause}")
            return not_now
        try:
            with _converting(piece.history, is_symbolic=piece.versions > 0):
                converted = self._converter(frame, cached, {})
        except Exception as error:
            piece.failures, piece.cause = piece.failures + 1, f"cannot be traced ({_cause(error)})"
            return not_now
        if converted.guarded_code is not None:
            piece.versions += 1
            # Towards its limit, torch.compile counts only the versions that were made for the frame's own objects.
            cast(Any, converted.guarded_code.guard_manager).id_matched_objs["<jit>"] = weakref.ref(self)
        return converted


@dataclass
class _Piece:
    history: History = field(default_factory=History)
    versions: int = 0
    failures: int = 0
    cause: str = f"has been traced {_MOST_VERSIONS} times"
