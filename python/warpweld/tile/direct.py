"""A function under `T.jit` that takes tensors, declares their shapes in its body, and runs when it is called.

Its body is translated twice. The first time stops once every tensor is declared, and tells which sizes each
`T.const` has. The second knows them as integers.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from warpweld import _core, host
from warpweld.errors import UserError
from warpweld.options import overrides_in_force
from warpweld.tile import tracing
from warpweld.tile.buffers import Argument, Tensor
from warpweld.tile.dtypes import DataType
from warpweld.tile.interpreter import Interpreter
from warpweld.tile.kernel import JITKernel
from warpweld.tile.program import PrimFunc, annotation_of, declare_parameter, parameters_of, translating
from warpweld.tile.source import Source, own_nodes, source_of, visible_names
from warpweld.tile.specializing import Specializer, frozen, is_constant
from warpweld.tile.translation import Translation, located
from warpweld.tile.values import Symbol

Returned = int | tuple[int, ...] | None  # Places among a kernel's outputs.

_MOST_LAYOUTS = 1024
_FACTS = ("shape", "strides", "dtype")


def _described(argument: Any) -> Any:
    """All of an argument that a kernel may be specialized for, as plain values."""
    if argument is None or type(argument) is tuple:
        return argument
    if isinstance(argument, torch.Tensor):
        return tuple(argument.shape), tuple(argument.stride()), argument.dtype
    if hasattr(argument, "__dlpack__") and hasattr(argument, "strides"):
        return argument.shape, tuple([n // argument.itemsize for n in argument.strides]), argument.dtype
    return "no layout"


class _Undeclared:
    """A tensor before its declaration. What is asked of it is noted, since the kernel may depend on the answer."""

    def __init__(self, name: str, layout: Any, answers: list[Any]) -> None:
        self._name, self._answers = name, answers
        self.facts = dict(zip(_FACTS, layout, strict=True)) if layout else {}

    def __getattr__(self, fact: str) -> Any:
        if fact not in self.facts:
            raise UserError(
                f"'{self._name}' has no {fact} before it is declared: `{self._name}: T.Tensor(shape, dtype)`."
            )
        answer = DataType(self.facts[fact]) if fact == "dtype" else self.facts[fact]
        self._answers.append(answer)
        return answer


class _AllDeclared(BaseException):
    """Ends the first translation."""


class _Pass(Interpreter):
    def __init__(
        self, owner: DirectFunction, translation: Translation, given: Mapping[str, Any], is_first: bool
    ) -> None:
        self.answers: list[Any] = []
        self._given, self._is_first = given, is_first
        self._positions = {name: position for position, name in enumerate(owner.signature.parameters)}
        self.undeclared = {
            name: _Undeclared(name, value if isinstance(value, tuple) else None, self.answers)
            for name, value in given.items()
            if name in owner.runtime_names and value is not None
        }
        super().__init__(owner.source, visible_names(owner.function), {**given, **self.undeclared})
        self.sizes: dict[str, int] = {}  # Of each `T.const`.
        self.sources: list[tuple[str, str, int]] = []  # Where they were read: argument, fact and axis.

    def declare(self, name: str, annotation: Any) -> None:
        if (tensor := self.undeclared.pop(name, None)) is None:
            return
        if annotation is Tensor:
            annotation = Tensor(tensor.shape, Any)
        if isinstance(annotation, Tensor):
            annotation = self._completed(name, annotation, tensor)
        self.names.values[name] = declare_parameter(
            self._translation, name, annotation, self._positions[name]
        )
        if self._is_first and not self.undeclared:
            raise _AllDeclared

    def _completed(self, name: str, declared: Tensor, tensor: _Undeclared) -> Tensor:
        """`int` for a size and `Any` for the dtype stand for those of the argument."""
        constants = (self._translation.constants or {}).values()
        for fact, sizes in (("shape", declared.shape), ("strides", declared.strides)):
            if sizes is None or fact not in tensor.facts:
                continue
            if len(sizes) != len(tensor.facts[fact]):
                raise UserError(
                    f"argument '{name}' has shape {tensor.facts['shape']}, but is declared with shape {declared.shape}."
                )
            for axis, (size, actual) in enumerate(zip(sizes, tensor.facts[fact], strict=True)):
                if isinstance(size, Symbol) and any(size is each for each in constants):
                    self.sizes.setdefault(size.name, actual)
                    self.sources.append((name, fact, axis))

        def filled(sizes: Any, fact: str) -> Any:
            return sizes and [
                getattr(tensor, fact)[i] if size is int else size for i, size in enumerate(sizes)
            ]

        dtype = tensor.dtype if declared.dtype is Any else declared.dtype
        return Tensor(
            filled(declared.shape, "shape"),
            dtype,
            strides=filled(declared.strides, "strides"),
            restrict=declared.restrict,
        )


class _Specialized(NamedTuple):
    kernel: JITKernel
    returned: Returned


def _result(outputs: Any, returned: Returned) -> Any:
    if isinstance(returned, tuple):
        return tuple([_result(outputs, place) for place in returned])
    return None if returned is None else outputs[returned] if isinstance(outputs, list) else outputs


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) == _MOST_LAYOUTS:
        cache.clear()
    cache[key] = value


class DirectFunction(Specializer):
    def __init__(self, function: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        super().__init__(function, settings)
        if self.settings.pop("out_idx", None) is not None:
            raise UserError(
                f"{self.place}: a function that takes tensors makes its outputs with T.empty, not out_idx."
            )
        self.source: Source = source_of(function)
        self._annotations: dict[str, Any] = {}
        for parameter in parameters_of(self.source):
            with contextlib.suppress(NameError):
                annotation = annotation_of(function, parameter.arg, visible_names(function))
                if annotation is Tensor or isinstance(annotation, Tensor | DataType):
                    self._annotations[parameter.arg] = annotation
        statements = [
            node
            for node in own_nodes(self.source.node.body)
            if isinstance(node, ast.AnnAssign) and not node.value
        ]
        declared = {*self._annotations, *(ast.unparse(node.target) for node in statements)}
        self._names = tuple(self.signature.parameters)
        self.runtime_names = tuple(name for name in self._names if name in declared)
        self._defaults = {
            name: each.default
            for name, each in self.signature.parameters.items()
            if each.default is not each.empty
        }
        self._call_key: Any = functools.partial(
            _core.call_key, host.pytorch(), torch.Tensor, torch.nn.Parameter
        )
        self._shortcuts: dict[Hashable, tuple[JITKernel, list[int], Returned]] = {}
        self._by_layouts: dict[Hashable, _Specialized] = {}
        self._by_sizes: dict[Hashable, _Specialized] = {}

    def named(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs):
            raise UserError(
                f"{self.place}: '{self.source.node.name}' takes {', '.join(self._names)}, each once."
            )
        return given

    def described(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Without the tensors' memory and the scalars' values."""
        return {
            name: _described(value) if name in self.runtime_names else value for name, value in given.items()
        }

    def _completed(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = {**self._defaults, **self.named(args, kwargs)}
        if len(given) != len(self._names) or any(name not in given for name in self._names):
            raise UserError(
                f"{self.place}: '{self.source.node.name}' takes {', '.join(self._names)}, but is given {', '.join(given)}."
            )
        return given

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return self._call(args, kwargs)
        given = self._completed(args, kwargs)
        if not is_constant(described := self.described(given)):
            return torch.compiler.disable(self._call)(args, kwargs)
        handle, returned = self.traced("for_dynamo", (), self._with_few_sizes(described))
        return _result(tracing.call(handle, [given[name] for name in handle[1]], {}), returned)

    def _call(self, args: Any, kwargs: Any) -> Any:
        try:
            key = self._call_key(args, kwargs, overrides_in_force.get())[0]
            shortcut = self._shortcuts.get(key)
        except TypeError:  # An argument is no plain tensor, and cannot be hashed either.
            key = shortcut = None
        if shortcut is None:
            kernel, returned = self._specialized(self.described(self._completed(args, kwargs)))
            places = [*self._names[: len(args)], *kwargs, *self._defaults]
            shortcut = kernel, [places.index(name) for name in kernel.names], returned
            if key is not None:
                _remember(self._shortcuts, key, shortcut)
        kernel, picks, returned = shortcut
        values = (*args, *kwargs.values(), *self._defaults.values())
        return _result(kernel(*[values[pick] for pick in picks]), returned)

    def _with_few_sizes(self, given: dict[str, Any]) -> dict[str, Any]:
        """With 1 for the sizes that choose no kernel, so that Dynamo may keep them dynamic."""
        kept = self.traced("sizes_that_matter", (), self._masked(given, ()))
        return given if kept is None else self._masked(given, kept)

    def _masked(self, given: Mapping[str, Any], kept: Collection[tuple[str, str, int]]) -> dict[str, Any]:
        def masked(name: str, fact: str, sizes: Any) -> Any:
            return tuple([n if (name, fact, axis) in kept else 1 for axis, n in enumerate(sizes)])

        return {
            name: (masked(name, "shape", value[0]), masked(name, "strides", value[1]), value[2])
            if name in self.runtime_names and type(value) is tuple
            else value
            for name, value in given.items()
        }

    def sizes_that_matter(self, **given: Any) -> tuple[tuple[str, str, int], ...] | None:
        """None if any may."""
        with contextlib.suppress(UserError):
            first = self._first_pass(given)
            if all(isinstance(answer, DataType) for answer in first.answers):
                return tuple(first.sources)
        return None

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """In place of the tensors, each `T.const` may be given by name."""
        absent = dict.fromkeys(self.runtime_names, "absent")
        return self._specialized(self.described(absent | self._defaults | self.named(args, kwargs))).kernel

    def for_dynamo(self, *args: Any, **kwargs: Any) -> Any:
        kernel, returned = self._specialized(kwargs)
        return kernel.handle, returned

    def _specialized(self, given: dict[str, Any]) -> _Specialized:
        key = frozen(given), overrides_in_force.get()
        if (found := self._by_layouts.get(key)) is None:
            found = self._translate(given)
            _remember(self._by_layouts, key, found)
        return found

    def _start(self, translation: Translation, given: Mapping[str, Any], is_first: bool) -> _Pass:
        arguments = {name: value for name, value in given.items() if name in self._names}
        return _Pass(self, translation, arguments, is_first)

    def _run(self, body: _Pass) -> Any:
        for parameter in parameters_of(self.source):
            if parameter.arg in self._annotations:
                with body.at(parameter):
                    body.declare(parameter.arg, self._annotations[parameter.arg])
        return body.run()

    def _first_pass(self, given: Mapping[str, Any]) -> _Pass:
        named = {name: value for name, value in given.items() if name not in self._names}
        with translating(self.source) as translation:
            translation.constants = dict(named)
            first = self._start(translation, given, is_first=True)
            with contextlib.suppress(_AllDeclared):
                self._run(first)
            first.sizes |= named
            for name in translation.constants.keys() - first.sizes.keys():
                raise located(
                    translation.location,
                    f"T.const('{name}') is not by itself a size or a stride of an argument.",
                )
        return first

    def _translate(self, given: dict[str, Any]) -> _Specialized:
        first = self._first_pass(given)
        fixed = {
            name: value is None if name in self.runtime_names else value
            for name, value in sorted(given.items())
        }
        key = frozen((fixed, first.sizes, first.answers)), overrides_in_force.get()
        if key not in self._by_sizes:
            with translating(self.source) as translation:
                translation.constants = dict(first.sizes)
                result = self._run(self._start(translation, given, is_first=False))
                returned = _places(result, translation)
                function = PrimFunc(translation)
            count = len(function.parameters)
            outputs = range(count - len(translation.outputs), count)
            self._by_sizes[key] = _Specialized(JITKernel(function, outputs, **self.settings), returned)
        return self._by_sizes[key]


def _places(result: Any, translation: Translation) -> Returned:
    def place_of(tensor: Any) -> int:
        if not isinstance(tensor, Argument) or tensor not in translation.outputs:
            raise located(
                translation.location, f"'{translation.name}' can only return what T.empty has made."
            )
        return translation.outputs.index(tensor)

    if isinstance(result, tuple | list):
        return tuple(map(place_of, result))
    return None if result is None else place_of(result)
