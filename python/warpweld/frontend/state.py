"""The Python objects that a function under `jit` can reach, and what a call of it changes in them."""

from __future__ import annotations

import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from torch import Tensor, nn

ABSENT: Any = object()
ATOMS = (type(None), int, float, complex, str, bytes)

# Their globals and objects are not looked into: they are many, and other threads change them.
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "warpweld"}
_LARGEST_ENTERED = 10_000  # A longer container is watched, but not its items.
_MOST_OBJECTS = 200_000


def compares_by_identity(value: Any) -> bool:
    return type(value).__eq__ is object.__eq__  # type: ignore[comparison-overlap]


def is_users(value: Any) -> bool:
    """Whether a function, class or Python module, or else the class of an object, is not a library's."""
    if isinstance(value, ModuleType):
        home = vars(value).get("__name__")
    else:
        home = (value if isinstance(value, FunctionType | type) else type(value)).__module__
    return str(home).partition(".")[0] not in _LIBRARIES


@dataclass(frozen=True, eq=False)
class Attributes:
    """Those of an object, a class or a closure's cell, as a dictionary. Runs none of the owner's code."""

    owner: Any

    def _slots(self) -> dict[str, Any]:
        if isinstance(self.owner, CellType):
            return {"cell_contents": vars(CellType)["cell_contents"]}
        slotted = (each for each in type(self.owner).__mro__ if "__slots__" in vars(each))
        members = (member for each in slotted for member in vars(each).items())
        return {name: slot for name, slot in members if isinstance(slot, MemberDescriptorType)}

    def _dictionary(self) -> Any:
        return object.__getattribute__(self.owner, "__dict__") if type(self.owner).__dictoffset__ else {}

    def copy(self) -> dict[str, Any]:
        found = dict(vars(self.owner) if isinstance(self.owner, type) else self._dictionary())
        for name, slot in self._slots().items():
            try:
                found[name] = slot.__get__(self.owner)
            except (AttributeError, ValueError):  # It is empty.
                continue
        return found

    def fastest(self, name: str) -> Any:
        """The owner's own dictionary, if that is where the attribute lies."""
        return self if isinstance(self.owner, type) or name in self._slots() else self._dictionary()

    def __getitem__(self, name: str) -> Any:
        try:
            return self.owner.cell_contents if type(self.owner) is CellType else self.copy()[name]
        except ValueError:  # The cell is empty.
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        (type if isinstance(self.owner, type) else object).__setattr__(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        (type if isinstance(self.owner, type) else object).__delattr__(self.owner, name)


@dataclass(frozen=True, eq=False)
class Holder:
    """A container, or an object's attributes, with what it held when it was found."""

    live: Any
    before: Any
    name: str
    route: Route

    def place(self, key: Any) -> Place:
        is_attribute = isinstance(self.live, Attributes)
        if is_attribute and isinstance(self.live.owner, CellType):
            return Place(self, key, self.name)
        return Place(self, key, f"{self.name}.{key}" if is_attribute else f"{self.name}[{key!r}]")

    def changes(self) -> Iterator[Change]:
        now = _contents(self.live)
        if isinstance(now, dict):
            for key in {**self.before, **now}:
                if (old := self.before.get(key, ABSENT)) is not (new := now.get(key, ABSENT)):
                    yield Change(self.place(key), old, new)
        elif len(now) != len(self.before) or any(map(operator.is_not, now, self.before)):
            yield Change(Place(self, ABSENT, self.name), self.before, now)


@dataclass(frozen=True, eq=False)
class Place:
    holder: Holder
    key: Any  # ABSENT stands for all of a list, a set or a deque.
    name: str

    @property
    def identity(self) -> tuple[int, Any]:
        return id(getattr(self.holder.live, "owner", self.holder.live)), self.key

    @functools.cached_property
    def container(self) -> Any:
        live = self.holder.live
        return live.fastest(self.key) if isinstance(live, Attributes) else live

    def get(self) -> Any:
        try:
            return self.container[self.key]
        except LookupError:
            return ABSENT

    def set(self, value: Any) -> None:
        if self.key is ABSENT:
            self.container.clear()
            (self.container.update if isinstance(self.container, set) else self.container.extend)(value)
        elif value is not ABSENT:
            self.container[self.key] = value
        elif self.get() is not ABSENT:
            del self.container[self.key]


Route = tuple[tuple[Place, Any], ...]  # The places that lead to an object, each with what it held.


@dataclass(frozen=True)
class Change:
    place: Place
    old: Any
    new: Any

    def undo(self) -> None:
        self.place.set(self.old)


def _contents(live: Any) -> Any:
    if isinstance(live, Attributes):
        return live.copy()
    return dict(dict.items(live)) if isinstance(live, dict) else list(live)


def _only_tensors(value: Any) -> list[Any]:
    items = [*value] if type(value) in (tuple, list) else [value]
    return items if all(issubclass(type(each), Tensor) for each in items) else []


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


class Snapshot:
    """All that can be reached from some roots through containers, attributes, closures and globals."""

    def __init__(self, enters: Callable[[Any], bool] = lambda value: True) -> None:
        self.tensors: list[Tensor] = []
        self.homes: dict[
            int, list[Place]
        ] = {}  # By a tensor's id: where it lies alone, or in a tuple or list of tensors.
        self._enters = enters
        self._holders: dict[int, Holder] = {}
        self._seen: dict[int, Any] = {}
        self._pending: deque[tuple[Any, str, Route]] = deque()

    def add(self, roots: Iterable[tuple[str, Any]]) -> Snapshot:
        self._pending.extend((root, name, ()) for name, root in roots)
        while self._pending and len(self._seen) < _MOST_OBJECTS:
            value, name, route = self._pending.popleft()
            if id(value) not in self._seen and not issubclass(type(value), ATOMS):
                self._seen[id(value)] = value
                self._visit(value, name, route)
        return self

    def changes(self) -> list[Change]:
        return [change for holder in self._holders.values() for change in holder.changes()]

    def _visit(self, value: Any, name: str, route: Route) -> None:
        def reach(*others: Any) -> None:
            self._pending.extend((each, name, route) for each in others)

        kind = type(value)  # A proxy can deceive `isinstance`.
        if issubclass(kind, Tensor):
            self.tensors.append(value)
        elif not self._enters(value):
            return
        elif issubclass(kind, dict | list | set | deque):
            self._enter(self._hold(value, name, route))
        elif issubclass(kind, tuple | frozenset):
            reach(*value)
        elif kind is FunctionType:
            self._visit_function(value, route)
        elif kind is MethodType:
            reach(value.__self__, value.__func__)
        elif issubclass(kind, functools.partial):
            reach(value.func, value.args, value.keywords)
        elif kind in (staticmethod, classmethod, property):
            reach(value.fget if kind is property else value.__func__)
        elif issubclass(kind, type):
            if is_users(value):
                self._enter(self._hold(Attributes(value), value.__name__, ()))
                reach(*value.__bases__)
        elif issubclass(kind, ModuleType):
            if is_users(value):
                self._hold(Attributes(value), name, route)
        elif issubclass(kind, nn.Module | SimpleNamespace | CellType) or is_users(kind):
            self._enter(self._hold(Attributes(value), name, route))
            reach(kind)

    def _visit_function(self, function: FunctionType, route: Route) -> None:
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        self._pending.extend((cell, name, route) for cell, name in cells)
        if is_users(function):
            defaults = function.__defaults__, function.__kwdefaults__
            self._pending.append((defaults, f"a default of {function.__name__}", route))
            names = _names_in(function.__code__)
            scope = self._hold(function.__globals__, "globals()", ())
            self._enter(scope, names)
            for each in map(scope.before.get, names):
                if type(each) is ModuleType and is_users(each):
                    self._enter(self._hold(Attributes(each), each.__name__, ()), names)

    def _hold(self, live: Any, name: str, route: Route) -> Holder:
        identity = id(live.owner if isinstance(live, Attributes) else live)
        if identity not in self._holders:
            self._holders[identity] = Holder(live, _contents(live), name, route)
        return self._holders[identity]

    def _enter(self, holder: Holder, only: set[str] | None = None) -> None:
        items = holder.before if isinstance(holder.before, dict) else dict(enumerate(holder.before))
        if only is None and len(items) > _LARGEST_ENTERED:
            return
        for key in items if only is None else sorted(only & items.keys()):
            if not issubclass(type(value := items[key]), ATOMS):
                place = holder.place(key)
                for tensor in _only_tensors(value) if isinstance(holder.before, dict) else ():
                    self.homes.setdefault(id(tensor), []).append(place)
                step = () if isinstance(holder.live, set) else ((place, value),)
                self._pending.append((value, place.name if only is None else str(key), holder.route + step))


def tensors_in(value: Any) -> list[Tensor]:
    """Also those in its attributes and closures, but none that belong to a module or a class."""
    return Snapshot(lambda each: not isinstance(each, nn.Module | type)).add([("", value)]).tensors
