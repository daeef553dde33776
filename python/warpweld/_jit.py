"""`warpweld.jit`: Dynamo traces a call, and later calls check its guards and run its bytecode, with no hook between."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast, overload

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling

from warpweld import _core, compat
from warpweld.backend import compile_graph
from warpweld.compat import default_devices, stance
from warpweld.compat.frames import Capture, History, Pieces, Untraceable, capture, set_frame_hook
from warpweld.errors import UserError, notify_once
from warpweld.frontend import exposed_gradients, placement
from warpweld.host import pytorch
from warpweld.options import Options

Function = TypeVar("Function", bound=Callable[..., Any])
Devices = tuple[torch.device, ...]

_MOST_TRACES = 256  # Of kinds of call, and of the traces of one kind.
_MOST_CONSTANT_TRACES = 3  # In a kind's later traces, the numbers and sizes that have changed are symbolic.
_MOST_SPOILED_TRACES = 8
_MOST_FAILURES = 2  # A first call often sets things up in ways that a second does not.


@overload
def jit(fn: Function, *, options: Mapping[str, Any] | None = None) -> Function: ...
@overload
def jit(*, options: Mapping[str, Any] | None = None) -> Callable[[Function], Function]: ...
def jit(fn: Any = None, *, options: Mapping[str, Any] | None = None) -> Any:
    """Compiles a function or a module anew for each layout of its tensors and each value of its other arguments.

    A call does what it does in eager PyTorch: all that `fn` reads is checked, and all that it changes is changed.
    What cannot be one graph runs in pieces, with a notice.
    """
    if fn is None:
        return functools.partial(jit, options=options)
    if not callable(fn):
        raise UserError(f"jit takes a function or a module, not a {type(fn).__name__}.")
    Options.parse(options)
    traces = _Traces(fn, dict(options or {}))

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return fn(*args, **kwargs)
        hook = set_frame_hook(None)
        if hook is not None:  # Dynamo has skipped this frame, but would enter the next.
            try:
                return call(*args, **kwargs)
            finally:
                set_frame_hook(hook)
        if stance() == "force_eager":
            return fn(*args, **kwargs)
        likely = traces.latest.successor
        if likely.devices == default_devices() and likely.holds({"fn": fn, "args": args, "kwargs": kwargs}):
            traces.latest = likely
            return likely.run(fn, args, kwargs)
        return traces.call(args, kwargs)

    wrapper = cast(Any, call)
    wrapper.__code__ = wrapper.__code__.replace()  # torch.compile limits how often it traces one code object.
    wrapper.__wrapped_by_jit__ = fn
    return wrapper


class _Trace:
    __slots__ = ("capture", "devices", "holds", "run", "successor")

    def __init__(self, capture: Capture, devices: Devices) -> None:
        self.capture, self.holds, self.run = capture, capture.holds, capture.run
        self.devices = devices  # The default ones. Dynamo's guard would see another thread's.
        self.successor = self  # The trace that came next last time. Most programs go round in a loop.


@dataclass
class _Kind:
    """The calls whose arguments have the same layouts and values. What they find elsewhere may differ."""

    devices: Devices
    traces: list[_Trace] = field(default_factory=list)  # The newest first.
    history: History = field(default_factory=History)
    spoiled: int = 0  # The traces whose guards the call itself has broken.
    failures: int = 0
    obstacle: str = ""  # To one graph.

    @property
    def is_worth_tracing(self) -> bool:
        return self.failures < _MOST_FAILURES and self.spoiled < _MOST_SPOILED_TRACES

    def find(self, scope: dict[str, Any]) -> _Trace | None:
        for each in self.traces:
            if each.holds(scope):
                return each
        return None


class _Traces:
    """Those of one function. Their guards alone say which is right for a call: a kind only narrows the search."""

    def __init__(self, fn: Callable[..., Any], options: dict[str, Any]) -> None:
        self.latest = _Trace(Capture(lambda scope: False, NotImplemented, []), ())
        self._fn, self._options = fn, options
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._kinds: dict[Hashable, _Kind] = {}
        self._call_key = functools.partial(_core.call_key, pytorch(), Tensor, nn.Parameter)

    def call(self, args: Any, kwargs: Any) -> Any:
        if (devices := default_devices()) is None:
            return self._in_eager(args, kwargs, "a mode or a function transform must see its operators")
        if (kind := self._kind_of(args, kwargs, devices)) is None:
            return self._in_eager(args, kwargs, "an argument is not a plain, strided tensor")
        scope = {"fn": self._fn, "args": args, "kwargs": kwargs}
        if found := kind.find(scope):
            return self._run(found, args, kwargs)
        if kind.is_worth_tracing and stance() == "eager_on_recompile":
            return self._fn(*args, **kwargs)
        if kind.is_worth_tracing and stance() == "fail_on_recompile":
            raise UserError(
                f"jit would trace {self._name} for this call, but the stance is 'fail_on_recompile'."
            )
        if kind.is_worth_tracing and (found := self._trace(kind, scope)):
            result = self._run(found, args, kwargs)
            if not found.holds(scope):
                kind.spoiled += 1
                kind.obstacle = "Each call changes what the next one reads"
            return result
        return self._in_pieces(kind, args, kwargs)

    def _run(self, trace: _Trace, args: Any, kwargs: Any) -> Any:
        self.latest.successor = trace
        self.latest = trace
        return trace.run(self._fn, args, kwargs)

    def _kind_of(self, args: Any, kwargs: Any, devices: Devices) -> _Kind | None:
        try:
            found = self._call_key(args, kwargs)
        except TypeError:  # An argument holds itself. All such calls are of one kind.
            found = None, []
        if found is None:
            return None
        key = found[0], devices
        try:
            kind = self._kinds.get(key)
        except TypeError:  # An argument has no hash. The key starts with the types and layouts.
            kind = self._kinds.get(key := (found[0][0], devices))
        if kind is not None:
            return kind
        with compat.compile_lock:
            if len(self._kinds) == _MOST_TRACES:
                self._announce_many()
                del self._kinds[next(iter(self._kinds))]
            return self._kinds.setdefault(key, _Kind(devices))

    def _trace(self, kind: _Kind, scope: dict[str, Any]) -> _Trace | None:
        backend = functools.partial(compile_graph, options=self._options)
        with compat.compile_lock:
            if found := kind.find(scope):  # Another thread has traced it meanwhile.
                return found
            is_symbolic = len(kind.traces) >= _MOST_CONSTANT_TRACES
            try:
                captured = capture(**scope, backend=backend, history=kind.history, is_symbolic=is_symbolic)
            except Untraceable as error:
                kind.obstacle = str(error)
                return None
            if len(kind.traces) == _MOST_TRACES:
                self._announce_many()
                oldest = kind.traces.pop()
                oldest.successor = oldest  # Or it would keep all later ones alive.
            kind.traces = [_Trace(captured, kind.devices), *kind.traces]
            return kind.traces[0]

    def _announce_many(self) -> None:
        notify_once(
            f"jit has traced {self._name} for {_MOST_TRACES} kinds of call. torch.compile can keep sizes and numbers dynamic."
        )

    def _in_pieces(self, kind: _Kind, args: Any, kwargs: Any) -> Any:
        result = _pieces(tuple(self._options.items())).run(self._fn, args, kwargs)
        if kind.failures < _MOST_FAILURES:  # Only now: a mistake that eager refuses has raised its own error.
            kind.failures += 1
            notify_once(
                f"jit cannot make one graph of {self._name} ({kind.obstacle}). "
                "It compiles the pieces that it can, and runs the rest in eager PyTorch."
            )
        return result

    def _in_eager(self, args: Any, kwargs: Any, reason: str) -> Any:
        run = functools.partial(self._fn, *args, **kwargs)
        return run() if _is_being_traced() else placement.in_aten(run, reason, Options.parse(self._options))()


def _is_being_traced() -> bool:
    """As by torch.export. PyTorch's flag is the whole process's: if another thread has set it, this waits."""
    if not torch.compiler.is_compiling():
        return False
    with compat.compile_lock:
        return torch.compiler.is_compiling()


@functools.cache
def _pieces(named_options: tuple[tuple[str, Any], ...]) -> Pieces:
    options = dict(named_options)

    def compile_piece(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if not (exposed := exposed_gradients.results_with_dependents(module.graph)):
            return compile_graph(module, inputs, options=options)
        if not exposed_gradients.switches_modes(module.graph):
            return exposed_gradients.cut_after(module, exposed, functools.partial(jit, options=options))
        reason = "it switches modes, and the Python after it may look at a gradient inside it"
        return lambda *args: placement.in_aten(module, reason, Options.parse(options))(*args)

    return Pieces(compile_piece, lambda reason: placement.announce_aten(reason, Options.parse(options)))
