"""`warpweld.jit`: traces a function by running it on fake tensors, and so has no Dynamo on the call path."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from warpweld import _core
from warpweld.attention import FusingAttention, is_being_traced
from warpweld.errors import UserError, notify_once
from warpweld.frontend import compat, placement
from warpweld.frontend.autograd import compile_module
from warpweld.frontend.compat import pytree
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
    """
    if fn is None:
        return functools.partial(jit, options=options)
    if not callable(fn):
        raise UserError(f"jit takes a function or a module, not a {type(fn).__name__}.")
    Options.parse(options)
    traces: dict[Any, list[_Trace]] = {}
    captures = _Captures()
    call_key = functools.partial(_core.call_key, pytorch(), Tensor, nn.Parameter)

    def trace(args: Any, kwargs: Any) -> None:
        values = _discover(fn, args, kwargs, captures)
        key, tensors = call_key(args, kwargs, captures.current()) or (None, None)
        if tensors is None:
            return
        run = _compile(
            _Flattened(fn, (args, kwargs), tensors, captures), tensors, values, Options.parse(options)
        )
        if len(traces) == _MOST_KEYS:
            notify_once(
                f"jit has traced {getattr(fn, '__name__', type(fn).__name__)} for {_MOST_KEYS} kinds of call. torch.compile can keep sizes and numbers dynamic."
            )
            del traces[next(iter(traces))]
        traces.setdefault(key, []).append(_Trace(run, compat.global_state_check(), captures.training()))

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and _is_this_thread_tracing():
            return fn(*args, **kwargs)
        try:
            found = call_key(args, kwargs, captures.current())
            candidates = traces.get(found[0], ()) if found else ()
        except TypeError as error:
            raise UserError(
                f"jit takes tensors, hashable values, and lists, tuples and dicts of them: {error}."
            ) from None
        if found is None or compat.is_in_forward_mode():
            reason = "an argument is not a plain, strided tensor"
            return placement.in_aten(lambda: fn(*args, **kwargs), reason, Options.parse(options))()
        for candidate in candidates:
            if candidate.state_holds() and candidate.training == captures.training():
                return candidate.run(found[1])

        with compat.compile_lock:
            trace(args, kwargs)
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
    training: list[bool]


class _Captures:
    """The modules and tensors that a function uses without being given them."""

    def __init__(self) -> None:
        self.modules: dict[nn.Module, None] = {}
        self.slots: list[tuple[dict[str, Any], str]] = []  # Of parameters and buffers, which may be replaced.
        self.loose: list[Tensor] = []

    def add_module(self, root: nn.Module) -> None:
        for module in () if root in self.modules else root.modules():
            if module not in self.modules:
                self.modules[module] = None
                self.slots += [(owner, name) for owner in compat.tensor_slots(module) for name in owner]

    def current(self) -> list[Tensor | None]:
        return [*self.loose, *[owner[name] for owner, name in self.slots]] if self.slots else self.loose  # type: ignore[return-value]

    def training(self) -> list[bool]:
        return [module.training for module in self.modules] if self.modules else []


class _Substitution(TorchFunctionMode):
    """Shows PyTorch a stand-in for each tensor that it is passed."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.stand_in = stand_in
        self.results: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self.stand_in, (args, kwargs or {}))
        self.results.append(func(*args, **kwargs))
        return self.results[-1]

    def call(self, fn: Callable[..., Any], arguments: Any, captures: _Captures) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self.stand_in, arguments)
        with _data_is_unknown(), ExitStack() as stack:
            # An autograd.Function is passed its arguments behind this mode's back.
            for owner, name in captures.slots:
                if owner[name] is not None:
                    stack.enter_context(mock.patch.dict(owner, {name: self.stand_in(owner[name])}))
            with self:
                result = fn(*args, **kwargs)
        return pytree.tree_map_only(Tensor, self.stand_in, result)


@contextmanager
def _data_is_unknown() -> Iterator[None]:
    try:
        with compat.as_compiling():
            yield
    except compat.DependsOnData as error:
        raise UserError(
            f"jit cannot trace control flow or sizes that depend on a tensor's values ({error}). "
            "Use torch.where, or torch.compile, which runs such code in Python."
        ) from error
    except compat.UnsupportedByDynamo as error:
        raise UserError(
            "jit cannot trace a function that starts Dynamo itself, as flex_attention does. Use torch.compile."
        ) from error


def _discover(fn: Callable[..., Any], args: Any, kwargs: Any, captures: _Captures) -> list[Tensor]:
    """Adds to `captures` by a dry run, and returns that run's values."""
    mode = compat.FakeTensorMode()
    real: dict[int, Tensor] = {}

    def fake(tensor: Tensor) -> Tensor:
        if isinstance(tensor, compat.FakeTensor):
            return tensor
        real[id(tensor)] = tensor
        return mode.from_tensor(tensor)

    for each in (fn, getattr(fn, "__self__", None), *pytree.tree_leaves((args, kwargs))):
        if isinstance(each, nn.Module):
            captures.add_module(each)
    substitution = _Substitution(fake)
    with (
        mode,
        nn.modules.module.register_module_forward_pre_hook(lambda module, _: captures.add_module(module)),
    ):
        result = substitution.call(fn, (args, kwargs), captures)

    known = {id(each) for each in pytree.tree_leaves((args, kwargs, captures.current()))}
    captures.loose += [tensor for key, tensor in real.items() if key not in known]
    if any(leaf is tensor for leaf in _real_leaves(result) for tensor in captures.loose):
        raise UserError(
            "jit cannot differentiate a tensor that an autograd.Function gets from a closure. Make it an argument."
        )
    return [
        each
        for each in pytree.tree_leaves((substitution.results, list(real.values())))
        if isinstance(each, Tensor)
    ]


def _real_leaves(result: Any) -> Iterator[Tensor]:
    """The real tensors that a backward pass from these fake ones would reach."""
    pending = [each.grad_fn for each in pytree.tree_leaves(result) if isinstance(each, Tensor)]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            if hasattr(node, "variable") and not isinstance(node.variable, compat.FakeTensor):
                yield node.variable


@dataclass(frozen=True)
class _Place:
    position: int


class _Flattened(nn.Module):
    """The function, from a flat list of tensors to another."""

    def __init__(
        self, fn: Callable[..., Any], arguments: Any, tensors: Sequence[Tensor], captures: _Captures
    ) -> None:
        super().__init__()
        places = {id(tensor): _Place(i) for i, tensor in enumerate(tensors)}
        self.source = (fn, captures)  # In a tuple, or a module would become this one's child.
        self.arguments, self.captured = pytree.tree_map_only(
            Tensor, lambda each: places[id(each)], (arguments, captures.current())
        )
        self.result: Any = None

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        fn, captures = self.source
        stand_ins = {
            id(each): tensors[place.position]
            for each, place in zip(captures.current(), self.captured, strict=True)
            if place
        }
        arguments = pytree.tree_map_only(_Place, lambda place: tensors[place.position], self.arguments)
        with FusingAttention() if is_being_traced() else nullcontext():
            result = _Substitution(lambda each: stand_ins.get(id(each), each)).call(fn, arguments, captures)
        outputs: list[Tensor] = []

        def place_of(output: Tensor) -> _Place:
            outputs.append(output)
            return _Place(len(outputs) - 1)

        leaves, structure = pytree.tree_flatten(result)
        self.result = [place_of(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
        return outputs


def _compile(
    flat: _Flattened, tensors: list[Tensor], values: list[Tensor], options: Options
) -> Callable[[list[Tensor]], Any]:
    reason = placement.reason_for_aten(values)
    compiled = placement.in_aten(flat, reason, options) if reason else compile_module(flat, tensors, options)
    if not reason and flat.result[1].is_leaf() and isinstance(flat.result[0][0], _Place):
        return lambda tensors: compiled(*tensors)[0]

    def run(tensors: list[Tensor]) -> Any:
        outputs = compiled(*tensors)
        leaves, structure = flat.result
        return structure.unflatten(
            [outputs[leaf.position] if isinstance(leaf, _Place) else leaf for leaf in leaves]
        )

    return run
