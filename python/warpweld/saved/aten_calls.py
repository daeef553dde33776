"""The calls that stay PyTorch's, and what Python does around the executable, as JSON."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpweld import _core
from warpweld.frontend.calls import Call, Held, Passed
from warpweld.frontend.runner import Runner, Surroundings
from warpweld.saved import entries, values


def _encode_reference(value: Any) -> Any:
    if isinstance(value, Passed):
        return {"passed": value.position}
    return {"held": value.key} if isinstance(value, Held) else None


def encode_call(call: Call) -> dict[str, Any]:
    return {
        "function": values.function_name(call.target),
        "args": values.encode(call.args, _encode_reference),
        "kwargs": values.encode(call.kwargs, _encode_reference),
        "keeps": call.keeps,
        "frees": call.frees,
    }


def decode_call(json: dict[str, Any], device: torch.device) -> Call:
    entries.refuse_unknown(json, ("function", "args", "kwargs", "keeps", "frees", "is_fallback"))
    args, kwargs = values.decode([json["args"], json["kwargs"]], device, passed=Passed, held=Held)
    call = Call(values.function_named(json["function"]), args, kwargs)
    call.keeps, call.frees = json["keeps"], json["frees"]
    return call


def encode_surroundings(around: Surroundings) -> dict[str, Any]:
    return {
        "constants": values.encode(around.constants),
        "held_arguments": around.held_arguments,
        "prologue": [encode_call(call) for call in around.prologue],
        "appended": around.appended,
        "epilogue": [encode_call(call) for call in around.epilogue],
        "held_results": around.held_results,
        "apart": around.apart,
    }


def runner(
    executable: _core.Executable, json: dict[str, Any], results: int, device: torch.device
) -> Callable[..., Sequence[Any]]:
    entries.refuse_unknown(json, encode_surroundings(Surroundings()))
    around = Surroundings(
        constants=values.decode(json["constants"], device),
        held_arguments=json["held_arguments"],
        prologue=[decode_call(call, device) for call in json["prologue"]],
        appended=json["appended"],
        epilogue=[decode_call(call, device) for call in json["epilogue"]],
        held_results=json["held_results"],
        apart=json["apart"],
    )
    run = Runner(executable, around, results)

    def as_traced(*arguments: Any) -> Sequence[Any]:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return run(list(arguments))

    return as_traced
