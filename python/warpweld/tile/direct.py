"""A function under `T.jit` that takes tensors, and runs when it is called."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from warpweld import _core, host
from warpweld.errors import UserError
from warpweld.options import overrides_in_force
from warpweld.tile import tracing
from warpweld.tile.declarations import NO_LAYOUT, Declarations, Origin, Returned, layout_of
from warpweld.tile.kernel import JITKernel
from warpweld.tile.specializing import Specializer, frozen, is_constant
from warpweld.tile.values import DataType

_MOST_LAYOUTS = 1024


def _result(outputs: Any, returned: Returned) -> Any:
    if isinstance(returned, tuple):
        return tuple([_result(outputs, place) for place in returned])
    if returned is None:
        return None
    return outputs[returned] if isinstance(outputs, list) else outputs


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
        self._declarations = Declarations(function)
        self._names, self.runtime_names = self._declarations.names, self._declarations.runtime_names
        parameters = self.signature.parameters.values()
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self._call_key: Any = functools.partial(
            _core.call_key, host.pytorch(), torch.Tensor, torch.nn.Parameter
        )

        # From the quickest key to the one that the most calls share.
        self._by_call: dict[Hashable, tuple[JITKernel, Returned, list[int]]] = {}
        self._by_layouts: dict[Hashable, tuple[JITKernel, Returned]] = {}
        self._by_survey: dict[Hashable, tuple[JITKernel, Returned]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            return self._call(args, kwargs)
        given = self._all_named(args, kwargs)
        if not is_constant(described := self.described(given)):
            return torch.compiler.disable(self._call)(args, kwargs)
        origins = self.traced("origins", (), self.masked(described, ()))
        handle, returned = self.traced("for_dynamo", (), self.masked(described, origins))
        return _result(tracing.call(handle, [given[name] for name in handle[1]], {}), returned)

    def _call(self, args: Any, kwargs: Any) -> Any:
        try:
            key = self._call_key(args, kwargs, overrides_in_force.get())[0]
            found = self._by_call.get(key)
        except TypeError:  # An argument is no plain tensor, and cannot be hashed either.
            key = found = None
        if found is None:
            kernel, returned = self._specialized(described := self.described(self._all_named(args, kwargs)))
            names = [*self._names[: len(args)], *kwargs, *self._defaults]
            found = kernel, returned, [names.index(name) for name in kernel.names]
            if key is not None and is_constant(described):
                _remember(self._by_call, key, found)
        kernel, returned, places = found
        values = (*args, *kwargs.values(), *self._defaults.values())
        return _result(kernel(*[values[place] for place in places]), returned)

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """In place of the tensors, each `T.const` may be given by name."""
        return self._specialized(self.described(self._completed(self.named(args, kwargs))))[0]

    def for_dynamo(self, *args: Any, **kwargs: Any) -> Any:
        kernel, returned = self._specialized(kwargs)
        return kernel.handle, returned

    def _specialized(self, given: dict[str, Any]) -> tuple[JITKernel, Returned]:
        key = frozen(given), overrides_in_force.get()
        if (found := self._by_layouts.get(key)) is None:
            survey = self._declarations.survey(given)
            others = [
                given[name] is None if name in self.runtime_names else given.get(name) for name in self._names
            ]
            shared_key = frozen((others, sorted(survey.sizes.items()), survey.answers)), key[1]
            if (found := self._by_survey.get(shared_key)) is None:
                function, outputs, returned = self._declarations.translate(given, survey)
                found = self._by_survey[shared_key] = JITKernel(function, outputs, **self.settings), returned
            _remember(self._by_layouts, key, found)
        return found

    # Arguments by name

    def named(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        if len(given) != len(args) + len(kwargs):
            raise UserError(f"{self.place}: the function takes {', '.join(self._names)}, each once.")
        return given

    def _all_named(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = {**self._defaults, **self.named(args, kwargs)}
        if sorted(given) != sorted(self._names):
            raise UserError(
                f"{self.place}: the function takes {', '.join(self._names)}, not {', '.join(given)}."
            )
        return given

    def _completed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict.fromkeys(self.runtime_names, NO_LAYOUT), **self._defaults, **given}

    def described(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Without the tensors' memory and the scalars' values."""
        return {
            name: layout_of(value) if name in self.runtime_names else value for name, value in given.items()
        }

    def origins(self, /, **described: Any) -> tuple[Origin, ...] | None:
        """Which sizes and strides choose the kernel, or None if any may."""
        with contextlib.suppress(UserError):
            survey = self._declarations.survey(self._completed(described))
            if all(isinstance(answer, DataType) for answer in survey.answers):
                return tuple(survey.origins)
        return None

    def masked(self, described: Mapping[str, Any], kept: Collection[Origin] | None) -> dict[str, Any]:
        """With 1 for the other sizes and strides, so that Dynamo may keep them dynamic."""

        def mask(name: str, fact: str, sizes: Any) -> Any:
            return tuple([n if kept is None or (name, fact, i) in kept else 1 for i, n in enumerate(sizes)])

        return {
            name: (mask(name, "shape", value[0]), mask(name, "strides", value[1]), value[2])
            if name in self.runtime_names and type(value) is tuple
            else value
            for name, value in described.items()
        }
