"""The state of one function's translation: its parameters, its kernels, and the block that is being filled."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from warpweld._core import DType, Expr
from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile.dtypes import ElementType
from warpweld.tile.rules import WARPWELD


class Declared(Protocol):
    """A buffer or a symbol."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> ElementType: ...


class Recorded(Declared, Protocol):
    """A buffer."""

    def record(self) -> ir.TileBuffer: ...


class LocatedError(UserError):
    """Its message starts with the user's file and line."""


def located(location: ir.Location, message: str) -> LocatedError:
    return LocatedError(f"{location.file}:{location.line}: {message}\n    {location.text}")


class Block:
    """Statements, with a gap after each where a value that was computed there can still be given a name."""

    def __init__(self) -> None:
        self._parts: list[list[ir.Statement]] = [[]]
        self.is_open = False

    @property
    def gap(self) -> list[ir.Statement]:
        return self._parts[-1]

    def add(self, statement: ir.Statement) -> None:
        self._parts += [[statement], []]

    def statements(self) -> list[ir.Statement]:
        return [statement for part in self._parts for statement in part]


@dataclass
class KernelState:
    """What a `with T.Kernel` has gathered so far."""

    grid: list[Any]
    threads: tuple[int, int, int]
    buffers: list[Recorded]
    body: Block
    block: Block  # The one that is being filled.
    variables: list[ir.TileVariable] = field(default_factory=list)
    order: ir.BlockOrder = field(default_factory=lambda: ir.BlockOrder(0, True))
    resident_blocks: int = 0
    arrangements: dict[Recorded, ir.Arrangement] = field(default_factory=dict)
    barriers: list[int] = field(default_factory=list)  # How many arrivals end a phase of each.
    is_specialised: bool = False
    open_parallel_loops: int = 0


@dataclass(frozen=True)
class Parameter:
    name: str
    value: Declared
    location: ir.Location
    position: int


class Translation:
    def __init__(self, name: str, location: ir.Location) -> None:
        self.name = name
        self.location = location  # Of the statement that is being translated.
        self.parameters: list[Parameter] = []  # By position.
        self.symbols: dict[str, Declared] = {}  # In the order of their ids. One name is one size.
        self.requirements: list[ir.TileRequirement] = []
        self.kernels: list[ir.TileFunction] = []
        self.open_kernel: KernelState | None = None
        self.rules = WARPWELD  # Of the last kernel that was opened.
        self.workspaces: list[Recorded] = []  # They follow the parameters.
        self.sources: list[str] = []  # C++ for the kernels to call.
        self.terms: dict[object, ir.Term] = {}  # Of formulas.
        self.containers_read: list[tuple[Any, list[Any]]] = []  # By this statement, with what they held.
        # Lists and dicts by id, with where they were made.
        self.homes: dict[int, tuple[Any, Block | None]] = {}

        # For a function that takes its tensors directly: what `T.const` gives, and what `T.empty` has made.
        self.constants: dict[str, Any] | None = None
        self.outputs: list[Recorded] = []

    @property
    def kernel(self) -> KernelState:
        if self.open_kernel is None:
            raise UserError("this belongs inside `with T.Kernel(...)`.")
        return self.open_kernel

    def check_no_kernel_yet(self, subject: str) -> None:
        if self.kernels or self.open_kernel:
            raise UserError(f"{subject} must be declared before the first T.Kernel.")

    def add_parameter(self, name: str, value: Declared, position: int) -> None:
        self.check_no_kernel_yet(f"'{name}'")
        self.parameters.append(Parameter(name, value, self.location, position))
        self.parameters.sort(key=lambda parameter: parameter.position)

    def symbol_id(self, symbol: Declared) -> int:
        self.symbols.setdefault(symbol.name, symbol)
        return list(self.symbols).index(symbol.name)

    def require(self, condition: int | Expr, message: str) -> None:
        self.requirements.append(ir.TileRequirement(condition, message, self.location))

    def insist(self, condition: int | Expr, problem: str) -> None:
        """At once if the sizes are constants, and otherwise at each call."""
        if isinstance(condition, int) and not condition:
            raise UserError(f"{problem}.")
        self.require(condition, problem)

    def variable(self, name: str, dtype: DType) -> int:
        self.kernel.variables.append(ir.TileVariable(name, dtype))
        return len(self.kernel.variables) - 1

    def emit(self, make: Any, *fields: Any) -> None:
        """`make` is one of the makers of `ir.Statement`."""
        self.kernel.block.add(make(self.location, *fields))

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        kernel, location = self.kernel, self.location
        outer, kernel.block, block.is_open = kernel.block, block, True
        try:
            yield block
        finally:
            kernel.block, block.is_open, self.location = outer, False, location

    @contextmanager
    def activated(self) -> Iterator[None]:
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)


active: ContextVar[Translation | None] = ContextVar("translation", default=None)


def current() -> Translation:
    translation = active.get()
    if translation is None:
        raise UserError("this belongs inside a function that is decorated with T.prim_func.")
    return translation
