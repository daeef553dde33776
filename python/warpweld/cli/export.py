"""`warpweld export`: a program as source that builds with nvcc and runs without warpweld.

The core writes the CUDA and the extension. This adds `ModelNew`, which hands the extension its tensors and
makes the calls that are ATen's.
"""

import dataclasses
import itertools
import math
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from warpweld import compat
from warpweld.cli import terminal
from warpweld.cli.errors import Failure, WrongUse
from warpweld.cli.explain import architecture
from warpweld.cli.program_file import Program
from warpweld.frontend.assemble import Translation, translate
from warpweld.frontend.calls import is_library
from warpweld.frontend.passes import Pass, trace_passes
from warpweld.frontend.runner import Runner, Surroundings
from warpweld.lowering.random import seeds
from warpweld.lowering.value import CORE_DTYPES
from warpweld.options import Options, Overrides
from warpweld.runtime import runtime
from warpweld.trace import NumberType, Step, TensorType


@dataclass(frozen=True)
class _Result:
    """Stands for one of the graph's results in what the model returns."""

    place: int


@dataclass(frozen=True)
class _Traced:
    forward: Pass
    arguments: Sequence[Any]  # Of the graph.
    returned: Any
    tensor_names: dict[int, tuple[Tensor, str]]  # From before the call, which may assign attributes.


def _trace(model: nn.Module, inputs: Sequence[Any]) -> _Traced:
    graphs, tensor_names = [], _tensor_names(model, inputs)

    def backend(module: fx.GraphModule, arguments: Sequence[Any]) -> Callable[..., Any]:
        forward = trace_passes(module, arguments, Options())[1][0]
        count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
        graphs.append((forward, arguments, count))
        return lambda *unused: tuple(map(_Result, range(count)))

    torch.compiler.reset()
    # Attention that is not fused must be traced as products and a softmax. With MATH alone, none would be fused.
    backends = [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]
    with torch.no_grad(), sdpa_kernel(backends, set_priority=True):
        try:
            returned = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(*inputs)
        except compat.GraphBreak as error:
            raise Failure(
                f"export needs a model that traces as one graph: {str(error).splitlines()[0]}"
            ) from error
    if not graphs:
        raise Failure("the model computes nothing, so there is nothing to export")
    forward, arguments, count = graphs[-1]
    if (forward.convention.arguments, len(forward.trace.results)) != (len(arguments), count):
        raise Failure(
            "export needs a model that neither reshapes an input in place nor writes to aliased tensors"
        )
    return _Traced(forward, arguments, returned, tensor_names)


def _translate(forward: Pass, arch: str) -> Translation:
    """An export has no cuBLASLt. Without `wgmma`, a product that the library would get stays a call of ATen's."""
    trace, options = forward.trace, Options(overrides=Overrides(device=arch))
    translation = translate(trace, forward.convention, options)
    if translation.executable is None or runtime().has_wgmma(arch):
        return translation
    library_calls = translation.executable.explain(translation.hints, [], arch).library_calls
    steps = {trace.steps[origin] for call in library_calls for origin in call.origins}
    return translate(trace, forward.convention, options, {step for step in steps if is_library(step.target)})


def _constants(translation: Translation) -> list[Tensor] | None:
    """The tensors that follow the graph's arguments. None if the core needs more of Python than those."""
    around = translation.run.around if isinstance(translation.run, Runner) else Surroundings()
    types = (
        t for step, _ in translation.externals for t in compat.pytree.tree_leaves(step.type) if t is not None
    )
    if not all(isinstance(t, TensorType) and t.dtype in CORE_DTYPES for t in types):
        return None
    if (
        dataclasses.replace(around, constants={}, appended=[])
        or set(around.appended) != around.constants.keys()
    ):
        return None
    return [around.constants[key] for key in around.appended]


def _python(value: Any, name_of: Callable[[Any], str]) -> str:
    """An expression for a structure of plain values. `name_of` gives one for any other leaf."""
    if isinstance(value, list | tuple):
        items = ", ".join(_python(item, name_of) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_python(k, name_of)}: {_python(v, name_of)}" for k, v in value.items()) + "}"
        )
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, torch.device):
        return "'cuda'"
    is_plain = value is None or isinstance(
        value, int | float | str | torch.dtype | torch.layout | torch.memory_format
    )
    return repr(value) if is_plain else name_of(value)


def _refuse(value: Any) -> str:
    raise Failure(f"export cannot write a value of type {type(value).__name__}")


def _call(step: Step) -> str:
    operands = itertools.count()

    def name_of(value: Any) -> str:
        if isinstance(value, Step) and isinstance(value.type, TensorType):
            return f"t[{next(operands)}]"
        return (
            _python(value.type.expression, _refuse)
            if isinstance(value, Step) and isinstance(value.type, NumberType)
            else _refuse(value)
        )

    if step.target is seeds:
        return f"seeds({step.args[0]})"
    if not isinstance(step.target, compat.OpOverload) or step.target.namespace == "warpweld":
        raise Failure(f"export cannot write a call of {step.op}")
    arguments = [_python(arg, name_of) for arg in step.args]
    arguments += [f"{name}={_python(value, name_of)}" for name, value in step.kwargs.items()]
    return f"torch.ops.{step.op}({', '.join(arguments)})"


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(f"{path}[{_python(key, _refuse)}]", item)
    else:
        yield path, value


def _attributes(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Each with an expression for its module, and its name."""
    for path, module in model.named_modules():
        owner = f"self.get_submodule({path!r})" if path else "self"
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        yield from ((owner, name, value) for name, value in (*own, *vars(module).items()))


def _tensor_names(model: nn.Module, inputs: Sequence[Any]) -> dict[int, tuple[Tensor, str]]:
    """How `ModelNew.forward` reaches each tensor, by its id."""
    held = ((f"getattr({owner}, {name!r})", value) for owner, name, value in _attributes(model))
    paths = (*held, *_leaves("inputs", inputs))
    return {id(value): (value, path) for path, value in paths if isinstance(value, Tensor)}


def _model_source(
    model: nn.Module,
    inputs: Sequence[Any],
    traced: _Traced,
    translation: Translation,
    constants: Sequence[Tensor],
    exported: Any,
) -> str:
    def name_of(value: Any) -> str:
        if isinstance(value, _Result):
            return f"outputs[{value.place}]"
        if isinstance(value, Tensor) and id(value) not in traced.tensor_names:
            raise Failure(
                "export needs each tensor to be an input, or an attribute of the model or of a submodule"
            )
        return traced.tensor_names[id(value)][1] if isinstance(value, Tensor) else _refuse(value)

    arguments = [*map(name_of, traced.arguments), *(f"constants()[{i}]" for i in range(len(constants)))]
    literals = (
        f"torch.tensor({_python(c.tolist(), _refuse)}, dtype={c.dtype}, device='cuda')" for c in constants
    )
    calls = (f"{i}: lambda t: {_call(translation.externals[i][0])}," for i in exported.external_calls)
    checks = (
        f"require({path!r}, {path}, {_python(value, _refuse)})"
        for path, value in _leaves("inputs", inputs)
        if not isinstance(value, Tensor)
    )
    assignments = (
        f"setattr({owner}, {name!r}, {name_of(value)})"
        for owner, name, value in _attributes(model)
        if isinstance(value, _Result)
    )

    def lines(depth: int, texts: Iterable[str]) -> str:
        return "".join(f"\n{'    ' * depth}{text}" for text in texts)

    template = resources.files("warpweld.cli").joinpath("exported_model.py.in").read_text()
    return string.Template(template).substitute(
        sources=sorted(name for name in exported.files if name.endswith((".cu", ".cpp"))),
        nvcc_flags=exported.nvcc_flags,
        calls=lines(1, calls),
        constants=", ".join(literals),
        training=model.training,
        input_count=len(inputs),
        checks=lines(2, checks),
        tensors=lines(3, (f"{arguments[position]}," for position in translation.inputs)),
        assignments=lines(2, assignments),
        returned=_python(traced.returned, name_of),
    )


def export(program: Program, folder: Path, evaluate: bool, arch: str | None, force: bool) -> None:
    if folder.exists() and any(folder.iterdir()) and not force:
        raise WrongUse(f"{folder} is not empty. Name another folder, or pass --force to overwrite its files")
    arch = architecture(arch)
    with terminal.prints_on_stderr():
        program.require_sound_forward(evaluate)
        model, inputs = program.instantiate_without_values(evaluate)
        traced = _trace(model, inputs)
    translation = _translate(traced.forward, arch)
    constants = _constants(translation)
    if translation.executable is None or constants is None:
        reasons = "".join(f"\n  {step.op}: {reason}" for step, reason in translation.fallbacks)
        raise Failure(f"export needs a model whose values are all tensors that kernels can use.{reasons}")

    exported = translation.executable.export_source(translation.hints, arch)
    files = dict(exported.files) | {
        "model.py": _model_source(model, inputs, traced, translation, constants, exported),
        "reference.py": program.source(),
    }
    if any((folder / name).resolve() == program.path.resolve() for name in files):
        raise WrongUse(f"exporting to {folder} would overwrite {program.path}")
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    print(
        f"Wrote {len(files)} files for {arch} to {folder}. To build them and check the result, run its model.py."
    )
