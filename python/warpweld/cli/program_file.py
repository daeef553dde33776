"""Loads a program in KernelBench's form: a file that defines `Model`, `get_inputs` and `get_init_inputs`."""

import ast
import difflib
import importlib.util
import itertools
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from warpweld.cli.errors import WrongUse, blamed_on

_ARITHMETIC = (
    ast.Expression,
    ast.Constant,
    ast.Tuple,
    ast.List,
    ast.BinOp,
    ast.UnaryOp,
    ast.operator,
    ast.unaryop,
    ast.Load,
)
_module_numbers = itertools.count()


def parse_settings(texts: Sequence[str]) -> dict[str, str]:
    settings = {}
    for text in texts:
        name, equals, value = text.partition("=")
        if not equals or not name.strip().isidentifier():
            raise WrongUse(f"--set takes NAME=VALUE, not {text!r}")
        settings[name.strip()] = value.strip()
    return settings


def _evaluate(text: str) -> object:
    tree = ast.parse(text, mode="eval")
    if not all(isinstance(node, _ARITHMETIC) for node in ast.walk(tree)):
        raise ValueError(text)
    return eval(compile(tree, "--set", "eval"), {"__builtins__": {}})


def _convert(name: str, text: str, old: object) -> object:
    """The value that `text` gives to a constant, of the kind that the file gave it."""
    if isinstance(old, str):
        return text
    if isinstance(old, torch.dtype):
        dtype = getattr(torch, text.removeprefix("torch."), None)
        if isinstance(dtype, torch.dtype):
            return dtype
    else:
        try:
            value = _evaluate(text)
        except (SyntaxError, ValueError, TypeError, ArithmeticError):
            pass
        else:
            if old is None or value is None or type(value) is type(old):
                return value
            if isinstance(old, float) and isinstance(value, int):
                return float(value)
            if isinstance(old, tuple | list) and isinstance(value, tuple | list):
                return type(old)(value)
    raise WrongUse(f"--set {name}={text}: expected a value like the file's, which is {old!r}")


def _assignments(node: ast.AST) -> Iterator[tuple[ast.stmt, list[str]]]:
    """Those in the module's own scope, in the order of the text, each with the names that it assigns."""
    if isinstance(node, ast.Assign | ast.AugAssign) or (isinstance(node, ast.AnnAssign) and node.value):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        names = (name for target in targets for name in ast.walk(target) if isinstance(name, ast.Name))
        yield node, [name.id for name in names if isinstance(name.ctx, ast.Store)]
    elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _assignments(child)


def _read(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes())
    except OSError as error:
        raise WrongUse(f"cannot read {path}: {error.strerror}") from error
    except (SyntaxError, UnicodeError) as error:
        raise WrongUse(
            f"{path} is not in UTF-8. If it is in UTF-16 or Latin-1, save it again as UTF-8"
        ) from error


def _parse(text: str, path: Path) -> ast.Module:
    if "\0" in text:
        raise WrongUse(f"{path} is not Python source in UTF-8. If it is in UTF-16, save it again as UTF-8")
    try:
        return ast.parse(text, str(path))
    except SyntaxError as error:
        raise WrongUse(f"{path}:{error.lineno}: SyntaxError: {error.msg}") from error


def _with_statements(path: Path, statements: Mapping[str, str]) -> str:
    """The file's text, with each name's statement right after each assignment to that name. So a setting takes
    effect before anything is derived from it, and no line moves."""
    text = _read(path)
    lines = text.encode().split(b"\n")  # The parser's columns count bytes.
    for assignment, names in reversed(list(_assignments(_parse(text, path)))):
        assert assignment.end_lineno is not None
        row, column = assignment.end_lineno - 1, assignment.end_col_offset
        added = "".join(f"; {statements[name]}" for name in names if name in statements)
        lines[row] = lines[row][:column] + added.encode() + lines[row][column:]
    return b"\n".join(lines).decode()


def constants_of(path: Path) -> list[str]:
    return list(dict.fromkeys(name for _, names in _assignments(_parse(_read(path), path)) for name in names))


def require_constants(names: Sequence[str], constants: Sequence[str], owner: Path) -> None:
    for name in names:
        if name not in constants:
            guess = "".join(
                f" Did you mean {close}?" for close in difflib.get_close_matches(name, constants, 1)
            )
            known = f"Its constants are {', '.join(constants)}." if constants else "It has none."
            raise WrongUse(f"{owner} has no constant named {name}.{guess} {known}")


def _assignment_of(name: str, value: Any) -> str:
    needs_torch = isinstance(value, torch.dtype)
    return "import torch; " * needs_torch + f"{name} = {ast.unparse(ast.Constant(value))}"


def _execute(path: Path, settings: Mapping[str, str]) -> tuple[types.ModuleType, dict[str, str]]:
    """Returns the module, and for each setting that took effect a statement that does the same."""
    module = types.ModuleType(f"warpweld_program_{next(_module_numbers)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dynamo and dataclasses look it up.
    sys.path.insert(0, str(path.resolve().parent))  # As for a script.
    scope, statements = vars(module), {}

    def apply_setting(name: str) -> None:
        scope[name] = _convert(name, settings[name], scope[name])
        statements[name] = _assignment_of(name, scope[name])

    scope["__set__"] = apply_setting
    text = _with_statements(path, {name: f"__set__({name!r})" for name in settings})
    with blamed_on(path):
        exec(compile(text, str(path), "exec"), scope)
    return module, statements


class _OnDevice(TorchFunctionMode):
    """Sends tensors to one device, even those for which the file names another."""

    def __init__(self, device: str) -> None:
        self.device = device

    def __torch_function__(self, fn: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if fn in (Tensor.cuda, Tensor.cpu):
            return args[0].to(self.device)
        if fn is Tensor.to:
            args = [self.device if isinstance(arg, str | torch.device) else arg for arg in args]
        if kwargs.get("device") is not None:
            kwargs["device"] = self.device
        return fn(*args, **kwargs)


def needs_values(error: Exception) -> bool:
    """Whether PyTorch raised it because meta tensors have none."""
    says_so = re.search(r"(?<!device )\bmeta\b(?!')|data.dependent", str(error), re.IGNORECASE)
    return isinstance(error, NotImplementedError) or (isinstance(error, RuntimeError) and bool(says_so))


@dataclass(frozen=True)
class Program:
    path: Path
    module: types.ModuleType
    settings: dict[str, str]  # A statement for each name.

    def instantiate(self, device: str, evaluate: bool = False) -> tuple[nn.Module, list[Any]]:
        """The model and its inputs, the same at each call. On "meta" they take no memory."""
        with blamed_on(self.path):
            model = self._build(self._model, device).to(device)
            inputs = self._build(self._inputs, device)
        return model.eval() if evaluate else model, pytree.tree_map_only(
            Tensor, lambda t: t.to(device), inputs
        )

    def instantiate_without_values(self, evaluate: bool) -> tuple[nn.Module, list[Any]]:
        """On the CPU, with inputs that are never touched, and so take no memory either."""
        model, inputs = self.instantiate("meta", evaluate)
        with blamed_on(self.path):
            model = self._build(self._model, "cpu").train(model.training)
        empty = pytree.tree_map_only(
            Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype), inputs
        )
        return model, empty

    def require_sound_forward(self, evaluate: bool) -> None:
        """Tells a mistake in the model's own code from something that only tracing cannot do."""
        model, inputs = self.instantiate("meta", evaluate)
        with blamed_on(self.path), torch.no_grad():
            try:
                model(*inputs)
            except RuntimeError as error:
                if not needs_values(error):
                    raise

    def source(self) -> str:
        """The file's text, with the settings written into it."""
        # Two lines, since a declaration of another encoding than UTF-8 would count only in those.
        heading = f"# A copy of {self.path.name!a}, with any values of --set written into it.\n\n"
        return heading + _with_statements(self.path, self.settings)

    def sizes(self) -> dict[str, int]:
        """The integer constants, largest first."""
        values = {name: getattr(self.module, name, None) for name in constants_of(self.path)}
        sizes = {name: value for name, value in values.items() if type(value) is int}
        return dict(sorted(sizes.items(), key=lambda item: -item[1]))

    def _model(self) -> nn.Module:
        model = self.module.Model(*getattr(self.module, "get_init_inputs", list)())
        if not isinstance(model, nn.Module):
            raise WrongUse(f"{self.path}: Model must derive from torch.nn.Module")
        return model

    def _inputs(self) -> list[Any]:
        inputs = self.module.get_inputs()
        if not isinstance(inputs, list | tuple):
            raise WrongUse(f"{self.path}: get_inputs() must return a list, not {type(inputs).__name__}")
        return list(inputs)

    def _build(self, make: Callable[[], Any], device: str) -> Any:
        torch.manual_seed(0)
        try:
            with torch.device(device), _OnDevice(device):
                return make()
        except (RuntimeError, TypeError) as error:
            # Some files need the values of their tensors, or mix them with NumPy's.
            if device == "cpu" or device not in str(error).lower():
                raise
        return self._build(make, "cpu")


def load(path: Path, settings: Mapping[str, str]) -> Program:
    require_constants(list(settings), constants_of(path), path)
    module, statements = _execute(path, settings)
    if missing := [name for name in ("Model", "get_inputs") if not callable(getattr(module, name, None))]:
        raise WrongUse(
            f"{path} does not define {' or '.join(missing)}. "
            "A program file defines the class Model, get_inputs() and get_init_inputs()"
        )
    return Program(path, module, statements)
