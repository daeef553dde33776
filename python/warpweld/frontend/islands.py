"""Work on sizes and numbers that depend on data.

The core needs all its symbols before a call begins. So what follows an operator that finds one, such as `nonzero` or
`item`, becomes a graph of its own: an island. To the graph around it that is one call, and to the island the number is
an argument like any other.
"""

import dataclasses
import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import sympy

from warpweld import compat
from warpweld.compat.aot import Convention
from warpweld.errors import StrideError
from warpweld.frontend import calls, effects, in_place, saved_layouts
from warpweld.frontend.faults import Resilient
from warpweld.frontend.translate import home_device
from warpweld.lowering.table import FEEDERS, VIEWED_VALUES, aten, lowering_of
from warpweld.options import Options
from warpweld.trace import Known, NumberType, Step, TensorType, Trace, Type, substitute, symbols_in

Run = Callable[[list[Any]], list[Any]]

_HINTS = (2, 8, 64, 4096, 1)
_MOST_EMPTY_VARIANTS = 32
_BY_STORAGE = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)


class Island(calls.Subgraph):
    def __init__(self, graph: Trace, options: Options) -> None:
        self.trace, self.options, self.__name__ = graph, options, "island"

    @functools.cached_property
    def resilient(self) -> Resilient:
        return Resilient(self.trace, Convention("inference"), self.options)

    @functools.cached_property
    def _run(self) -> Run:
        return sparing_empty_tensors(self.resilient, self.trace, Convention("inference"), self.options)

    def __call__(self, *operands: Any) -> list[Any]:
        try:
            return self._run(list(operands))
        except StrideError as error:  # Nothing guards on the layout of a gradient, or of what a loop carries.
            arguments = list(operands)
            saved_layouts.restride(arguments, self.resilient.translation.inputs, error)
            return self._run(arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Island, (self.trace, self.options)


# Sizes of zero


def _sizes_from_data(steps: Iterable[Step]) -> set[sympy.Expr]:
    shapes = (step.type.shape for step in steps if isinstance(step.type, TensorType))
    sizes = {size for shape in shapes for size in shape if not isinstance(size, int)}
    return {size for size in sizes if any(map(compat.is_from_data, size.free_symbols))}


def plain_symbols(type_: Type) -> Iterator[tuple[sympy.Symbol, int | None]]:
    """Those that can be read from a value: a number is one itself, and a tensor has them along axes."""
    if isinstance(type_, NumberType) and type_.kind is int and isinstance(type_.expression, sympy.Symbol):
        yield type_.expression, None
    if isinstance(type_, TensorType):
        yield from ((size, axis) for axis, size in enumerate(type_.shape) if isinstance(size, sympy.Symbol))


def _specialised(graph: Trace, values: Mapping[sympy.Expr, sympy.Integer]) -> Trace:
    def number(size: Any) -> Any:
        size = size.xreplace(values) if isinstance(size, sympy.Expr) else size
        return int(size) if isinstance(size, sympy.Integer) else size

    def typed(type_: TensorType | NumberType) -> Type:
        if isinstance(type_, NumberType):
            return NumberType(int, number(type_.expression)) if type_.kind is int else type_
        shape, strides = (tuple(map(number, sizes)) for sizes in (type_.shape, type_.strides))
        return dataclasses.replace(type_, shape=shape, strides=strides, offset=number(type_.offset))

    copies: dict[Step, Step] = {}
    for step in graph.steps:
        copies[step] = copied(step, copies)
        copies[step].type = substitute(step.type, (TensorType, NumberType), typed)
    known = {number(size): each for size, each in graph.known.items() if not isinstance(number(size), int)}
    return Trace([*copies.values()], substitute(graph.results, Step, copies.__getitem__), known)


def sparing_empty_tensors(run: Run, graph: Trace, convention: Convention, options: Options) -> Run:
    """PyTorch traces anew for an empty tensor, but not if its size depends on data. So this translates anew for one."""
    sources = {
        symbol: (step.target, axis) for step in graph.arguments for symbol, axis in plain_symbols(step.type)
    }
    sizes = [size for size in _sizes_from_data(graph.steps) if size.free_symbols <= sources.keys()]
    if not sizes:
        return run
    sources = {symbol: sources[symbol] for size in sizes for symbol in size.free_symbols}
    positive = {symbol: sympy.Dummy(integer=True, positive=True) for symbol in sources}
    doubtful = [size for size in sizes if not size.xreplace(positive).is_positive]

    @functools.lru_cache(_MOST_EMPTY_VARIANTS)
    def variant(values: frozenset[tuple[sympy.Symbol, int]]) -> Resilient:
        return Resilient(
            _specialised(graph, {key: sympy.Integer(n) for key, n in values}), convention, options
        )

    def chosen(arguments: list[Any]) -> list[Any]:
        values = {
            symbol: arguments[place] if axis is None else arguments[place].shape[axis]
            for symbol, (place, axis) in sources.items()
        }
        suspects = sizes if min(values.values()) < 1 else doubtful
        symbols = {each for size in suspects if size.xreplace(values) < 1 for each in size.free_symbols}
        return (variant(frozenset((each, values[each]) for each in symbols)) if symbols else run)(arguments)

    return chosen


# Finding the islands


def _hints(graph: Trace, symbols: Collection[sympy.Symbol], sizes: Collection[sympy.Expr]) -> dict[Any, Any]:
    """Lowerings choose by these, and what suits a large size costs a small one little. So a symbol from data stands for
    half of its bound, or else for the first small number that leaves none of the sizes empty."""
    others = {size: each.hint for size, each in graph.known.items() if size.free_symbols.isdisjoint(symbols)}
    halves = {symbol: max(_HINTS[0], graph.largest.get(symbol, 0) // 2) for symbol in symbols}
    choices = [
        {size: sympy.Integer(hint) for size, hint in (others | choice).items()}
        for choice in (halves, *(dict.fromkeys(symbols, hint) for hint in _HINTS))
    ]
    return next(
        (each for each in choices if all(size.xreplace(each).is_positive for size in sizes)), choices[1]
    )


def _hint_at_saved_sizes(graph: Trace) -> None:
    """A backward pass is given the sizes that its forward pass has found."""
    symbols = {symbol for size in graph.known for symbol in size.free_symbols if compat.is_from_data(symbol)}
    given = {symbol for size in graph.known for symbol in size.free_symbols}
    hints = _hints(
        graph, symbols, [size for size in _sizes_from_data(graph.steps) if size.free_symbols <= given]
    )
    for size, known in graph.known.items():
        if (hint := size.xreplace(hints)).is_Integer:
            graph.known[size] = dataclasses.replace(known, hint=int(hint))


def copied(step: Step, copies: Mapping[Step, Step]) -> Step:
    args, kwargs = substitute((step.args, step.kwargs), Step, copies.__getitem__)
    return dataclasses.replace(
        step, args=args, kwargs=kwargs, inputs=tuple(copies[each] for each in step.inputs)
    )


def _is_view(step: Step) -> bool:
    source = step.args[0] if step.target is operator.getitem else step
    return isinstance(source, Step) and (compat.returns_view(source.target) or source.target in VIEWED_VALUES)


def _becomes_kernels(step: Step) -> bool:
    target = step.target
    if getattr(target, "overloadpacket", None) in _BY_STORAGE or target is aten.copy_.default:
        return False
    if lowering_of(target):
        return target.namespace == "warpweld" or not calls.has_effects(step)
    return calls.is_library(target) or target in FEEDERS or target in VIEWED_VALUES


class _Outliner:
    """Goes through the steps in order. Those that need nothing of the open island are moved before it."""

    def __init__(self, graph: Trace, convention: Convention, options: Options) -> None:
        self.graph, self.options, self.home = graph, options, home_device(graph)
        self.steps: list[Step] = []
        self.members: dict[Step, None] = {}  # Of the open island.
        self.views: set[Step] = (
            set()
        )  # Of tensors outside it. Each island makes its own, and so returns none.
        self.given = {symbol for size in graph.known for symbol in size.free_symbols}
        self.found: set[sympy.Symbol] = set()
        self.sources: dict[sympy.Symbol, tuple[Step, int | None]] = {}
        self.in_place = {
            each for chain in in_place.find_chains(graph, convention).values() for each in chain.bases
        }
        # A step with several results takes them along, so an island returns only single values.
        self.items: dict[Step, list[Step]] = defaultdict(list)
        self.taken: set[Step] = set()
        for step in graph.steps:
            if step.target is operator.getitem:
                self.items[step.args[0]].append(step)
        self.last_use: dict[Step, int] = {
            each: place for place, step in enumerate(graph.steps) for each in step.inputs
        }
        substitute(graph.results, Step, lambda result: self.last_use.update({result: len(graph.steps)}))

    def outline(self) -> list[Step]:
        for place, step in enumerate(self.graph.steps):
            if step in self.taken:
                continue
            needs_island = not self.members.keys().isdisjoint(step.inputs)
            new = symbols_in(step.type) - self.given - self.found
            if not new and step.kind == "call" and self._joins(step, needs_island):
                self.members |= dict.fromkeys([step, *self.items[step]])
                self.taken.update(self.items[step])
                continue
            if needs_island or effects.is_barrier(step) or step.target is aten.copy_.default:
                self._close(place)
            if (
                not new
                and _is_view(step)
                and self._is_dynamic(step)
                and (step.target is operator.getitem or _becomes_kernels(step))
            ):
                self.views.add(step)
            (self.found if step.kind == "call" else self.given).update(new)
            for symbol, axis in plain_symbols(step.type):
                self.sources.setdefault(symbol, (step, axis))
            self.steps.append(step)
        self._close(len(self.graph.steps))
        return self._without_unused_views()

    def _is_dynamic(self, step: Step) -> bool:
        return any(not self.found.isdisjoint(symbols_in(each.type)) for each in (step, *step.inputs))

    def _joins(self, step: Step, needs_island: bool) -> bool:
        if _is_view(step) and step.args[0] not in self.members:
            return False
        if step.target in calls.LAYOUT_QUERIES:
            return needs_island
        if isinstance(step.type, NumberType):
            return needs_island and not isinstance(step.target, compat.OpOverload)
        return (
            _becomes_kernels(step)
            and self._is_at_home(step)
            and (self._is_dynamic(step) or (needs_island and step not in self.in_place))
        )

    def _is_at_home(self, step: Step) -> bool:
        """An island of a GPU's graph that had only the CPU's tensors would run in the emulator."""
        types = step.type if isinstance(step.type, tuple) else (step.type,)
        return all(each.device == self.home for each in types if isinstance(each, TensorType))

    def _close(self, place: int) -> None:
        members, self.members = self.members, {}
        results = [each for each in members if self.last_use.get(each, 0) >= place and not self.items[each]]
        if not results:
            return
        operands, island = self._extract(members, results)
        types = tuple(each.type for each in results)
        call = Step(
            "call", f"island_{results[0].name}", island, types, tuple(operands), inputs=tuple(operands)
        )
        self.steps += [call, *results]
        for item, step in enumerate(results):
            step.target, step.args, step.kwargs, step.inputs = operator.getitem, (call, item), {}, (call,)

    def _extract(self, members: Iterable[Step], results: list[Step]) -> tuple[list[Step], Island]:
        copies: dict[Step, Step] = {}
        operands: list[Step] = []

        def take(step: Step) -> None:
            if step in copies:
                return
            if step in members or step in self.views:
                for each in step.inputs:
                    take(each)
                copies[step] = copied(step, copies)
            else:
                copies[step] = Step("argument", step.name, len(operands), step.type)
                operands.append(step)

        for step in members:
            take(step)
        needed = {symbol for step in copies for symbol in symbols_in(step.type)} & self.sources.keys()
        needed -= {symbol for step in operands for symbol, _ in plain_symbols(step.type)}
        for symbol in sorted(needed, key=str):
            take(self._number(symbol))
        steps = sorted(copies.values(), key=lambda step: step.kind != "argument")
        graph = Trace(steps, tuple(copies[each] for each in results), self._known(steps))
        return operands, Island(graph, self.options)

    def _number(self, symbol: sympy.Symbol) -> Step:
        source, axis = self.sources[symbol]
        if axis is None:
            return source
        size = Step(
            "call",
            f"size_{symbol}",
            aten.sym_size.int,
            NumberType(int, symbol),
            (source, axis),
            inputs=(source,),
        )
        self.sources[symbol] = size, None
        self.steps.append(size)
        return size

    def _known(self, steps: list[Step]) -> dict[sympy.Expr, Known]:
        sizes = _sizes_from_data(steps)
        hints = _hints(self.graph, self.found, sizes)

        def describe(size: sympy.Expr) -> Known:
            hint = size.xreplace(hints)
            return Known(int(hint) if hint.is_Integer else _HINTS[0], 0 if size in sizes else None)

        numbers = (each for step in steps if step.kind == "argument" for each in _integers_in(step.type))
        return {
            size: self.graph.known.get(size) or describe(size)
            for size in numbers
            if not isinstance(size, int)
        }

    def _without_unused_views(self) -> list[Step]:
        used: set[Step] = set()
        substitute(self.graph.results, Step, used.add)
        kept = []
        for step in reversed(self.steps):
            if step in used or step not in self.views:
                used.update(step.inputs)
                kept.append(step)
        return kept[::-1]


def _integers_in(type_: Type) -> tuple[Any, ...]:
    if isinstance(type_, TensorType):
        return *type_.shape, *type_.strides
    return (type_.expression,) if isinstance(type_, NumberType) and type_.kind is int else ()


def outline_islands(graph: Trace, convention: Convention, options: Options) -> None:
    if any(compat.is_from_data(symbol) for step in graph.steps for symbol in symbols_in(step.type)):
        _hint_at_saved_sizes(graph)
        graph.steps = _Outliner(graph, convention, options).outline()
