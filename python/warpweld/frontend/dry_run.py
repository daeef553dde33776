"""The calls on fake tensors with which `jit` learns what a function uses and stores, before it traces it."""

import enum
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from warpweld import compat
from warpweld.compat import pytree
from warpweld.errors import UserError
from warpweld.frontend.captures import Captures, Substitution, named_arguments, refusal, snapshot_of_values
from warpweld.frontend.state import ABSENT, ATOMS, Attributes, Change, Place, Snapshot, is_users, tensors_in

_tensor_type: Any = Tensor

# What a trace cannot do to a tensor that comes from outside.
_UNTRACEABLE = {
    _tensor_type.grad.__get__: "reads the `grad` of a tensor",
    _tensor_type.grad.__set__: "assigns the `grad` of a tensor",
    _tensor_type.data.__set__: "assigns the `data` of a tensor",
    Tensor.register_hook: "registers a hook on a tensor",
    Tensor.register_post_accumulate_grad_hook: "registers a hook on a tensor",
    Tensor.retain_grad: "calls `retain_grad` on a tensor",
}
_IMMUTABLE_TYPE = 1 << 8  # The flag of a class that cannot be patched.
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_SEE_GRADIENTS = (Tensor.register_hook, Tensor.retain_grad, _tensor_type.grad_fn.__get__, torch.autograd.grad)


@dataclass(frozen=True)
class Findings:
    values: list[Tensor]  # All that the function used or made.
    stores: list[Place]  # Where it leaves tensors.
    sees_gradients: bool  # Whether it may look at that of a tensor which it computes.


def rehearse(fn: Callable[..., Any], args: Any, kwargs: Any, captures: Captures, state: Snapshot) -> Findings:
    """Adds to `captures` and `state`, and refuses what a trace would get wrong.

    A function that changes any object is called again, on what it has left. The trace will stand for both calls.
    """
    first = _DryRun(captures, state)
    try:
        first.run(fn, args, kwargs)
        if first.changes:
            second = _DryRun(captures, state, first.stores)
            second.run(fn, args, kwargs)
            _refuse_difference(first, second)
    finally:
        for change in traced_changes(state):
            change.undo()
    return Findings(first.values(), [change.place for change in first.stores], first.sees_gradients)


def traced_changes(state: Snapshot) -> list[Change]:
    """Those that have left a tensor of a dry run or of a trace."""
    return [change for change in state.changes() if any(map(compat.is_fake, tensors_in(change.new)))]


def _refuse_difference(first: "_DryRun", second: "_DryRun") -> None:
    places, later_places = (
        {each.place.identity: each.place for each in run.stores} for run in (first, second)
    )
    for identity, place in (places | later_places).items():
        if identity not in places or identity not in later_places:
            raise refusal(f"stores a tensor in {place.name} in one call and not in the next")
    if second.updated:
        raise refusal(f"updates {second.updated[0].name} in each call")
    if first.calls != second.calls:
        names = ", ".join(change.place.name for change in first.changes[:3])
        raise refusal(f"changes {names}, and then computes something else in its next call")


@contextmanager
def _reporting_reads(kind: type, report: Callable[[Any, str, Any], None]) -> Iterator[None]:
    """Of the attributes of a class's instances, in this thread."""
    thread, original = threading.get_ident(), kind.__getattribute__

    def read(owner: Any, name: str) -> Any:
        value = original(owner, name)  # type: ignore[call-arg]
        if threading.get_ident() == thread:
            report(owner, name, value)
        return value

    with mock.patch.object(kind, "__getattribute__", read):
        yield


class _DryRun(Substitution):
    def __init__(self, captures: Captures, state: Snapshot, earlier_stores: Sequence[Change] = ()) -> None:
        super().__init__(self._captured)
        self.calls: list[tuple[Any, str]] = []
        self.changes: list[Change] = []
        self.stores: list[Change] = []
        self.updated: list[Place] = []  # The attributes of arguments that it has read and then changed.
        self.sees_gradients = False
        self._captures, self._state = captures, state
        self._left_over = {
            id(each): store.place for store in earlier_stores for each in tensors_in(store.new)
        }
        self._mode = compat.FakeTensorMode()
        self._real: dict[int, Tensor] = {}  # By the id of its stand-in.
        self._fakes: dict[int, Tensor] = {}  # By the id of the real tensor.
        self._found: dict[int, Tensor] = {}  # The real tensors that it got to otherwise than as arguments.
        self._results: list[Any] = []
        self._retained: list[Tensor] = []
        self._slots: dict[nn.Module, list[dict[str, Any]]] = {}  # As they were.
        self._watched: dict[int, tuple[Attributes, dict[str, Any]]] = {}
        self._reads: dict[tuple[int, str], Attributes] = {}
        self._patches = ExitStack()
        self._patched: set[type] = set()

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        captures, leaves = self._captures, pytree.tree_leaves((args, kwargs))
        owner = getattr(fn, "__self__", fn)
        self._state.add([("self", owner), ("self", fn), *named_arguments(args, kwargs)])
        for each in (*captures.modules, owner, *leaves):
            if isinstance(each, nn.Module):
                self._meet(each)
        args, kwargs = pytree.tree_map_only(Tensor, self._fake, (args, kwargs))
        given = snapshot_of_values(args, kwargs)
        hook = nn.modules.module.register_module_forward_pre_hook(lambda each, _: self._meet(each))
        with hook, self._mode, self._patches:
            self._patches.enter_context(_reporting_reads(nn.Module, self._note_flag))
            for each in leaves:
                self._watch(each)
            result = self.call(fn, args, kwargs, captures)

        for change in given.changes():
            if not self._is_as_it_was(change) and not _is_cached_property(change):
                raise refusal(f"changes its argument {change.place.name}")
        self._sort_changes()
        self._capture()
        self._check_results(result)

    def values(self) -> list[Tensor]:
        values = pytree.tree_leaves((self._results, list(self._real.values())))
        return [each for each in values if isinstance(each, Tensor)]

    def apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        leaves = pytree.tree_leaves((args, kwargs))
        if func in _UNTRACEABLE and id(args[0]) in self._real:
            raise refusal(f"{_UNTRACEABLE[func]} from outside")
        if func in _BACKWARD and any(tensor.requires_grad for tensor in self._real.values()):
            raise refusal("calls `backward` while a tensor from outside requires a gradient")
        if any(isinstance(each, torch.Generator) for each in leaves):
            raise refusal("draws random numbers from a `generator` of its own")
        self.sees_gradients |= func in _SEE_GRADIENTS
        if func is Tensor.retain_grad:
            self._retained.append(args[0])
        self._results.append(result := func(*args, **kwargs))
        if result is None or any(isinstance(each, Tensor) for each in pytree.tree_leaves(result)):
            self.calls.append((func, repr([each for each in leaves if isinstance(each, ATOMS)])))
        return result

    def finish(self) -> None:
        for module, copies in self._slots.items():
            for owner, old in zip(compat.tensor_slots(module), copies, strict=True):
                for name, tensor in owner.items():
                    if self._real.get(id(tensor), tensor) is not old.get(name):
                        raise refusal(
                            f"replaces the tensor {name!r} of a module, and does not update it in place"
                        )
        self.changes = self._state.changes()

    def _is_as_it_was(self, change: Change) -> bool:
        """After `state += x`, a place holds the stand-in of its tensor."""
        (old, old_structure), (new, new_structure) = map(pytree.tree_flatten, (change.old, change.new))
        return old_structure == new_structure and all(
            self._real.get(id(a), a) is self._real.get(id(b), b) for a, b in zip(old, new, strict=True)
        )

    def _sort_changes(self) -> None:
        changes, self.changes = self.changes, []
        for change in changes:
            name, fakes = change.place.name, list(filter(compat.is_fake, tensors_in(change.new)))
            if self._is_as_it_was(change) and not self._stores_again(change):
                if fakes:
                    change.undo()
                continue
            self.changes.append(change)
            if not fakes:
                continue
            if change.place.key is ABSENT:
                raise refusal(f"puts a tensor into the {type(change.place.container).__name__} {name}")
            if any(id(each) in self._left_over for each in fakes):
                raise refusal(f"keeps a tensor that it has computed for a later call, in {name}")
            if kind := _hiding_tensors(change.new):
                raise refusal(f"stores tensors in a {kind} in {name}, and not in a tuple, list or dict")
            self.stores.append(change)

    def _stores_again(self, change: Change) -> bool:
        """`self.last = x` is a store even if that is the last call's `x`, which the function has not taken from there."""
        return any(
            id(each) in self._real and id(self._real[id(each)]) not in self._found
            for each in tensors_in(change.new)
        )

    def _capture(self) -> None:
        captures, changed = self._captures, {change.place.identity: change.place for change in self.changes}
        for identity, attributes in self._reads.items():
            if identity in changed:
                self.updated.append(changed[identity])
            else:
                captures.add_slot(attributes.fastest(identity[1]), identity[1])
        known = {id(each) for each in pytree.tree_leaves(captures.current())}
        for tensor in (each for each in self._found.values() if id(each) not in known):
            homes = [
                place for place in self._state.homes.get(id(tensor), ()) if place.identity not in changed
            ]
            for place in homes:
                captures.add_home(place.container, place.key)
            # The function may have it from elsewhere too. If a home then gets another, the two no longer alias.
            if tensor.is_leaf or not homes:
                captures.loose.append(tensor)

    def _check_results(self, result: Any) -> None:
        leaves = pytree.tree_leaves((result, [change.new for change in self.stores]))
        for node in _backward_nodes(leaves):
            if type(node).__name__ == "CheckpointFunctionBackward":
                raise UserError("jit cannot trace a reentrant checkpoint. Pass use_reentrant=False.")
            if hasattr(node, "variable") and not compat.is_fake(node.variable):
                raise UserError(
                    "jit cannot differentiate a tensor that an autograd.Function gets from a closure. Make it an argument."
                )
        if any(leaf is tensor for leaf in leaves for tensor in self._retained):
            raise refusal("calls `retain_grad` on a tensor that it returns or stores")
        if kind := _hiding_tensors(result):
            raise refusal(f"returns tensors in a {kind}, and not in a tuple, list or dict")

    def _meet(self, root: nn.Module) -> None:
        self._state.add([(type(root).__name__, root)])
        for module in () if root in self._slots else root.modules():
            self._captures.add_module(module)
            if module not in self._slots:
                self._slots[module] = [dict(each) for each in compat.tensor_slots(module)]

    def _note_flag(self, module: nn.Module, name: str, value: Any) -> None:
        if name == "training":
            self._captures.flagged[module] = None

    def _watch(self, value: Any) -> None:
        """An object that is an argument, or that is read from one."""
        kind = type(value)
        if id(value) in self._watched or not _has_attributes_to_guard(kind):
            return
        self._watched[id(value)] = Attributes(value), (contents := Attributes(value).copy())
        if getattr(getattr(kind, "__dataclass_params__", None), "frozen", False):
            for each in pytree.tree_leaves(contents):  # Only what it holds can change.
                self._watch(each)
        elif kind not in self._patched:
            self._patched.add(kind)
            self._patches.enter_context(_reporting_reads(kind, self._note_read))

    def _note_read(self, owner: Any, name: str, value: Any) -> None:
        attributes, before = self._watched.get(id(owner), (None, {}))
        if attributes and before.get(name, ABSENT) is self._real.get(id(value), value):
            leaves = pytree.tree_leaves(value)
            if all(type(each).__hash__ is not None for each in leaves):
                self._reads[id(owner), name] = attributes
            for each in leaves:
                self._watch(each)

    def _captured(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._left_over:
            name = self._left_over[id(tensor)].name
            raise refusal(f"keeps a tensor that it has computed for a later call, in {name}")
        if not isinstance(tensor, compat.FakeTensor):
            self._found[id(tensor)] = tensor
        return self._fake(tensor)

    def _fake(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, compat.FakeTensor):
            if tensor.fake_mode is not self._mode:
                raise refusal("keeps a tensor that it has computed for a later call")
            return tensor
        if id(tensor) not in self._fakes:
            fake = self._fakes[id(tensor)] = self._mode.from_tensor(tensor)
            self._real[id(fake)] = tensor
        return self._fakes[id(tensor)]


def _has_attributes_to_guard(kind: type) -> bool:
    is_special = issubclass(kind, Tensor | nn.Module | type | enum.Enum | tuple | list | dict)
    return is_users(kind) and not is_special and not kind.__flags__ & _IMMUTABLE_TYPE


def _is_cached_property(change: Change) -> bool:
    live = change.place.holder.live
    definition = getattr(type(live.owner), change.place.key, None) if isinstance(live, Attributes) else None
    return isinstance(definition, functools.cached_property) and not tensors_in(change.new)


def _hiding_tensors(value: Any) -> str | None:
    """The name of a class that `pytree` cannot take apart, and whose instance in `value` holds fake tensors."""
    for leaf in pytree.tree_leaves(value):
        if not isinstance(leaf, Tensor) and any(map(compat.is_fake, tensors_in(leaf))):
            return type(leaf).__name__
    return None


def _backward_nodes(results: Sequence[Any]) -> Iterator[Any]:
    pending = [each.grad_fn for each in results if isinstance(each, Tensor)]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            yield node
