"""`T.prim_func`: a function, translated."""

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError, callers_frame
from warpweld.host import outside_dynamo
from warpweld.tile.buffers import Argument
from warpweld.tile.interpreter import Interpreter
from warpweld.tile.parameters import Tensor
from warpweld.tile.source import Source, source_of, visible_names
from warpweld.tile.translation import LocatedError, Translation, located
from warpweld.tile.values import DataType, Symbol


class PrimFunc:
    """One or more kernels and their parameters. `compile` or `jit` makes it something that can be called."""

    def __init__(self, translation: Translation) -> None:
        if not translation.kernels:
            raise located(translation.location, f"'{translation.name}' has no `with T.Kernel(...)`.")
        self.name, self.location = translation.name, translation.location
        self.parameters = [
            each.value for each in translation.parameters if isinstance(each.value, Argument | Symbol)
        ]
        self.workspaces = [each for each in translation.workspaces if isinstance(each, Argument)]
        self.rules = translation.rules
        with translation.activated():
            tensors = [
                ir.TileTensor(each.record(), str(each.shape), each.aliasing)
                for each in (*self.parameters, *self.workspaces)
                if isinstance(each, Argument)
            ]
        scalars = [
            ir.TileScalar(
                each.name,
                each.value.dtype.core,
                translation.symbol_id(each.value) if each.value.dtype.is_integer else None,
                each.location,
            )
            for each in translation.parameters
            if isinstance(each.value, Symbol)
        ]
        self.symbols = list(translation.symbols.values())  # By id.
        symbols = [ir.TileSymbol(each.name, each.dtype.core) for each in self.symbols]
        self.definition = ir.TileDefinition(
            self.name, self.location, tensors, scalars, symbols, translation.requirements, translation.kernels
        )
        self.definition.verify()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise UserError(
            f"'{self.name}' is not compiled. Pass it to T.compile, or return it from a function under T.jit."
        )

    def __repr__(self) -> str:
        return f"<tile function '{self.name}' at {self.location.file}:{self.location.line}>"


def declare_parameter(
    translation: Translation, name: str, annotation: Any, position: int
) -> Argument | Symbol:
    value: Argument | Symbol
    if isinstance(annotation, Tensor):
        value = annotation.argument(name)
    elif isinstance(annotation, DataType) or any(annotation is each for each in (int, float, bool)):
        value = Symbol(name, DataType(DataType(annotation).core), is_argument=True)
        if value.dtype.is_float and value.dtype.bytes == 1:
            raise UserError(f"a scalar argument cannot be {value.dtype}. Pass a float32, and convert it.")
    else:
        raise UserError(f"the parameter '{name}' needs a type, such as T.Tensor((n,), 'float32') or T.int32.")
    translation.add_parameter(name, value, position)
    return value


def parameters_of(source: Source) -> list[ast.arg]:
    given = source.node.args
    if extra := given.vararg or given.kwarg:
        raise located(source.location(extra), "a kernel cannot have `*` or `**` parameters.")
    return [*given.posonlyargs, *given.args, *given.kwonlyargs]


def annotation_of(function: Callable[..., Any], name: str, names: Mapping[str, Any]) -> Any:
    """Under `from __future__ import annotations` they are text."""
    annotation = inspect.get_annotations(function).get(name)
    if isinstance(annotation, str) and not isinstance(annotation, DataType):
        return eval(annotation, dict(names))
    return annotation


@contextmanager
def translating(source: Source) -> Iterator[Translation]:
    translation = Translation(source.node.name, source.location(source.node))
    try:
        with translation.activated():
            yield translation
    except LocatedError as error:  # The translator's own frames would tell the user nothing.
        raise UserError(str(error)) from error.__cause__


@outside_dynamo
def prim_func(function: Callable[..., Any]) -> PrimFunc:
    """Translates a kernel. What it finds in its closure and its globals is fixed from here on."""
    source = source_of(function)
    around = getattr(callers_frame()[0], "f_locals", {})  # A name that only annotations use is in no closure.
    with translating(source) as translation:
        interpreter = Interpreter(source, visible_names(function), {})
        for position, parameter in enumerate(parameters_of(source)):
            with interpreter.at(parameter):
                annotation = annotation_of(function, parameter.arg, {**interpreter.names.values, **around})
                interpreter.names.values[parameter.arg] = declare_parameter(
                    translation, parameter.arg, annotation, position
                )
        if interpreter.run() is not None:
            raise located(
                translation.location, "a T.prim_func returns nothing. Name its outputs with out_idx."
            )
        return PrimFunc(translation)
