"""What a saved model runs in the call that it was exported with."""

import os

import torch

from warpweld import _core
from warpweld.report import Fallback, Kernel, LibraryCall, Operator, Report
from warpweld.saved import entries
from warpweld.saved.loader import Program


def explain(path: str | os.PathLike[str], arch: str | None) -> Report:
    """It reads no weights. `arch` defaults to the one that the model was saved for."""
    file = _core.ModelFile(path)
    with entries.blaming_file(path):
        return _report(file, arch)


def _report(file: _core.ModelFile, arch: str | None) -> Report:
    program = Program(file, torch.device("cpu"), calls=lambda call: NotImplemented)
    core = program.executable.explain(
        program.manifest["examples"][0], [], arch or program.manifest["architecture"]
    )
    traced = entries.read_json(file, entries.OPERATORS)
    operators = traced["operators"]
    roles = [each.pop("role") for each in operators]

    made = [*(traced["calls"][call] for call in core.external_calls), *traced["other_calls"]]
    made += [
        (origin, call.reason)
        for call in core.library_calls
        for origin in call.origins
        if roles[origin] == "library"
    ]
    in_aten = {origin for origin, _ in made}
    report = Report(
        [], [], [Operator(**each, kernels=[], in_aten=i in in_aten) for i, each in enumerate(operators)]
    )
    for fields in core.kernels:
        origins = (origin for origin in fields.pop("origins") if origin >= 0 and origin not in in_aten)
        fused = [report.operators[origin] for origin in origins if roles[origin] != "given"]
        for each in fused:
            each.kernels.append(len(report.kernels))
        fields |= {"refusals": dict(fields["refusals"]), "operators": [each.op for each in fused]}
        report.kernels.append(Kernel(**fields, backward=False))
    for origin, reason in made:
        each = report.operators[origin]
        if roles[origin] == "library":
            report.library_calls.append(LibraryCall(each.op, reason or "it has no lowering", each.location))
        elif roles[origin] == "work":
            report.fallbacks.append(Fallback(each.op, reason, each.location))
    return report
