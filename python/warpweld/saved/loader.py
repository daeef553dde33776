"""`warpweld.load`. Nothing here imports Dynamo, which takes seconds, unless the model calls PyTorch's operators."""

import json
import os
import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from warpweld import _core, host
from warpweld.errors import StrideError, UserError
from warpweld.options import Overrides, overrides_in_force
from warpweld.runtime import runtime
from warpweld.saved import entries, structures, values
from warpweld.saved.weights import load_weights

_CPU_ORDINAL = -1


def load(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    weights: Mapping[str, Tensor] | None = None,
) -> "Model":
    """Opens what `warpweld.save` wrote. The file holds code that will run, so it must be trusted.

    `device` defaults to the current GPU. `weights` replace the file's by name. One that is on the device and has
    the saved layout is used where it lies, so models can share weights or a cache.
    """
    if not isinstance(weights := weights or {}, Mapping):
        raise UserError(f"weights must map names to tensors, and is a {type(weights).__name__}.")
    file, place = _core.ModelFile(path), _place(device)
    with entries.blaming_file(path):
        return Model(file, place, weights)


def _place(chosen: torch.device | str | int | None) -> torch.device:
    if chosen is None and host.is_emulating():
        host.announce_emulator()
        chosen = "cpu"
    device = torch.device("cuda" if chosen is None else chosen)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise UserError(
            f"a model runs on a GPU or in the emulator ('cpu'), and this machine has no GPU '{device}'."
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _expression(encoded: Any) -> Any:
    return _core.decode_expression(json.dumps(encoded))


class Program:
    """A file's graph as an executable. It takes the inputs and then the weights."""

    def __init__(self, file: _core.ModelFile, device: torch.device, calls: Callable[[Any], Any]) -> None:
        self.manifest = manifest = entries.read_json(file, entries.MANIFEST)
        self.python = python = entries.read_python_part(file)
        ordinal = device.index if device.type == "cuda" else _CPU_ORDINAL
        options = _core.ProgramOptions(
            debug=False,
            autotune=False,
            cooperative=manifest["cooperative"],
            matmul=_core.MatmulMode[manifest["matmul"]],
            **vars(overrides_in_force.get() or Overrides()),
        )
        interface = _core.Interface(
            ordinal=ordinal,
            tensors=manifest["tensors"],
            scalars=python.scalars,
            symbols=[
                _core.SymbolSource(_core.SymbolKind[each["source"]], each["argument"], each["axis"])
                for each in manifest["symbols"]
            ],
            written=file.written_inputs,
            calls=[
                tile or _core.ExternalCall(calls(call), call["is_fallback"])
                for tile, call in zip(file.tile_calls(runtime(), options), python.calls, strict=True)
            ],
            results=tuple(values.decode(python.results, device)),
            tensor_results=python.tensor_results,
            size_results=[(place, _expression(size)) for place, size in python.size_results],
            assumptions=file.assumptions,
        )
        file.offer_kernels(runtime(), ordinal)
        self.executable = _core.Executable(runtime(), host.pytorch(), file.graph, options, interface)


def _aten_calls() -> Any:
    from warpweld.saved import aten_calls

    return aten_calls


class Model:
    """Called as the model that was exported. It records no gradients.

    `weights` has its parameters, buffers and constants by name. They may be changed in place.
    """

    def __init__(self, file: _core.ModelFile, device: torch.device, replaced: Mapping[str, Tensor]) -> None:
        self.device = device
        self._program = program = Program(
            file, device, lambda call: _aten_calls().decode_call(call, device).__call__
        )
        manifest, python = program.manifest, program.python
        known = {name for weight in manifest["weights"] for name in weight["names"]}
        if unknown := sorted(replaced.keys() - known, key=str):
            raise UserError(f"the model has no weight named {', '.join(map(repr, unknown))}.")
        if device.type == "cuda" and not manifest["symbols"]:
            program.executable.anticipate([])  # It is planned and loaded while the weights are copied.
        self._weights = load_weights(file, manifest["weights"], replaced, device)
        pairs = list(zip(manifest["weights"], self._weights, strict=True))
        self.weights = types.MappingProxyType(
            {name: tensor for each, tensor in pairs for name in each["names"]}
        )

        self._inputs = [(each["name"], each["is_tensor"]) for each in manifest["inputs"]]
        self._names = [*(name for name, _ in self._inputs), *(each["names"][0] for each, _ in pairs)]
        self._written_inputs = [argument for argument in manifest["written"] if argument < len(self._inputs)]
        self._inputs_at_start = [argument for argument in python.at_start if argument < len(self._inputs)]
        self._check_at_start(
            set(python.at_start) - set(self._inputs_at_start), [*self._inputs, *self._weights]
        )
        self._run: Callable[..., Sequence[Any]] = program.executable
        if manifest["needs_pytorch"]:
            self._run = _aten_calls().runner(
                program.executable, python.surroundings, python.result_count, device
            )

    @host.outside_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        python = self._program.python
        inputs = structures.leaves_of(python.parameters, python.positional, args, kwargs)
        for value, (name, is_tensor) in zip(inputs, self._inputs, strict=True):
            if not (self._is_plain_tensor(value) if is_tensor else isinstance(value, int)):
                kind = f"a plain tensor on {self.device}" if is_tensor else "an integer"
                raise UserError(f"the argument {name} must be {kind}.")
        self._check_at_start(self._inputs_at_start, inputs)
        try:
            results = self._run(*inputs, *self._weights)
        except UserError as error:
            results = self._recover(error, inputs)
        if self._written_inputs:
            host.mark_changed([inputs[argument] for argument in self._written_inputs])
        return structures.build(python.returns, results)

    def _is_plain_tensor(self, value: Any) -> bool:
        return (
            isinstance(value, Tensor)
            and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
            and value.device == self.device
            and value.layout == torch.strided
            and not value.is_neg()
        )

    def _check_at_start(self, places: Iterable[int], arguments: Sequence[Any]) -> None:
        for place in places:
            if arguments[place].storage_offset():
                raise UserError(f"'{self._names[place]}' is indexed by its storage, and must start it.")

    def _recover(self, error: UserError, inputs: Sequence[Any]) -> Sequence[Any]:
        """Nothing has run. Inputs in another layout are copied, and any other complaint is put in the user's terms."""
        arguments = self._program.manifest["tensors"]
        if isinstance(error, StrideError) and all(arguments[i] < len(inputs) for i in error.wanted):
            copies = {
                arguments[i]: inputs[arguments[i]].new_empty_strided(inputs[arguments[i]].shape, strides)
                for i, strides in error.wanted.items()
            }
            with torch.no_grad():
                for argument, copy in copies.items():
                    copy.copy_(inputs[argument])
                try:
                    results = self._run(
                        *(copies.get(i, each) for i, each in enumerate(inputs)), *self._weights
                    )
                except UserError as other:
                    raise self._renamed(other) from None
                for argument in copies.keys() & self._written_inputs:
                    inputs[argument].copy_(copies[argument])
            return results
        raise self._renamed(error) from None

    def _renamed(self, error: UserError) -> UserError:
        """The core knows tensors and arguments by their numbers."""
        arguments = self._program.manifest["tensors"]

        def name(match: re.Match[str]) -> str:
            places = arguments if match[1] == "input" else range(len(self._names))
            number = int(match[2])
            is_known = number < len(places) and places[number] < len(self._names)
            return f"'{self._names[places[number]]}'" if is_known else match[0]

        error.args = (re.sub(r"\b(input|argument) (\d+)", name, str(error)),)
        return error
