"""What a function's names mean, and how they keep Python's meaning across the kernel's branches and loops."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from warpweld.errors import UserError
from warpweld.tile.buffers import Buffer, Variable, new_variable
from warpweld.tile.translation import Block, current
from warpweld.tile.values import Computed, Value, common_dtype, dtype_of, is_number, is_scalar

NOTHING: Any = object()


class _Carried(Variable):
    """Stands for a plain name while a loop that assigns to it is translated."""

    def assign(self, value: Any) -> None:
        if common_dtype([self.dtype, dtype_of(value)]) != self.dtype:
            raise UserError(
                f"'{self.buffer.name}' is {self.dtype} before this loop, and cannot become {dtype_of(value)} in it. "
                f"Start it as T.{dtype_of(value)}(...)."
            )
        super().assign(value)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (is_number(a) or isinstance(a, str)) and a == b)


def _is_in_scope(value: Any) -> bool:
    if isinstance(value, Variable):
        return (kernel := current().open_kernel) is not None and value.buffer in kernel.buffers
    return not isinstance(value, Computed) or value.is_in_scope


def _open_block() -> Block | None:
    """That of the innermost loop or branch."""
    kernel = current().open_kernel
    return kernel.block if kernel and kernel.block is not kernel.body else None


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def read(value: Any) -> Any:
    """What an expression gets for a name, an item or an attribute."""
    if isinstance(value, list | dict | set):
        current().containers_read.append((value, _contents(value)))
    return value.read() if isinstance(value, Variable) and value.buffer.given_name else value


@contextmanager
def watching_containers() -> Iterator[None]:
    """Around a statement. A loop or a branch of the kernel's is translated once, however often it runs."""
    translation = current()
    outer, translation.containers_read = translation.containers_read, []
    yield
    for container, before in translation.containers_read:
        after, home = _contents(container), translation.homes.get(id(container), (None, None))[1]
        if home is not _open_block() and not (
            len(before) == len(after) and all(map(_is_same, before, after))
        ):
            raise UserError(
                f"a Python {type(container).__name__} cannot change in a loop or a branch of the kernel's, unless it "
                "was made there. Use T.alloc_local or T.alloc_var."
            )
    translation.containers_read = outer


def store_item(container: Any, key: Any, value: Any) -> None:
    is_held = isinstance(container, list | tuple) or (isinstance(container, dict) and key in container)
    if is_held and isinstance(container[key], Variable):
        container[key].assign(value)
    else:
        container[key] = value


def named(name: str, value: Any) -> Any:
    """What a name is bound to when it is assigned a value."""
    if isinstance(value, Buffer):
        value.given_name = value.given_name or name
    elif isinstance(value, list | tuple | dict | set):
        current().homes.setdefault(id(value), (value, _open_block()))
        for i, item in enumerate(value.values() if isinstance(value, dict) else value):
            named(f"{name}_{i}", item)
    return value.named(name) if isinstance(value, Value) else value


def merge(name: str, arms: Sequence[tuple[Block, Any]], is_needed: bool = True) -> Callable[[], Any]:
    """Makes one value of what each arm of a branch has. Once the branch is emitted, the result gives it, or NOTHING."""
    values = [value for _, value in arms]
    if values and _is_in_scope(values[0]) and all(_is_same(value, values[0]) for value in values):
        return lambda: values[0]
    if values and all(type(value) is tuple and len(value) == len(values[0]) for value in values):
        items = [
            merge(name, [(block, value[i]) for block, value in arms], is_needed)
            for i in range(len(values[0]))
        ]
        return lambda: (
            NOTHING if any(item() is NOTHING for item in items) else tuple(item() for item in items)
        )
    if not is_needed or not values or not all(map(is_scalar, values)):
        return lambda: NOTHING
    variable = new_variable(common_dtype([dtype_of(value) for value in values]), name)
    for block, value in arms:
        with current().inside(block):
            variable.assign(value)
    return variable.read


class Names:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values  # The globals of every expression.
        self.lost: dict[str, str] = {}  # Why names have no value.

    def assign(self, name: str, value: Any) -> None:
        old = self.values.get(name)
        is_new_variable = isinstance(value, Variable) and not value.buffer.given_name
        if isinstance(old, Variable) and _is_in_scope(old) and is_scalar(value) and not is_new_variable:
            old.assign(value)
        else:
            self.values[name] = named(name, value)

    def forget(self, names: Collection[str]) -> None:
        for name in names:
            self.values.pop(name, None)

    def lose(self, name: str, reason: str) -> None:
        self.forget([name])
        self.lost[name] = f"'{name}' {reason}"

    def snapshot(self, names: Collection[str]) -> dict[str, Any]:
        """Of those that have a value which can be used here."""
        return {
            name: self.values[name]
            for name in sorted(names)
            if name in self.values and _is_in_scope(self.values[name])
        }

    def restore(self, names: Collection[str], snapshot: Mapping[str, Any]) -> None:
        self.forget(names)
        self.values |= snapshot

    @contextmanager
    def merging(
        self, names: Collection[str], arms: Sequence[tuple[Block, Mapping[str, Any]]], live: Collection[str]
    ) -> Iterator[None]:
        """Around the emitting of a branch, with a snapshot from the end of each arm."""
        merged = {
            name: merge(
                name, [(block, snapshot[name]) for block, snapshot in arms if name in snapshot], name in live
            )
            for name in sorted(names)
        }
        yield
        for name, settle in merged.items():
            if (value := settle()) is NOTHING:
                self.lose(
                    name,
                    f"depends on the condition on line {current().location.line}, which only a scalar can.",
                )
            else:
                self.values[name] = value

    @contextmanager
    def carrying(self, names: Collection[str], carried: Collection[str], is_parallel: bool) -> Iterator[None]:
        """Around a loop that leaves `names` to what follows, or if they are `carried` to its next turn."""
        before, variables = self.snapshot(names), {}
        for name, value in before.items():
            if is_scalar(value) and not isinstance(value, Variable) and not is_parallel:
                variables[name] = self.values[name] = _Carried(new_variable(dtype_of(value), name).buffer)
                variables[name].assign(value)
        yield
        for name, value in before.items():
            is_unchanged = _is_same(self.values.get(name), variables.get(name, value))
            if is_parallel and name in carried and (not is_unchanged or isinstance(value, _Carried)):
                raise UserError(
                    f"'{name}' passes from one iteration to the next, but those of T.Parallel are independent. "
                    "Use a reduction, an atomic or T.serial."
                )
            if not is_unchanged and name in carried:
                raise UserError(f"'{name}' passes from one iteration to the next, which only a scalar can.")
            if not is_unchanged:
                self.lose(name, f"has no single value after the loop on line {current().location.line}.")
            elif name in variables:
                self.values[name] = variables[name].read()
