"""The tables that say what becomes of each operator, and the decorators that fill them.

An operator is met up to three times. While PyTorch traces, a *composite* can stand in for one that has no
kernel of its own, and a *decomposition* can split one into others. What remains in the graph goes to its
*lowering*, which builds the core's nodes, or else to ATen.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from warpweld._core import Expr
from warpweld.lowering.value import Graph, HostScalar, Operand, Shape, Tensor, Value, math_dtype, require_fit

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

Function = TypeVar("Function", bound=Callable[..., Any])
Lowering: TypeAlias = Callable[..., Value | Sequence[Value | None]]


@dataclass(frozen=True, slots=True)
class Result:
    dtype: torch.dtype
    shape: Shape
    strides: Shape


@dataclass(frozen=True, slots=True)
class Operation:
    """One use of an operator: the first argument of a lowering. What that returns is cast and broadcast to
    `results`, which are eager's."""

    graph: Graph
    results: Sequence[Result | None]
    wanted: Sequence[bool] = (True,)  # Whether anything uses each result.

    # For `feeds`: calls the operator itself on other arguments, given the results that it will have.
    call: Callable[..., list[Any]] = NotImplemented

    @property
    def first(self) -> Result:
        return next(result for result in self.results if result is not None)

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype

    @property
    def shape(self) -> Shape:
        return self.first.shape

    def rounded(self, x: Operand) -> Value:
        """An operand in the result's dtype."""
        return self.graph.value(x, self.dtype)

    def checked(self, x: Operand) -> Value:
        """Likewise, where eager refuses a number that the dtype cannot hold."""
        require_fit(x, self.dtype)
        return self.rounded(x)

    def precise(self, x: Operand) -> Value:
        """An operand as eager's arithmetic sees it: a tensor is promoted first, and a scalar is not."""
        return self.graph.value(x if is_scalar(x) else self.rounded(x), math_dtype(self.dtype))


def is_scalar(x: Operand) -> bool:
    return isinstance(x, HostScalar) or not isinstance(x, Value)


# Keys are overloads, or packets that stand for all of their overloads.
LOWERINGS: dict[Any, Lowering] = {}
FEEDERS: dict[Any, Lowering] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
COMPOSITES: dict[Any, Callable[..., Any]] = {}
CORRECTIONS: dict[Any, Callable[..., Any]] = {}

# Views that only PyTorch can make of memory. Kernels compute their elements by these, and need no view.
VIEWED_VALUES: dict[Any, Callable[[Tensor, Result], Value]] = {}

# For some operators without a lowering: given the step, why it has none.
EXCUSES: dict[Any, Callable[[Any], str]] = {}

# For a few of those: given the step, what to call in the operator's place.
STAND_INS: dict[Any, Callable[[Any], Callable[..., Any]]] = {}

# Lowerings that cost next to nothing beside the memory that they read, so a backward pass may repeat them.
CHEAP: set[Lowering] = set()


def lowering_of(target: Any) -> Lowering | None:
    return LOWERINGS.get(target) or LOWERINGS.get(getattr(target, "overloadpacket", None))


def _entry(table: dict[Any, Any], targets: Sequence[Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        table.update(dict.fromkeys(targets, function))
        return function

    return register


def lowers(*targets: Any) -> Callable[[Function], Function]:
    """Takes an Operation and the operator's arguments, with Values for tensors. May raise Unsupported."""
    return _entry(LOWERINGS, targets)


def lowers_cheaply(*targets: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CHEAP.add(function)
        return lowers(*targets)(function)

    return register


def formula(*targets: Any) -> Callable[[Function], Function]:
    """An elementwise lowering that takes no Operation. Its tensors arrive `precise`, and it is rounded once.

    Its numbers are settings, such as a slope, which eager converts with a check.
    """

    def register(function: Function) -> Function:
        @lowers_cheaply(*targets)
        @functools.wraps(function)
        def lower(op: Operation, *args: Any, **kwargs: Any) -> Any:
            def precise(x: Any) -> Any:
                if not isinstance(x, str):
                    require_fit(x, math_dtype(op.dtype))
                return op.precise(x) if isinstance(x, Value | Expr) else x

            return function(*map(precise, args), **{name: precise(x) for name, x in kwargs.items()})

        return function

    return register


def feeds(*overloads: Any) -> Callable[[Function], Function]:
    """Like a lowering, around a `call` of an operator that stays ATen's. May return NotImplemented."""
    return _entry(FEEDERS, overloads)


def decomposes(*overloads: Any) -> Callable[[Function], Function]:
    """Plain PyTorch, traced below autograd. May return NotImplemented."""
    return _entry(DECOMPOSITIONS, overloads)


def composite(*overloads: Any) -> Callable[[Function], Function]:
    """Plain PyTorch, traced below autocast and above autograd. For a composite of PyTorch's, may return NotImplemented."""
    return _entry(COMPOSITES, overloads)


def corrects(*overloads: Any) -> Callable[[Function], Function]:
    """Traced where a composite is, and around it. Takes what would be traced otherwise, then the arguments."""
    return _entry(CORRECTIONS, overloads)
