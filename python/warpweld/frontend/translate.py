"""Translates a trace, step by step, into a graph of the core and the calls that remain PyTorch's.

Each step is bound to one of these:
    a Tensor       which kernels can use
    a Size         for an integer that follows from the arguments
    a Held value   for anything else. A Held number or CPU scalar can still reach kernels as a HostScalar.
    a list         of these, or of None, for a step with several results
"""

import contextlib
import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeGuard

import torch

from warpweld import compat
from warpweld._core import MOST_AXES, Expr, equal
from warpweld.compat.aot import Convention
from warpweld.errors import UserError
from warpweld.frontend import bookkeeping, calls, effects
from warpweld.frontend.calls import Call, Held
from warpweld.frontend.in_place import Chain
from warpweld.frontend.overwriter import Overwriter
from warpweld.frontend.runner import Surroundings
from warpweld.frontend.sizes import Sizes
from warpweld.lowering.table import (
    EXCUSES,
    FEEDERS,
    STAND_INS,
    VIEWED_VALUES,
    Operation,
    Result,
    aten,
    lowering_of,
)
from warpweld.lowering.value import (
    CORE_DTYPES,
    Fresh,
    Graph,
    HostScalar,
    Size,
    Tensor,
    Unsupported,
    Value,
    is_float8,
)
from warpweld.options import Options
from warpweld.trace import NumberType, Step, TensorType, Trace, Type, substitute

AT_FAULT = "the compiler failed on it"

_NO_LOWERING = "it has no lowering"
_BOOKKEEPING = "a tensor that only ATen uses"
_NUMBER_DTYPES = {bool: torch.int64, float: torch.float64}
_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)


def _flat(type_: Type) -> tuple[Type, ...]:
    return type_ if isinstance(type_, tuple) else (type_,)


def _is_integer(type_: Type) -> TypeGuard[NumberType]:
    return isinstance(type_, NumberType) and type_.kind is int


def home_device(trace: Trace) -> torch.device:
    devices = (
        each.device for step in trace.steps for each in _flat(step.type) if isinstance(each, TensorType)
    )
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


class Translator:
    def __init__(
        self,
        trace: Trace,
        convention: Convention,
        options: Options,
        at_fault: Collection[Step],
        chains: Collection[Chain],
    ) -> None:
        self.trace, self.at_fault = trace, at_fault
        self.fault: Exception | None = None  # Of the first lowering that failed.
        self.home = home_device(trace)  # Where kernels run.
        place = options.overrides.device or (self.home.index if self.home.type == "cuda" else "sm_90")
        self.graph = Graph(place, options.matmul, options.stands_alone)
        self.sizes = Sizes(self.graph, trace)
        self.around = Surroundings()
        self.inputs: dict[Tensor, int] = {}  # With their places among the executable's arguments.
        self.scalars: list[int] = []
        self.externals: list[tuple[Step, Call, str]] = []  # With the reason why each is not lowered.
        self.writes: dict[Step, int] = {}  # The `copy_` steps that update arguments, with their origins.
        self.exposed: set[Tensor] = set()  # Memory that an external call may go on to use after it returns.

        self._argument_count = len(trace.arguments)
        self._bookkeeping = bookkeeping.find(trace, convention.kind)
        self._donated = convention.donated
        self._overwriter = Overwriter(self, chains)
        self._bindings: dict[Step, Any] = {}
        self._root_types: dict[Tensor, TensorType] = {}
        self._host_scalars: dict[Step, HostScalar] = {}
        self._early: set[Step] = set()  # Steps that can run before the executable does.
        self._held_early: dict[Step, Held] = {}
        self._used_items = {
            tuple(step.args)
            for step in trace.steps
            if step.target is operator.getitem
            and type(step.args[1]) is int
            and step not in self._overwriter.chain_of
        }

        for origin, step in enumerate(trace.steps):
            self.graph.builder.set_origin(origin)
            if effects.is_barrier(step):
                self.store_tensors(self._bindings, origin + 1)
            self._bindings[step] = self._overwriter.adopt(step, self._translate(step))
        self._overwriter.check_views()

    def binding(self, step: Step) -> Any:
        """What a call of PyTorch's or the graph's caller gets for a step."""
        bound = self._use(step)
        return self.hold_early(step) if isinstance(bound, Held) and step in self._early else bound

    def _use(self, step: Step) -> Any:
        """Python's integers have no limit, so one that only leads to others need not fit 64 bits."""
        if isinstance(bound := self._bindings[step], Expr):
            self.sizes.integers.add(bound)
        return bound

    def _exclude_zero(self, divisor: Any) -> None:
        """Python raises where the core would give 0."""
        if isinstance(divisor, Step) and isinstance(bound := self._bindings[divisor], Expr):
            with contextlib.suppress(Unsupported):
                self.graph.require(1 - equal(bound, 0), "it divides by zero")

    def _translate(self, step: Step) -> Any:
        if step.kind == "call" and step.target in _DIVISIONS:
            self._exclude_zero(step.args[1])
        if self._can_run_early(step):
            self._early.add(step)
            if (
                _is_integer(step.type)
                and self._as_number(step.type) is None
                and self.sizes.can_be_computed(step.type.expression)
            ):
                self.sizes.add_computed(step.type.expression, self._argument_position(step))
        if (number := self._as_number(step.type)) is not None and (
            step.kind != "call" or not calls.has_effects(step)
        ):
            return number
        if step.kind != "call":
            return self._given(step)
        if step in self._early:
            return Held(step.name, self._describe(step.type))
        if step in self._overwriter.chain_of:
            return self._overwriter.translate(step)
        if kwargs := self._overwriter.prepare_call(step):
            return self._call(step, _NO_LOWERING, kwargs_in_place=kwargs)
        if step.target is operator.getitem and isinstance(items := self._bindings.get(step.args[0]), list):
            return items[step.args[1]]
        if step.target is aten._assert_tensor_metadata.default:
            return None
        if step.target is aten.copy_.default:
            self.writes[step] = len(self._bindings)
            return self._written(step)
        if step in self.at_fault:
            return self._call(step, AT_FAULT)
        try:
            return self._viewed(step) if step.target in VIEWED_VALUES else self._lower(step)
        except (Unsupported, UserError, OverflowError) as refusal:
            return self._call(step, str(refusal))
        except Exception as fault:
            self.fault = self.fault or fault
            return self._call(step, AT_FAULT)

    # Types

    def _as_number(self, type_: Type) -> Size | float | None:
        if not isinstance(type_, NumberType):
            return None
        if isinstance(type_.expression, int | float):
            return type_.expression
        is_known = type_.kind is int and self.sizes.can_convert(type_.expression)
        return self.sizes.convert(type_.expression) if is_known else None

    def as_result(self, type_: Type) -> Result:
        if not isinstance(type_, TensorType):
            raise Unsupported(str(type_))
        if type_.dtype not in CORE_DTYPES:
            raise Unsupported(f"a tensor of {type_.dtype}")
        if len(type_.shape) > MOST_AXES:
            raise Unsupported(f"a tensor with more than {MOST_AXES} axes")
        if type_.device != self.home:
            raise Unsupported(f"on {type_.device}, while kernels run on {self.home}")
        try:
            return Result(
                type_.dtype, self.sizes.convert_all(type_.shape), self.sizes.convert_all(type_.strides)
            )
        except Unsupported as refusal:
            raise Unsupported(f"a tensor of which {refusal}") from None

    def _describe(self, type_: Type) -> str:
        """Why kernels cannot use a value, or nothing if they can."""
        if _is_integer(type_) and self.sizes.follows_from_arguments(type_.expression):
            return "an integer that only Python can work with"
        try:
            self.as_result(type_)
        except Unsupported as refusal:
            return "a number that depends on data" if isinstance(type_, NumberType) else str(refusal)
        return ""

    def root(
        self, value: Value, type_: TensorType, strides: tuple[Size, ...], memory: int | None = None
    ) -> Tensor:
        tensor = Tensor(value, strides)
        if memory is not None:
            tensor.lies_in(memory)
        tensor.start = self.sizes.convert(type_.offset) if self.sizes.can_convert(type_.offset) else None
        self._root_types[tensor] = type_
        return tensor

    # Arguments, constants, and arithmetic on the host

    def _given(self, step: Step) -> Tensor | Held:
        if (step, None) in self._bookkeeping:
            return Held(step.name, _BOOKKEEPING)
        if description := self._describe(step.type):
            return Held(step.name, description)
        assert isinstance(step.type, TensorType)
        layout = self.as_result(step.type)
        node = self.graph.builder.input(CORE_DTYPES[layout.dtype], layout.shape, layout.strides)
        if step.kind == "argument" and step.target in self._donated:
            self.graph.builder.donate(node)
        tensor = self.root(self.graph.wrap(node), step.type, layout.strides, memory=node)
        self.inputs[tensor] = self._argument_position(step)
        return tensor

    def _is_host_scalar(self, type_: Type) -> bool:
        if not isinstance(type_, TensorType):
            return isinstance(type_, NumberType)
        is_passed = type_.dtype in CORE_DTYPES and not is_float8(type_.dtype)
        return type_.device.type == "cpu" != self.home.type and not type_.shape and is_passed

    def _can_run_early(self, step: Step) -> bool:
        if step.kind != "call":
            return True
        if (
            not self._is_host_scalar(step.type)
            or calls.has_effects(step)
            or compat.writes_arguments(step.target)
        ):
            return False
        reads_gpu = step.target not in calls.LAYOUT_QUERIES and any(
            isinstance(each.type, TensorType) and each.type.device.type != "cpu" for each in step.inputs
        )
        return not reads_gpu and all(each in self._early for each in step.inputs)

    def hold_early(self, step: Step) -> Held:
        """Arranges that an early step's value is held from the start of a run."""
        if step not in self._held_early:
            if step.kind == "argument":
                self.around.held_arguments[step.name] = step.target
            elif step.kind == "constant":
                self.around.constants[step.name] = step.target
            else:
                call = Call(step.target, *substitute((step.args, step.kwargs), Step, self.hold_early))
                call.keeps.append((step.name, None))
                self.around.prologue.append(call)
            self._held_early[step] = Held(step.name)
        return self._held_early[step]

    def _argument_position(self, step: Step) -> int:
        if step.kind == "argument":
            return int(step.target)
        self.around.appended.append(self.hold_early(step).key)
        return self._argument_count + len(self.around.appended) - 1

    def _host_scalar(self, step: Step) -> HostScalar:
        if step in self._host_scalars:
            return self._host_scalars[step]
        assert isinstance(step.type, TensorType | NumberType)
        dtype = step.type.dtype if isinstance(step.type, TensorType) else _NUMBER_DTYPES[step.type.kind]
        source = step.args[0] if step.target is aten.lift_fresh_copy.default else step
        if source.kind == "constant":
            value = self.graph.value(source.target.item(), dtype)
        else:
            self.scalars.append(self._argument_position(step))
            value = self.graph.wrap(self.graph.builder.host_scalar(CORE_DTYPES[dtype]))
        return self._host_scalars.setdefault(
            step, HostScalar(value, is_tensor=isinstance(step.type, TensorType))
        )

    # Lowerings

    def operand(self, step: Step) -> Any:
        """What a lowering gets for a step."""
        bound = self._use(step)
        if not isinstance(bound, Held):
            return bound
        # An integer that is held depends on data or is too large, and may be meant as a size or a position.
        if step in self._early and self._is_host_scalar(step.type) and not _is_integer(step.type):
            return self._host_scalar(step)
        raise Unsupported(f"an operand is {bound.description}")

    def _is_wanted(self, step: Step, item: int | None) -> bool:
        return item is None or (step, item) in self._used_items

    def _lower(self, step: Step) -> Tensor | list[Tensor | None]:
        lowering = lowering_of(step.target) or FEEDERS.get(step.target)
        if lowering is None:
            raise Unsupported(EXCUSES[step.target](step) if step.target in EXCUSES else _NO_LOWERING)
        args, kwargs = substitute((step.args, step.kwargs), Step, self.operand)
        try:
            results = [None if type_ is None else self.as_result(type_) for type_ in _flat(step.type)]
        except Unsupported as refusal:
            raise Unsupported(f"its result is {refusal}") from None
        is_tuple = isinstance(step.type, tuple)
        wanted = [not is_tuple or self._is_wanted(step, i) for i in range(len(results))]

        values: Sequence[Any]
        if all(result is None or 0 in result.shape for result in results):
            values = [0] * len(results)
        else:
            call = functools.partial(self._call_library, step)
            lowered = lowering(Operation(self.graph, results, wanted, call), *args, **kwargs)
            if lowered is NotImplemented:
                raise Unsupported("it is a library's")
            values = [lowered] if isinstance(lowered, Value) else lowered
        base = args[0].root if compat.returns_view(step.target) and isinstance(args[0], Tensor) else None
        tensors = [
            self._laid_out(value, result, type_, base) if result and is_wanted else None
            for value, result, type_, is_wanted in zip(values, results, _flat(step.type), wanted, strict=True)
        ]
        return tensors if is_tuple else tensors[0]  # type: ignore[return-value]

    def _viewed(self, step: Step) -> Tensor:
        result = self.as_result(step.type)
        assert isinstance(step.type, TensorType)
        if not isinstance(source := self.operand(step.args[0]), Tensor):
            raise Unsupported("it views the host's memory")
        tensor = self.root(VIEWED_VALUES[step.target](source, result), step.type, result.strides)
        tensor.make_view = lambda: self._call(step, "it is needed in memory").resident()
        return tensor

    def _laid_out(self, value: Any, result: Result, type_: Any, base: Tensor | None) -> Tensor:
        value = self.graph.value(value, result.dtype).expand(result.shape)
        if base is None:
            is_in_place = isinstance(value, Fresh) and value.strides == result.strides
            return self.root(value, type_, result.strides, memory=value.node if is_in_place else None)
        return Tensor(
            value, result.strides, base, self.sizes.convert(type_.offset - self._root_types[base].offset)
        )

    def _written(self, step: Step) -> Any:
        """The result of `copy_`, as later steps see it."""
        try:
            result = self.as_result(step.type)
            return self._laid_out(self.operand(step.args[1]), result, step.type, None)
        except Unsupported:
            return self.binding(step.args[1])

    # External calls

    @functools.cached_property
    def _last_uses(self) -> dict[Step, int]:
        steps = self.trace.steps
        last = {each: place for place, step in enumerate(steps) for each in step.inputs}
        ends = self.trace.results, [step.args for step in steps if step.target is aten.copy_.default]
        substitute(ends, Step, lambda result: last.update({result: len(steps)}))
        return last

    def store_tensors(self, steps: Iterable[Step], first_user: int) -> None:
        """Those that are used from this place on. Their users would compute them, after memory has changed."""
        live = [self._bindings.get(step) for step in steps if self._last_uses.get(step, 0) >= first_user]
        substitute(live, Tensor, Tensor.settle)

    def _call(self, step: Step, reason: str, kwargs_in_place: dict[str, Any] | None = None) -> Any:
        call, operands, sizes = calls.bind(
            STAND_INS[step.target](step) if step.target in STAND_INS else step.target,
            *substitute((step.args, kwargs_in_place or step.kwargs), Step, self.binding),
        )
        if compat.returns_view(step.target) or calls.is_collective(step.target):
            self.exposed.update(operand.root for operand in operands)

        items = dict(enumerate(step.type)) if isinstance(step.type, tuple) else {None: step.type}
        bound: dict[Any, Any] = {
            item: self._held_or_number(step, item, type_, call) for item, type_ in items.items()
        }
        external = self._external(step, call, operands, sizes, reason)
        for item, type_ in items.items():
            if bound[item] is None and isinstance(type_, TensorType) and self._is_wanted(step, item):
                layout = self.as_result(type_)
                value = self._returned(external, item or 0, layout)
                bound[item] = self.root(value, type_, layout.strides, memory=value.node)
        return list(bound.values()) if isinstance(step.type, tuple) else bound[None]

    def _call_library(
        self, step: Step, results: Sequence[Result | None], *args: Any, **kwargs: Any
    ) -> list[Value | None]:
        external = self._external(step, *calls.bind(step.target, args, kwargs), reason="")
        return [
            None if each is None else self._returned(external, item, each)
            for item, each in enumerate(results)
        ]

    def _external(
        self, step: Step, call: Call, operands: list[Tensor], sizes: list[Size], reason: str
    ) -> int:
        # The core does not see held values, but it keeps the order of calls with effects.
        in_order = calls.has_effects(step) or bool(call.reads or call.keeps)
        nodes = [each.readable() if calls.is_library(step.target) else each.resident() for each in operands]
        self.externals.append((step, call, reason))
        if effects.is_barrier(step) or step in self._overwriter.writing_calls:
            return self.graph.builder.barrier(len(self.externals) - 1, nodes, sizes)
        return self.graph.builder.external(
            len(self.externals) - 1, nodes, sizes, in_order, calls.is_library(step.target) and not call.keeps
        )

    def _returned(self, external: int, item: int, layout: Result) -> Value:
        dtype = CORE_DTYPES[layout.dtype]
        return self.graph.wrap(
            self.graph.builder.returned(external, item, dtype, layout.shape, layout.strides)
        )

    def _held_or_number(
        self, step: Step, item: int | None, type_: Type, call: Call
    ) -> Held | Size | float | None:
        """None for a result that kernels can use, or that nothing uses."""
        if type_ is None or not self._is_wanted(step, item):
            return None
        if (number := self._as_number(type_)) is not None:
            return number
        description = _BOOKKEEPING if (step, item) in self._bookkeeping else self._describe(type_)
        if calls.is_collective(step.target) and "wait" not in step.op:
            description = "the result of a collective that may not have finished"
        if not description:
            return None
        key = step.name if item is None else f"{step.name}[{item}]"
        call.keeps.append((key, item))
        return Held(key, description)
