"""`warpweld.save`."""

import functools
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.export import ExportedProgram

from warpweld import _core, progress
from warpweld.errors import InternalError, Notice, UserError, warn_caller
from warpweld.frontend import calls
from warpweld.frontend.assemble import Parts, Translation, translate
from warpweld.frontend.tile_calls import TileCalls
from warpweld.frontend.translate import home_device
from warpweld.lowering.value import Size
from warpweld.options import Options
from warpweld.runtime import runtime
from warpweld.saved import aten_calls, entries, structures, values
from warpweld.saved.exported import Exported, Weight, memory_order
from warpweld.trace import Step, TensorType, Trace

_OPTIONS = ("cooperative", "matmul", "strict")


def save(
    program: ExportedProgram,
    path: str | os.PathLike[str],
    *,
    arch: str | None = None,
    options: Mapping[str, Any] | None = None,
    examples: Iterable[tuple[Sequence[Any], Mapping[str, Any]]] = (),
) -> None:
    """Writes one file with the program's graph, weights and kernels. It needs no GPU.

    `arch` defaults to this machine's GPU, or else to "sm_90". The kernels are those for the arguments that the
    program was exported with, and for each `(args, kwargs)` of `examples`. Other sizes may compile when they come.
    """
    if not isinstance(program, ExportedProgram):
        raise UserError(f"save takes what torch.export.export returns, not a {type(program).__name__}.")
    if not Path(path).parent.is_dir():
        raise UserError(f"cannot write {path}: its folder does not exist.")
    chosen = _options(options or {}, arch)
    exported = Exported(program)
    traced = exported.trace(chosen)
    constants = _make_arguments_of_constants(traced.trace)
    translation = translate(traced.trace, traced.convention, chosen)
    description = _Description(exported, [*exported.weights, *constants], translation)
    if reasons := description.needs_pytorch:
        message = f"only Python can load {path}, since it needs PyTorch for {', '.join(reasons)}."
        if chosen.strict:
            raise UserError(f"the option 'strict' is set, but {message}")
        warn_caller(f"warpweld: {message}", Notice)
    contents = description.contents(chosen, examples)
    with progress.showing("saving"):
        _core.save_model(runtime(), path, metadata.version("warpweld"), contents)


def _options(given: Mapping[str, Any], arch: str | None) -> Options:
    chosen = Options.parse(given)
    if others := [name for name, value in given.items() if name not in _OPTIONS and value]:
        raise UserError(f"a saved model has no option {others[0]!r}. Its options are {', '.join(_OPTIONS)}.")
    if arch is None and torch.cuda.is_available():
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    arch = arch or "sm_90"
    runtime().has_wgmma(arch)  # Refuses an unknown one before anything is traced.
    return replace(chosen, overrides=replace(chosen.overrides, device=arch), stands_alone=True)


def _make_arguments_of_constants(trace: Trace) -> list[Weight]:
    """Tracing makes some. They are saved as weights are."""
    found: list[Weight] = []
    first, home = len(trace.arguments), home_device(trace)
    for step in trace.steps:
        if step.kind == "constant" and isinstance(step.type, TensorType) and step.type.device == home:
            found.append(Weight([f"constant/{len(found)}"], step.target))
            step.kind, step.target = "argument", first + len(found) - 1
    return found


def _as_json(size: Size) -> Any:
    return json.loads(_core.encode_expression(size))


def _text_entry(text: str) -> tuple[str, Sequence[int], Any]:
    array = numpy.frombuffer(text.encode(), numpy.uint8)
    return "uint8", array.shape, array


def _weight_entry(weight: Weight) -> tuple[str, Sequence[int], Any]:
    dense = weight.tensor.permute(memory_order(weight.tensor)).cpu().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided([dense.numel()], [1])
    return str(dense.dtype).removeprefix("torch."), tuple(dense.shape), flat.view(torch.uint8).numpy()


def _read_symbol(source: _core.SymbolSource, name: str, value: Any) -> int:
    if source.kind is _core.SymbolKind.number:
        if not isinstance(value, int):
            raise UserError(f"an example's {name} must be an integer.")
        return value
    if not isinstance(value, torch.Tensor) or source.axis >= value.ndim:
        raise UserError(f"an example's {name} must be a tensor of more than {source.axis} axes.")
    return (value.shape if source.kind is _core.SymbolKind.size else value.stride())[source.axis]


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    return tensor.storage_offset() == 0 and tensor.nbytes == tensor.untyped_storage().nbytes()


def _short_location(step: Step) -> str:
    """The folders of the machine that saved a model are nobody else's business."""
    return step.location.rpartition("/")[2]


def _role(step: Step) -> str:
    if step.kind != "call":
        return "given"
    if calls.is_library(step.target):
        return "library"
    return "work" if calls.is_fallback(step) else "other"


class _Description:
    """All of a file but its kernels."""

    def __init__(self, exported: Exported, weights: Sequence[Weight], translation: Translation) -> None:
        if translation.fault is not None:
            raise InternalError(
                f"the compiler failed on the model: {translation.fault}"
            ) from translation.fault
        if translation.parts is None:
            raise UserError(f"the model cannot be saved, because {translation.other_calls[0][1]}.")
        self._exported, self._weights, self._translation = exported, weights, translation
        self._parts: Parts = translation.parts
        self._translator = self._parts.translator
        self._input_names = list(exported.inputs)
        self._at_start = sorted({argument for argument, _ in self._translator.around.placed})
        self._tile_calls = TileCalls()
        self._check_weights()
        self._check_integers()

    def _check_weights(self) -> None:
        storages = Counter(weight.tensor.untyped_storage().data_ptr() for weight in self._weights)
        for argument, weight in enumerate(self._weights, len(self._input_names)):
            is_shared = storages[weight.tensor.untyped_storage().data_ptr()] > 1
            if argument in self._parts.written and is_shared and weight.tensor.numel():
                raise UserError(
                    f"'{weight.names[0]}' is updated, and shares its storage with another weight."
                )
            if argument in self._at_start and not _fills_its_storage(weight.tensor):
                raise UserError(f"'{weight.names[0]}' is indexed by its storage, of which it is only a part.")
            if weight.names[0].startswith(entries.RESERVED):
                raise UserError(f"a weight cannot be named '{weight.names[0]}'.")

    def _check_integers(self) -> None:
        read = {source.argument for source in self._translator.sizes.sources}
        for step, name in zip(self._translator.trace.arguments, self._input_names, strict=False):
            if not isinstance(step.type, TensorType) and step.target not in read:
                raise UserError(f"the argument {name} cannot change by itself. Export it as a constant.")

    @property
    def needs_pytorch(self) -> list[str]:
        around = self._translator.around
        names = [step.op for step, _ in self._translation.externals if not calls.is_tile_kernel(step)]
        names += [
            values.function_name(call.target).removeprefix("ops.")
            for call in (*around.prologue, *around.epilogue)
        ]
        if not names and (
            around.held_arguments or around.held_results or around.appended or around.constants
        ):
            names.append("values that kernels cannot use")
        return sorted(set(names))

    def contents(
        self, options: Options, examples: Iterable[Any]
    ) -> dict[str, tuple[str, Sequence[int], Any]]:
        texts = {
            entries.GRAPH: _core.encode_graph(self._parts.graph),
            entries.MANIFEST: json.dumps(self._manifest(options, examples)),
            entries.PYTHON: json.dumps(vars(self._for_python())),
            entries.OPERATORS: json.dumps(self._operators()),
        }
        texts |= {f"{entries.TILE}/{i}": kernel for i, kernel in enumerate(self._tile_calls.kernels)}
        weights = {weight.names[0]: _weight_entry(weight) for weight in self._weights}
        return weights | {name: _text_entry(text) for name, text in texts.items()}

    def _manifest(self, options: Options, examples: Iterable[Any]) -> dict[str, Any]:
        translator = self._translator
        conditions = self._conditions()
        return {
            "inputs": [
                {"name": name, "is_tensor": isinstance(step.type, TensorType)}
                for name, step in zip(self._input_names, translator.trace.arguments, strict=False)
            ],
            "weights": [{"names": each.names, "order": memory_order(each.tensor)} for each in self._weights],
            "tensors": list(self._translation.inputs),
            "written": sorted(self._parts.written),
            "symbols": [
                {"source": each.kind.name, "argument": each.argument, "axis": each.axis}
                for each in translator.sizes.sources
            ],
            "conditions": [{"holds": _as_json(holds), "text": text} for holds, text in conditions.items()],
            "integers": [_as_json(integer) for integer in sorted(translator.sizes.integers, key=str)],
            "calls": [
                self._tile_calls.encode(call) if calls.is_tile_kernel(step) else None
                for step, call, _ in translator.externals
            ],
            "needs_pytorch": self.needs_pytorch,
            "matmul": options.matmul,
            "cooperative": options.cooperative,
            "architecture": options.overrides.device,
            "examples": [
                list(self._translation.hints),
                *(self._symbols(each, conditions) for each in examples),
            ],
        }

    def _conditions(self) -> dict[Size, str]:
        def name(symbol: re.Match[str]) -> str:
            source = self._translator.sizes.sources[int(symbol[1])]
            if source.argument >= len(self._input_names):
                return symbol[0]
            axis = f".shape[{source.axis}]" if source.kind is _core.SymbolKind.size else ""
            return self._input_names[source.argument] + axis

        in_users_terms = functools.partial(re.sub, r"\bs(\d+)\b", name)

        # Expressions take a symbol's lower bound for granted, so it is checked on one that has none.
        found: dict[Size, str] = {}
        for size in filter(self._translator.sizes.can_convert, self._translator.trace.known):
            match _as_json(self._translator.sizes.convert(size)):
                case ["symbol", number, int(lowest), _]:
                    holds = _core.at_most(lowest, _core.tile.symbol(number, None))
                    found[holds] = in_users_terms(f"s{number} >= {lowest}")
        for holds, text in self._exported.sizes.conditions(self._translator.sizes):
            found.setdefault(holds, text)
        for holds in sorted(self._translator.graph.assumptions, key=str):
            found.setdefault(holds, in_users_terms(str(holds)))
        found.pop(1, None)
        return found

    def _symbols(self, example: Any, conditions: Mapping[Size, str]) -> list[int]:
        if not (isinstance(example, tuple | list) and len(example) == 2 and isinstance(example[1], Mapping)):
            raise UserError(
                "each of the examples must be a pair: a tuple of arguments, and a dict of keywords."
            )
        leaves = structures.leaves_of(self._exported.parameters, self._exported.positional, *example)
        sources = self._translator.sizes.sources
        if any(source.argument >= len(leaves) for source in sources):
            raise UserError("the model has sizes that only Python can work out, and so takes no examples.")
        symbols = [
            _read_symbol(each, self._input_names[each.argument], leaves[each.argument]) for each in sources
        ]
        for holds, text in conditions.items():
            if not _core.exact_value(holds, symbols):
                raise UserError(f"an example is not among the model's calls, where {text}.")
        return symbols

    def _for_python(self) -> entries.PythonPart:
        parts, translator = self._parts, self._translator
        return entries.PythonPart(
            parameters=self._exported.parameters,
            positional=self._exported.positional,
            returns=self._exported.results,
            result_count=len(translator.trace.results),
            results=values.encode(list(parts.results)),
            tensor_results=parts.tensor_results,
            size_results=[(place, _as_json(size)) for place, size in parts.size_results],
            scalars=translator.scalars,
            calls=[
                None
                if calls.is_tile_kernel(step)
                else aten_calls.encode_call(call) | {"is_fallback": calls.is_fallback(step)}
                for step, call, _ in translator.externals
            ],
            surroundings=aten_calls.encode_surroundings(translator.around),
            at_start=self._at_start,
        )

    def _operators(self) -> dict[str, Any]:
        """For `explain`. The graph's nodes have their places as origins."""
        steps = self._translator.trace.steps
        places = {step: place for place, step in enumerate(steps)}

        def describe(step: Step) -> dict[str, Any]:
            return {
                "name": step.name,
                "op": step.op,
                "inputs": [each.name for each in step.inputs],
                "type": ", ".join(map(str, step.type)) if isinstance(step.type, tuple) else str(step.type),
                "location": _short_location(step),
                "role": _role(step),
            }

        return {
            "operators": [describe(step) for step in steps],
            "calls": [(places[step], reason) for step, reason in self._translation.externals],
            "other_calls": [(places[step], reason) for step, reason in self._translation.other_calls],
        }
