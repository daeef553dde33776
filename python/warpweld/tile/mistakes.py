"""Python's own exceptions from a kernel's source, told without the classes and functions that translate it."""

import ast
import builtins
import contextlib
import inspect
import re
import traceback
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from warpweld.tile.buffers import Buffer, Region
from warpweld.tile.spelling import suggestion
from warpweld.tile.values import Value

_ATTRIBUTES = {
    Buffer: ("shape", "strides", "dtype", "name", "data"),
    Region: ("buffer", "dtype"),
    Value: ("dtype", "astype"),
}
_CALL = re.compile(r"(?P<callee>[\w.<>]+)\(\) (?P<complaint>.*)")
_KEYWORD = re.compile(r"got an unexpected keyword argument '(\w+)'")


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "warpweld"


def _family(cls: type[Any]) -> Iterator[type[Any]]:
    yield cls
    for each in cls.__subclasses__():
        yield from _family(each)


def _in_users_words(message: str) -> str:
    """Python names the classes of operands."""
    words = {
        "Region": "slice",
        "Loop": "loop",
        "Pointer": "address",
        "Barriers": "barrier",
        "DataType": "dtype",
    }
    words |= {cls.__name__: "buffer" for cls in _family(Buffer)}
    words |= {cls.__name__: "scalar" for cls in _family(Value)}
    return re.sub(rf"\b({'|'.join(words)})\b", lambda found: words[found[0]], message)


def _callees(node: ast.AST, names: Mapping[str, Any]) -> Iterator[tuple[ast.Call, Any]]:
    """Of the calls that name their functions, so that looking those up again has no effect."""
    for call in ast.walk(node):
        if isinstance(call, ast.Call) and re.fullmatch(r"[\w.]+", spelled := ast.unparse(call.func)):
            with contextlib.suppress(Exception):
                yield call, eval(spelled, dict(names))


def _wrong_call(callee: str, complaint: str, node: ast.AST, names: Mapping[str, Any]) -> str:
    keyword = _KEYWORD.match(complaint)
    for call, function in _callees(node, names):
        if keyword and any(each.arg == keyword[1] for each in call.keywords):
            parameters = inspect.signature(function).parameters.keys() - {"hints"}
            return f"{ast.unparse(call.func)} has no argument '{keyword[1]}'.{suggestion(keyword[1], parameters)}"
        if not keyword and getattr(function, "__qualname__", None) == callee.removesuffix(".__init__"):
            return f"{ast.unparse(call.func)} {complaint}."
    return f"{callee.removesuffix('.__init__').rpartition('.')[2]} {complaint}."


def _unknown_attribute(error: AttributeError) -> str:
    owner, name = error.obj, error.name or ""
    for kind, known in _ATTRIBUTES.items():
        if isinstance(owner, kind):
            return f"{owner!r} has no attribute '{name}'.{suggestion(name, known)}"
    if isinstance(owner, ModuleType) and _is_ours(owner.__name__) and " has no attribute " not in str(error):
        return str(error)
    return f"AttributeError: {_in_users_words(str(error))}.{suggestion(name, dir(owner))}"


def explain(error: Exception, node: ast.AST, names: Mapping[str, Any]) -> str:
    """`node` is the statement that raised it, and `names` are those that it sees."""
    message = str(error)
    if isinstance(error, NameError) and error.name:
        return f"NameError: {message}.{suggestion(error.name, [*names, *vars(builtins)])}"
    if isinstance(error, AttributeError) and error.name:
        return _unknown_attribute(error)
    if isinstance(error, TypeError) and "incompatible function arguments" in message:  # The core's bindings.
        return "an argument has a type that this cannot take."
    if isinstance(error, TypeError) and (call := _CALL.fullmatch(message)):
        return _wrong_call(call["callee"], _in_users_words(call["complaint"]), node, names)
    return f"{type(error).__name__}: {_in_users_words(message) if isinstance(error, TypeError) else message}"


def users_cause(error: Exception) -> Exception | None:
    """The error, if a function of the user's raised it, where its traceback tells more than the kernel's line."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_in_a_function = frame.f_code.co_name not in ("<module>", "<lambda>")
    return error if is_in_a_function and not _is_ours(frame.f_globals.get("__name__", "")) else None
