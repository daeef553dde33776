"""`warpweld.jit`: traces a function by running it on fake tensors, and so has no Dynamo on the call path."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields, is_dataclass
from decimal import Decimal
from typing import Any, TypeVar, cast, overload

import numpy
import torch
from torch import Tensor, nn

from warpweld import _core, compat
from warpweld.attention import FusingAttention, is_being_traced
from warpweld.compat import pytree
from warpweld.errors import UserError, notify_once
from warpweld.frontend import placement
from warpweld.frontend.captures import Captures, Substitution, explaining_errors, refusal
from warpweld.frontend.dry_run import Findings, rehearse, traced_changes
from warpweld.frontend.routes import compile_module
from warpweld.frontend.state import Attributes, Place, Snapshot, compares_by_identity
from warpweld.host import pytorch
from warpweld.options import Options

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_KEYS = 256


@overload
def jit(fn: Function, *, options: Mapping[str, Any] | None = None) -> Function: ...
@overload
def jit(*, options: Mapping[str, Any] | None = None) -> Callable[[Function], Function]: ...
def jit(fn: Any = None, *, options: Mapping[str, Any] | None = None) -> Any:
    """Compiles a function or a module anew for each layout of its tensors and each value of its other arguments.

    Python runs only while tracing. Tensors that `fn` finds elsewhere, such as a module's parameters, are read
    on each call and get gradients; all else that it finds there is frozen, but for modules' `training` flags.
    Tensors that it assigns to attributes are assigned on each call.
    """
    if fn is None:
        return functools.partial(jit, options=options)
    if not callable(fn):
        raise UserError(f"jit takes a function or a module, not a {type(fn).__name__}.")
    Options.parse(options)
    traces: dict[Any, list[_Trace]] = {}
    captures = Captures()
    call_key = functools.partial(_core.call_key, pytorch(), Tensor, nn.Parameter)

    def trace(args: Any, kwargs: Any, devices: tuple[torch.device, ...]) -> None:
        state = Snapshot()
        try:
            findings = rehearse(fn, args, kwargs, captures, state)
            if (found := call_key(args, kwargs, captures.current())) is None:
                return
            key, tensors = found
            flat = _Flattened(fn, (args, kwargs), tensors, captures, state, findings)
            run = _compile(flat, tensors, findings.values, Options.parse(options))
            if call_key(args, kwargs, captures.current())[0] != key:  # type: ignore[index]
                raise refusal("changes its arguments")
        except UserError:
            for change in state.changes():
                change.undo()
            raise
        if len(traces) == _MOST_KEYS:
            name = getattr(fn, "__name__", type(fn).__name__)
            notify_once(
                f"jit has traced {name} for {_MOST_KEYS} kinds of call. torch.compile can keep sizes and numbers dynamic."
            )
            del traces[next(iter(traces))]
        state_holds = _with_routes_to(findings.stores, compat.global_state_check())
        candidates = traces.setdefault(key, [])
        candidates.append(_Trace(run, state_holds, devices, captures.training(), _exact_check(key)))
        del candidates[:-_MOST_KEYS]

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and _is_this_thread_tracing():
            return fn(*args, **kwargs)
        try:
            found = call_key(args, kwargs, captures.current())
            if found is None:
                with compat.compile_lock:  # While another thread traces, the modules hold its stand-ins.
                    found = call_key(args, kwargs, captures.current())
            candidates = traces.get(found[0], ()) if found else ()
        except TypeError as error:
            raise UserError(
                f"jit takes tensors, hashable values, and lists, tuples and dicts of them: {error}."
            ) from None
        devices = compat.default_devices()
        if found is None or devices is None:
            reason = "an argument is not a plain, strided tensor"
            if devices is None:
                reason = "a mode or a function transform must see its operators"
            return placement.in_aten(lambda: fn(*args, **kwargs), reason, Options.parse(options))()
        for candidate in candidates:
            if (
                candidate.state_holds()
                and candidate.devices == devices
                and candidate.training == captures.training()
                and (candidate.is_exact is None or candidate.is_exact(found[0]))
            ):
                return candidate.run(found[1])

        with compat.compile_lock, compat.without_saved_tensor_hooks():
            trace(args, kwargs, devices)
        return call(*args, **kwargs)

    cast(Any, call).__wrapped_by_jit__ = fn
    return call


def _is_this_thread_tracing() -> bool:
    """PyTorch's flag is the whole process's. If another thread has set it, this waits until that has finished."""
    if torch.compiler.is_dynamo_compiling():
        return True
    with compat.compile_lock:
        return torch.compiler.is_compiling()


@dataclass(frozen=True, slots=True)
class _Trace:
    run: Callable[[list[Tensor]], Any]
    state_holds: Callable[[], bool]
    devices: tuple[torch.device, ...]
    training: list[bool]
    is_exact: Callable[[Any], bool] | None  # Takes a key that equals this trace's.


def _with_routes_to(stores: Sequence[Place], check: Callable[[], bool]) -> Callable[[], bool]:
    """A trace stores into the very objects that it found, so they must still be where they were."""
    steps = {place: held for store in stores for place, held in store.holder.route}
    if not steps:
        return check
    return lambda: check() and all(place.get() is held for place, held in steps.items())


def _exactly(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """Tells apart what compares equal and computes differently: 2 and 2.0, or 0.0 and -0.0, however deep they lie."""
    if isinstance(value, Tensor) or compares_by_identity(value):
        return id(value)
    if isinstance(value, float | complex | numpy.generic | range | Decimal):
        return type(value), repr(value)
    if id(value) in outer:
        return outer.index(id(value))
    inner = functools.partial(_exactly, outer=(*outer, id(value)))
    if isinstance(value, slice):
        return inner((value.start, value.stop, value.step))
    if isinstance(value, dict):
        return inner(tuple(value.items()))
    if isinstance(value, tuple | list | frozenset):
        return type(value), [inner(each) for each in value]
    if is_dataclass(value):
        return type(value), [inner(getattr(value, field.name, None)) for field in fields(value)]
    if attributes := Attributes(value).copy():
        return type(value), inner(attributes)
    return type(value), value if isinstance(value, Hashable) else id(value)


def _exact_check(key: Any) -> Callable[[Any], bool] | None:
    """The key has the types of a call's values and the bits of its floats. Other values are in it as they are."""
    doubtful = [
        (i, value, _exactly(value))
        for i, value in enumerate(key if isinstance(key, tuple) else ())
        if not isinstance(value, int | str | bytes | type | torch.device) and not compares_by_identity(value)
    ]

    def is_exact(other: Any) -> bool:
        for i, value, exactly in doubtful:
            if other[i] is not value and _exactly(other[i]) != exactly:
                return False
        return True

    return is_exact if doubtful else None


@dataclass(frozen=True)
class _Position:
    index: int


class _Flattened(nn.Module):
    """The function, from a flat list of tensors to another: those that it returns, and those that it stores."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Any,
        tensors: Sequence[Tensor],
        captures: Captures,
        state: Snapshot,
        findings: Findings,
    ) -> None:
        super().__init__()
        positions = {id(tensor): _Position(i) for i, tensor in enumerate(tensors)}
        self.source = (fn, captures)  # In a tuple, or a module would become this one's child.
        self.arguments = pytree.tree_map_only(Tensor, lambda each: positions[id(each)], arguments)
        # Only while it is traced. Later calls, in ATen, are on real tensors, and store them themselves.
        self.positions: dict[int, _Position] = positions
        self.state: Snapshot | None = state
        self.stores, self.may_fuse = findings.stores, not findings.sees_gradients
        self.result: Any = None

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        fn, captures = self.source
        args, kwargs = pytree.tree_map_only(_Position, lambda each: tensors[each.index], self.arguments)

        def stand_in(tensor: Tensor) -> Tensor:
            return tensors[self.positions[id(tensor)].index] if id(tensor) in self.positions else tensor

        with FusingAttention() if is_being_traced() and self.may_fuse else nullcontext():
            result = Substitution(stand_in).call(fn, args, kwargs, captures)
        stored = pytree.tree_map_only(Tensor, stand_in, [place.get() for place in self.stores])
        self.clean_up()
        outputs: list[Tensor] = []

        def position_of(output: Tensor) -> _Position:
            outputs.append(output)
            return _Position(len(outputs) - 1)

        leaves, structure = pytree.tree_flatten((result, stored) if stored else result)
        self.result = [position_of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
        return outputs

    def clean_up(self) -> list[Place]:
        """Takes the trace's tensors out of the user's objects, and says where they were."""
        changes = traced_changes(self.state) if self.state else []
        for change in changes:
            change.undo()
        return [change.place for change in changes]


def _compile(
    flat: _Flattened, tensors: list[Tensor], values: list[Tensor], options: Options
) -> Callable[[list[Tensor]], Any]:
    reason = placement.reason_for_aten(values)
    try:
        with explaining_errors():
            compiled = (
                placement.in_aten(flat, reason, options) if reason else compile_module(flat, tensors, options)
            )
    finally:
        of_backward = flat.clean_up()
        flat.positions, flat.state = {}, None
    stored = {place.identity for place in flat.stores}  # A checkpoint stores them again.
    for place in of_backward:
        if place.identity not in stored:
            raise refusal(f"stores a tensor in {place.name} during the backward pass, as a hook may")
    if not reason and flat.result[1].is_leaf() and isinstance(flat.result[0][0], _Position):
        return lambda tensors: compiled(*tensors)[0]

    def run(tensors: list[Tensor]) -> Any:
        outputs = compiled(*tensors)
        leaves, structure = flat.result
        return structure.unflatten(
            [outputs[leaf.index] if isinstance(leaf, _Position) else leaf for leaf in leaves]
        )

    def run_and_store(tensors: list[Tensor]) -> Any:
        result, values = run(tensors)
        for place, value in zip(flat.stores, values, strict=True):
            place.set(value)
        return result

    return run_and_store if flat.stores else run
