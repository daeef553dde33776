"""`warpweld save`: a program file as a saved model."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import warpweld
from warpweld.cli import terminal
from warpweld.cli.errors import Failure, WrongUse, describe
from warpweld.cli.explain import architecture
from warpweld.cli.program_file import Program
from warpweld.report import byte_size


def _dynamic_shapes(texts: Sequence[str], inputs: Sequence[Any]) -> Any:
    shapes = torch.export.ShapesCollection()
    axes: dict[int, dict[int, Any]] = {}
    for text in texts:
        if not re.fullmatch(r"\d+:\d+", text):
            raise WrongUse(f"--dynamic takes the numbers of an input and of an axis, as in 0:1, not {text!r}")
        number, axis = map(int, text.split(":"))
        if number >= len(inputs) or axis >= getattr(inputs[number], "ndim", 0):
            raise WrongUse(f"--dynamic {text}: get_inputs() returns no such tensor, or it has no such axis")
        axes.setdefault(number, {})[axis] = torch.export.Dim.DYNAMIC
    for number, chosen in axes.items():
        shapes[inputs[number]] = chosen
    return shapes if axes else None


def save(
    program: Program, output: Path, evaluate: bool, arch: str | None, dynamic: Sequence[str], strict: bool
) -> None:
    arch = architecture(arch)
    with terminal.prints_on_stderr(), torch.no_grad():
        model, inputs = program.instantiate_without_values(evaluate)
        shapes = _dynamic_shapes(dynamic, inputs)
        try:
            exported = torch.export.export(model, tuple(inputs), dynamic_shapes=shapes)
        except Exception as error:
            program.require_sound_forward(evaluate)
            raise Failure(f"PyTorch cannot export {program.path}: {describe(error)}") from error
        warpweld.save(exported, output, arch=arch, options={"strict": strict})
    print(f"Wrote {output} ({byte_size(output.stat().st_size)}, for {arch})", file=sys.stderr)
