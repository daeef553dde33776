"""The arguments of PyTorch's operators as JSON. Reading one evaluates nothing: it finds operators by their names."""

import functools
import importlib
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from warpweld.errors import UserError
from warpweld.saved.entries import UnknownName

_ENUMERATIONS = (torch.dtype, torch.layout, torch.memory_format)
_ON_NUMBERS = """add sub mul truediv floordiv mod pow neg pos abs and_ or_ xor not_ lshift rshift
    eq ne lt le gt ge getitem"""
_FUNCTIONS: dict[str, Any] = {
    **{f"operator.{name}": getattr(operator, name) for name in _ON_NUMBERS.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt", "log2")},
    **{f"torch.{name}": getattr(torch, name) for name in dir(torch) if name.startswith(("sym_", "_sym_"))},
    "round": round,
}
_SEEDS = "warpweld.seeds"


def _seeds() -> Any:
    return importlib.import_module("warpweld.lowering.random").seeds


def function_name(function: Any) -> str:
    if (namespace := getattr(function, "namespace", None)) and hasattr(function, "name"):
        return f"ops.{namespace}.{function.__name__}"
    if function is _seeds():
        return _SEEDS
    if name := next((name for name, known in _FUNCTIONS.items() if known is function), None):
        return name
    raise UserError(f"a saved model cannot hold {getattr(function, '__name__', type(function).__name__)}.")


def function_named(name: str) -> Any:
    if name == _SEEDS:
        return _seeds()
    if name in _FUNCTIONS:
        return _FUNCTIONS[name]
    root, *path = name.split(".")
    if path[:1] in (["warpweld"], ["higher_order"]):
        importlib.import_module("warpweld.frontend.assemble")  # Defines them.
    try:
        if root == "ops" and len(path) in (2, 3) and not any(part.startswith("__") for part in path[::2]):
            return functools.reduce(getattr, path, torch.ops)
    except AttributeError:
        pass
    raise UserError(f"the model calls {'.'.join(path)}, which is not defined. Import what defines it first.")


def _enumerator_named(name: str) -> Any:
    if not isinstance(value := vars(torch).get(name), _ENUMERATIONS):
        raise UserError(f"the model needs torch.{name}, which PyTorch {torch.__version__} does not have.")
    return value


def encode(value: Any, other: Callable[[Any], Any] = lambda value: None) -> Any:
    """`other` may take a value that is not plain."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, list):
        return [encode(item, other) for item in value]
    if isinstance(value, tuple):
        return {"tuple": encode(list(value), other)}
    if isinstance(value, dict):
        return {"dict": encode([list(pair) for pair in value.items()], other)}
    if isinstance(value, complex):
        return {"complex": encode([value.real, value.imag])}
    if isinstance(value, _ENUMERATIONS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": None}
    if isinstance(value, torch.Tensor):
        return {"tensor": encode([value.tolist(), value.dtype])}
    return other(value) or {"function": function_name(value)}


def decode(json: Any, device: torch.device, **others: Callable[[Any], Any]) -> Any:
    if isinstance(json, list):
        return [decode(item, device, **others) for item in json]
    if not isinstance(json, dict):
        return json
    makers: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "tuple": tuple,
        "dict": dict,
        "complex": lambda parts: complex(*parts),
        "torch": _enumerator_named,
        "device": lambda _: device,
        "tensor": lambda parts: torch.tensor(parts[0], dtype=parts[1], device="cpu"),
        "function": function_named,
        **others,
    }
    ((kind, contents),) = json.items()
    if kind not in makers:
        raise UnknownName(kind)
    return makers[kind](decode(contents, device, **others))
