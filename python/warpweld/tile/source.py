"""A function's syntax tree, and which names each of its statements reads and assigns."""

import ast
import contextlib
import functools
import inspect
import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError

_INNER_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def own_nodes(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Without what is inside functions and comprehensions."""
    for node in nodes:
        yield node
        if not isinstance(node, _INNER_SCOPES):
            yield from own_nodes(list(ast.iter_child_nodes(node)))


def contains(nodes: Sequence[ast.AST], kind: Any) -> bool:
    return any(isinstance(node, kind) for node in own_nodes(nodes))


def jumps_out(nodes: Sequence[ast.AST]) -> bool:
    """Whether a `break` or `continue` among them belongs to a loop around them."""
    return any(
        isinstance(node, ast.Break | ast.Continue)
        or (isinstance(node, ast.If | ast.With) and jumps_out(list(ast.iter_child_nodes(node))))
        for node in nodes
    )


def assigned(nodes: Sequence[ast.AST]) -> set[str]:
    return {
        node.name if isinstance(node, ast.FunctionDef) else node.id
        for node in own_nodes(nodes)
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    }


def _read(*nodes: ast.AST) -> set[str]:
    inner = [each for node in nodes for each in ast.walk(node)]
    updated = [each.target for each in inner if isinstance(each, ast.AugAssign)]
    return {
        each.id
        for each in inner
        if isinstance(each, ast.Name) and (isinstance(each.ctx, ast.Load) or each in updated)
    }


def _lines_of(code: CodeType, module: dict[str, Any]) -> list[str]:
    if code.co_filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1].splitlines(keepends=True)
    linecache.checkcache(code.co_filename)
    return linecache.getlines(code.co_filename, module)


class Source:
    def __init__(self, file: str, lines: Sequence[str], node: ast.FunctionDef) -> None:
        self.file, self.lines, self.node = file, lines, node
        self.locals = assigned(node.body)
        self.compiled: dict[ast.AST, CodeType] = {}

        # The names that may be read before they are assigned again: after a statement, and in a loop's next turn.
        self.live_after: dict[ast.stmt, set[str]] = {}
        self.carried: dict[ast.stmt, set[str]] = {}
        self._trace_liveness(node.body, set())

        # An inner function reads its names whenever it is called.
        for inner in own_nodes(node.body):
            if isinstance(inner, ast.FunctionDef | ast.Lambda):
                own = {each.arg for each in ast.walk(inner.args) if isinstance(each, ast.arg)}
                free = _read(inner) - own - assigned(list(ast.iter_child_nodes(inner)))
                for live in (*self.live_after.values(), *self.carried.values()):
                    live |= free

    def location(self, node: ast.stmt | ast.arg) -> ir.Location:
        return ir.Location(self.file, node.lineno, self.lines[node.lineno - 1].strip())

    def _trace_liveness(self, body: Sequence[ast.stmt], live: set[str]) -> set[str]:
        """From the names that are live after a block to those that are live before it."""
        for node in reversed(body):
            self.live_after[node] = live
            if isinstance(node, ast.If):
                live = (
                    _read(node.test)
                    | self._trace_liveness(node.body, live)
                    | self._trace_liveness(node.orelse, live)
                )
            elif isinstance(node, ast.For | ast.While):
                head, counters = (
                    (node.iter, assigned([node.target])) if isinstance(node, ast.For) else (node.test, set())
                )
                if node not in self.carried:
                    repeated = _read(head) if isinstance(node, ast.While) else set()
                    self.carried[node] = (self._trace_liveness(node.body, set()) - counters) | repeated
                self._trace_liveness(node.body, live | self.carried[node])
                live = live | self.carried[node] | _read(head)
            elif isinstance(node, ast.With):
                inner = self._trace_liveness(node.body, live) - assigned(node.items)
                live = live | _read(*node.items) | inner  # Some threads skip a T.ws.
            else:
                live = _read(node) | (live - assigned([node]))
        return live


@functools.lru_cache(maxsize=256)
def _parse(file: str, lines: tuple[str, ...], first: int, name: str) -> Source | None:
    with contextlib.suppress(SyntaxError, IndexError):
        block = inspect.getblock(list(lines[first - 1 :]))
        opening = ["if True:\n"] if block[0][0].isspace() else []
        tree = ast.increment_lineno(ast.parse("".join(opening + block)), first - 1 - len(opening))
        node = next(
            each
            for each in ast.walk(tree)
            if each is not tree and not isinstance(each, ast.If | ast.Constant)
        )
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return Source(file, lines, node)
    return None


def find_source(function: Any) -> Source | None:
    if not inspect.isfunction(function):
        return None
    code = function.__code__
    return _parse(
        code.co_filename, tuple(_lines_of(code, function.__globals__)), code.co_firstlineno, code.co_name
    )


def source_of(function: Callable[..., Any]) -> Source:
    if source := find_source(function):
        return source
    if not inspect.isfunction(function):
        raise UserError(f"a kernel or a macro must be a function, not {function!r}.")
    code = function.__code__
    raise UserError(
        f"{code.co_filename}:{code.co_firstlineno}: the source of '{code.co_name}' cannot be read. "
        "Define kernels with `def`, in a file or a notebook."
    )


def visible_names(function: Any) -> dict[str, Any]:
    """Its globals and its closure, as they are now."""
    names = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            names[name] = cell.cell_contents
    return names
