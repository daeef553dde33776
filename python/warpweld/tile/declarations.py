"""Translates a function that takes tensors and declares their shapes in its body.

The body is translated twice. A survey stops once every tensor is declared, and tells which value each `T.const`
has. The second translation knows them as integers.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from warpweld.errors import UserError
from warpweld.tile.buffers import Argument
from warpweld.tile.interpreter import Interpreter
from warpweld.tile.parameters import Tensor
from warpweld.tile.program import PrimFunc, annotation_of, declare_parameter, parameters_of, translating
from warpweld.tile.source import own_nodes, source_of, visible_names
from warpweld.tile.translation import Translation, current, located
from warpweld.tile.values import DataType, Symbol

Returned = int | tuple[int, ...] | None  # Places among a kernel's outputs.
Origin = tuple[str, str, int]  # An argument's name, "shape" or "strides", and an axis.

NO_LAYOUT = "no layout"


def layout_of(argument: Any) -> Any:
    """All of an argument that a kernel may be specialized for: its shape, strides and dtype, as a plain tuple."""
    if argument is None or type(argument) is tuple:
        return argument
    if isinstance(argument, torch.Tensor):
        return tuple(argument.shape), tuple(argument.stride()), argument.dtype
    if hasattr(argument, "__dlpack__") and hasattr(argument, "strides"):
        return argument.shape, tuple([n // argument.itemsize for n in argument.strides]), argument.dtype
    return NO_LAYOUT


@dataclass
class Survey:
    """What a translation depends on, of its tensors."""

    sizes: dict[str, int]  # Of each `T.const`.
    origins: list[Origin] = field(default_factory=list)  # Where those were read.
    # To what the body asked of tensors before it declared them.
    answers: list[Any] = field(default_factory=list)


class _Undeclared:
    def __init__(self, name: str, layout: Any, survey: Survey) -> None:
        self._name, self._survey = name, survey
        self.facts = (
            {} if layout == NO_LAYOUT else dict(zip(("shape", "strides", "dtype"), layout, strict=True))
        )

    def __getattr__(self, fact: str) -> Any:
        if fact not in self.facts:
            raise UserError(f"'{self._name}' has no {fact} before `{self._name}: T.Tensor(shape, dtype)`.")
        self._survey.answers.append(DataType(self.facts[fact]) if fact == "dtype" else self.facts[fact])
        return self._survey.answers[-1]

    def completed(self, declared: Tensor) -> Tensor:
        """`int` for a size and `Any` for the dtype stand for those of the argument."""
        shape = self._sizes("shape", declared.shape)
        strides = None if declared.strides is None else self._sizes("strides", declared.strides)
        dtype = self.dtype if declared.dtype is Any else declared.dtype
        return Tensor(shape, dtype, strides=strides, restrict=declared.restrict)

    def _sizes(self, fact: str, declared: Sequence[Any]) -> list[Any]:
        if fact in self.facts and len(declared) != len(self.facts[fact]):
            raise UserError(
                f"argument '{self._name}' has {fact} {self.facts[fact]}, but is declared with {fact} {declared}."
            )
        constants = current().constants or {}
        for axis, size in enumerate(declared if fact in self.facts else ()):
            if isinstance(size, Symbol) and any(size is each for each in constants.values()):
                self._survey.sizes.setdefault(size.name, self.facts[fact][axis])
                self._survey.origins.append((self._name, fact, axis))
        return [getattr(self, fact)[axis] if size is int else size for axis, size in enumerate(declared)]


class _AllDeclared(BaseException):
    """Ends a survey."""


class _Body(Interpreter):
    def __init__(self, owner: Declarations, given: Mapping[str, Any], survey: Survey) -> None:
        self._owner = owner
        self._undeclared = {
            name: _Undeclared(name, given[name], survey)
            for name in owner.runtime_names
            if given.get(name) is not None
        }
        arguments = {name: value for name, value in given.items() if name in owner.names}
        super().__init__(owner.source, visible_names(owner.function), arguments | self._undeclared)

    def run(self) -> Any:
        for parameter in parameters_of(self._source):
            if parameter.arg in self._owner.annotations:
                with self.at(parameter):
                    self.declare(parameter.arg, self._owner.annotations[parameter.arg])
        return super().run()

    def declare(self, name: str, annotation: Any) -> None:
        if (argument := self._undeclared.pop(name, None)) is None:
            return
        if annotation is Tensor:
            annotation = Tensor(argument.shape, Any)
        if isinstance(annotation, Tensor):
            annotation = argument.completed(annotation)
        position = self._owner.names.index(name)
        self.names.values[name] = declare_parameter(self._translation, name, annotation, position)


class _SurveyedBody(_Body):
    def declare(self, name: str, annotation: Any) -> None:
        super().declare(name, annotation)
        if not self._undeclared:
            raise _AllDeclared


class Declarations:
    """`given` has the `layout_of` each argument of the kernel's, the others as they are, and any `T.const` by name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.source = function, source_of(function)
        self.names = tuple(parameter.arg for parameter in parameters_of(self.source))
        self.annotations: dict[str, Any] = {}
        for name in self.names:
            with contextlib.suppress(NameError):
                annotation = annotation_of(function, name, visible_names(function))
                if annotation is Tensor or isinstance(annotation, Tensor | DataType):
                    self.annotations[name] = annotation
        in_body = (node for node in own_nodes(self.source.node.body) if isinstance(node, ast.AnnAssign))
        declared = {*self.annotations, *(ast.unparse(node.target) for node in in_body if not node.value)}
        self.runtime_names = tuple(name for name in self.names if name in declared)  # The kernel's arguments.

    def survey(self, given: Mapping[str, Any]) -> Survey:
        survey = Survey({name: value for name, value in given.items() if name not in self.names})
        with translating(self.source) as translation:
            translation.constants = dict(survey.sizes)
            with contextlib.suppress(_AllDeclared):
                _SurveyedBody(self, given, survey).run()
            for name in translation.constants.keys() - survey.sizes.keys():
                raise located(
                    translation.location,
                    f"T.const('{name}') is not by itself a size or a stride of an argument.",
                )
        return survey

    def translate(self, given: Mapping[str, Any], survey: Survey) -> tuple[PrimFunc, range, Returned]:
        """The function, the places of its outputs among its parameters, and which of them it returns."""
        with translating(self.source) as translation:
            translation.constants = dict(survey.sizes)
            result = _Body(self, given, Survey({})).run()
            count = len(translation.parameters)
            return (
                PrimFunc(translation),
                range(count - len(translation.outputs), count),
                _places(result, translation),
            )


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
