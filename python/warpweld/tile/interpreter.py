"""Walks a function's statements. What Python can decide it decides; the rest becomes statements of the kernel."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile import expressions, loops, maths, operations
from warpweld.tile.buffers import Element, Variable
from warpweld.tile.mistakes import explain, users_cause
from warpweld.tile.names import NOTHING, Names, merge, named, read, store_item, watching_containers
from warpweld.tile.parameters import Ref
from warpweld.tile.source import Source, assigned, contains, jumps_out, source_of, visible_names
from warpweld.tile.translation import Block, LocatedError, active, current, located
from warpweld.tile.values import DataType, Formula, Value, dtype_of, term_of
from warpweld.tile.warpgroups import Warpgroups

_UPDATES: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.iadd,
    ast.Sub: operator.isub,
    ast.Mult: operator.imul,
    ast.Div: operator.itruediv,
    ast.FloorDiv: operator.ifloordiv,
    ast.Mod: operator.imod,
    ast.Pow: operator.ipow,
    ast.BitAnd: operator.iand,
    ast.BitOr: operator.ior,
    ast.BitXor: operator.ixor,
    ast.LShift: operator.ilshift,
    ast.RShift: operator.irshift,
    ast.MatMult: operator.imatmul,
}
_MOST_PYTHON_TURNS = 1 << 16

Jump = type[ast.Return] | type[ast.Break] | type[ast.Continue]

_MISPLACED: dict[Jump | None, str] = {
    ast.Return: "`return` is not supported inside a loop. Use `break`.",
    ast.Break: "`break` cannot end T.Parallel, nor a loop over a Python sequence on a condition of the kernel's.",
}


@dataclass(frozen=True)
class Exit:
    """Why a block ended early: by a jump that the translation has to make, or with None by one of the kernel's."""

    jump: Jump | None
    value: Any = None


class Interpreter:
    def __init__(self, source: Source, outer: dict[str, Any], arguments: dict[str, Any]) -> None:
        self._source, self._translation = source, current()
        inherited = {name: value for name, value in outer.items() if name not in source.locals}
        self.names = Names(inherited | arguments | {expressions.HELPERS_NAME: expressions.HELPERS})
        self._kernel_jumps = False  # Whether the innermost loop is one that the kernel can jump in.

    def run(self) -> Any:
        ending = self._block(self._source.node.body, ast.Return)
        return ending and ending.value

    def declare(self, name: str, annotation: Any) -> None:
        """Hears of `name: annotation`."""

    @contextmanager
    def at(self, node: ast.stmt | ast.arg) -> Iterator[None]:
        outer = self._translation.location
        location = self._translation.location = self._source.location(node)
        try:
            yield
        except LocatedError:
            raise
        except UserError as error:
            raise located(location, str(error)) from None
        except Exception as error:
            reason = isinstance(error, NameError) and self.names.lost.get(error.name or "")
            raise located(location, reason or explain(error, node, self.names.values)) from users_cause(error)
        finally:
            self._translation.location = outer

    def _evaluate(self, node: ast.expr) -> Any:
        if node not in self._source.compiled:
            self._source.compiled[node] = expressions.compile_expression(node, self._source.file)
        return eval(self._source.compiled[node], self.names.values)

    def _block(self, body: Sequence[ast.stmt], end: Jump | None = None) -> Exit | None:
        """`end` is the jump that leads to the end of this very block. What follows it moves into the other arm."""
        for i, node in enumerate(body):
            with self.at(node), watching_containers():
                if isinstance(node, ast.If) and end and contains([node], end):
                    return self._if(node, body[i + 1 :], end)
                if ending := self._statement(node):
                    return ending
        return None

    def _statement(self, node: ast.stmt) -> Exit | None:
        match node:
            case ast.Expr(value):
                self._evaluate(value)
            case ast.Assign(targets, value):
                result = self._evaluate(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AugAssign():
                self._update(node)
            case ast.AnnAssign(ast.Name(name), annotation, None):
                self.declare(name, self._evaluate(annotation))
            case ast.AnnAssign(target, annotation, ast.expr() as value):
                dtype, result = self._evaluate(annotation), self._evaluate(value)
                converts = isinstance(dtype, DataType) and dtype_of(result) != dtype
                self._assign(target, dtype(result) if converts else result)
            case ast.If():
                return self._if(node, (), None)
            case ast.For(orelse=[]):
                return self._for(node)
            case ast.While(orelse=[]):
                return self._while(node)
            case ast.With([item]):
                return self._with(node, item)
            case ast.Break() | ast.Continue() if self._kernel_jumps:
                is_break = isinstance(node, ast.Break)
                self._translation.emit(ir.Statement.leave_loop if is_break else ir.Statement.next_iteration)
                return Exit(None)
            case ast.Break() | ast.Continue():
                return Exit(type(node))
            case ast.Return(value):
                return Exit(ast.Return, value and self._evaluate(value))
            case ast.Assert():
                self._assert(node)
            case ast.Raise(ast.expr() as error) if not self._translation.open_kernel:
                raise self._evaluate(error)
            case ast.FunctionDef():
                self._define(node)
            case ast.Pass():
                pass
            case ast.For() | ast.While():
                raise UserError("`else` after a loop is not supported in a kernel.")
            case _:
                raise UserError(f"`{ast.unparse(node).split()[0].rstrip(':')}` is not supported in a kernel.")
        return None

    def _define(self, node: ast.FunctionDef) -> None:
        values = self.names.values
        exec(compile(ast.Module([node], []), self._source.file, "exec", dont_inherit=True), values)
        if inspect.isfunction(values[node.name]):
            values[node.name] = Macro(values[node.name])

    def _with(self, node: ast.With, item: ast.withitem) -> Exit | None:
        kernel = self._evaluate(item.context_expr)
        if isinstance(kernel, Warpgroups) and not item.optional_vars:
            if contains(node.body, ast.Return) or jumps_out(node.body):
                raise UserError("`return`, `break` and `continue` cannot leave a T.ws.")
            return self._branch(kernel.condition, [node], node.body, [], None)
        if not isinstance(kernel, loops.Kernel):
            raise UserError("`with` is not supported in a kernel, but for T.Kernel and T.ws.")
        with kernel.opened() as indices:
            if item.optional_vars:
                self._bind_indices(item.optional_vars, indices)
            ending = self._block(node.body, ast.Return)
        return ending if ending and ending.value is not None else None

    # Assignments

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.names.assign(name, value)
            case ast.Tuple(targets) | ast.List(targets):
                values = [value] if isinstance(value, Value) else [read(each) for each in value]
                if len(values) != len(targets):
                    raise UserError(f"there are {len(targets)} names for {len(values)} values.")
                for each, item in zip(targets, values, strict=True):
                    self._assign(each, item)
            case ast.Subscript(container, key):
                store_item(self._evaluate(container), self._evaluate(key), value)
            case _:
                raise UserError(f"assigning to `{ast.unparse(target)}` is not supported in a kernel.")

    def _update(self, node: ast.AugAssign) -> None:
        target, update = node.target, _UPDATES[type(node.op)]
        if isinstance(target, ast.Subscript):
            container, key = self._evaluate(target.value), self._evaluate(target.slice)
            store_item(container, key, update(read(container[key]), self._evaluate(node.value)))
        else:
            old = read(eval(ast.unparse(target), self.names.values))
            self._assign(target, update(old, self._evaluate(node.value)))

    def _bind(self, target: ast.expr, value: Any) -> None:
        """As a loop does, which writes to no variable of the same name."""
        self.names.forget(assigned([target]))
        self._assign(target, value)

    def _bind_indices(self, target: ast.expr, indices: list[Any]) -> None:
        self._bind(target, indices[0] if len(indices) == 1 else indices)

    # Branches

    def _assert(self, node: ast.Assert) -> None:
        condition = maths.truth(self._evaluate(node.test))
        if condition is True:
            return
        message = str(self._evaluate(node.msg)) if node.msg else ast.unparse(node.test)
        if condition is False:
            raise UserError(f"an assertion fails: {message}.")
        is_for_host = isinstance(condition, Formula) and not self._translation.open_kernel
        if is_for_host and (required := condition.term().as_expr()) is not None:
            self._translation.require(required, f"an assertion fails: {message}")
        else:
            operations.device_assert(condition, message)

    def _if(self, node: ast.If, rest: Sequence[ast.stmt], end: Jump | None) -> Exit | None:
        condition = maths.truth(self._evaluate(node.test))
        then, otherwise = [*node.body, *rest], [*node.orelse, *rest]
        if not isinstance(condition, Value):
            return self._block(then if condition else otherwise, end)
        if not self._translation.open_kernel:
            raise UserError("a condition that depends on the call belongs inside `with T.Kernel(...)`.")
        return self._branch(condition, [node, *rest], then, otherwise, end)

    def _branch(
        self,
        condition: Value,
        whole: Sequence[ast.stmt],
        then: Sequence[ast.stmt],
        otherwise: Sequence[ast.stmt],
        end: Jump | None,
    ) -> Exit | None:
        """`whole` is the part of the source that it stands for."""
        test, changed = condition.term(), assigned(whole)
        before, blocks = self.names.snapshot(changed), (Block(), Block())
        continuing, returning = [], []
        for block, body in zip(blocks, (then, otherwise), strict=True):
            with self._translation.inside(block):
                ending = self._block(body, end)
                if ending and ending.jump not in (None, end):
                    raise UserError(_MISPLACED[ending.jump])
                if end is ast.Return:
                    returning.append((block, ending and ending.value))
                if not ending or ending.jump:
                    continuing.append((block, self.names.snapshot(changed)))
            self.names.restore(changed, before)

        result = merge("result", returning)
        with self.names.merging(changed, continuing, self._source.live_after[whole[-1]]):
            self._translation.emit(ir.Statement.branch, test, *(block.statements() for block in blocks))
        if returning and (value := result()) is not None:
            if value is NOTHING:
                raise UserError("where a condition of the kernel's decides, each arm must return scalars.")
            return Exit(ast.Return, value)
        return None if continuing else Exit(None)

    # Loops

    def _turn(self, body: Sequence[ast.stmt], kernel_jumps: bool) -> Exit | None:
        outer, self._kernel_jumps = self._kernel_jumps, kernel_jumps
        ending = self._block(body, None if kernel_jumps else ast.Continue)
        self._kernel_jumps = outer
        return ending if ending and ending.jump in (ast.Break, ast.Return) else None

    def _kernel_turn(self, body: Sequence[ast.stmt], is_parallel: bool = False) -> None:
        if ending := self._turn(body, kernel_jumps=not is_parallel):
            raise UserError(_MISPLACED[ending.jump])

    def _carrying(self, node: ast.For | ast.While, is_parallel: bool = False) -> AbstractContextManager[None]:
        changed = assigned(node.body) - assigned([node.target] if isinstance(node, ast.For) else [])
        carried = self._source.carried[node]
        return self.names.carrying(changed & (carried | self._source.live_after[node]), carried, is_parallel)

    def _python_loop(self, node: ast.For | ast.While, items: Iterable[Any]) -> Exit | None:
        for count, item in enumerate(items):
            if count == _MOST_PYTHON_TURNS:
                raise UserError(
                    f"this loop runs while the kernel is compiled, and has not ended in {count} turns."
                )
            if isinstance(node, ast.For):
                self._bind(node.target, item)
            if ending := self._turn(node.body, kernel_jumps=False):
                return ending if ending.jump is ast.Return else None
        return None

    def _for(self, node: ast.For) -> Exit | None:
        loop = self._evaluate(node.iter)
        if isinstance(loop, range) and self._translation.open_kernel:
            loop = loops.serial(loop.start, loop.stop, loop.step)
        if not isinstance(loop, loops.Loop):
            return self._python_loop(node, loop)
        names = [ast.unparse(each) for each in getattr(node.target, "elts", [node.target] * loop.counters)]
        if len(names) != loop.counters:
            raise UserError(f"this loop has {loop.counters} indices, but {len(names)} names for them.")
        with self._carrying(node, loop.is_parallel), loop.opened(names) as indices:
            self._bind_indices(node.target, indices)
            self._kernel_turn(node.body, loop.is_parallel)
        return None

    def _while(self, node: ast.While) -> Exit | None:
        translation = self._translation
        if not translation.open_kernel:
            return self._python_loop(node, iter(lambda: bool(self._evaluate(node.test)), False))
        with self._carrying(node):
            with translation.inside(Block()) as body:
                condition = maths.truth(self._evaluate(node.test))
                if condition is True and not contains(node.body, ast.Break | ast.Return | ast.Call):
                    raise UserError("this loop never ends.")
                test = term_of(condition)
                if body.statements():  # The condition has some of its own.
                    translation.emit(
                        ir.Statement.branch, test, [], [ir.Statement.leave_loop(translation.location)]
                    )
                    test = term_of(True)
                self._kernel_turn(node.body)
            translation.emit(ir.Statement.repeat, test, body.statements())
        return None


class Macro:
    """A function whose statements become part of the kernel that calls it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._source = function, source_of(function)
        self._signature = inspect.signature(function)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        translation = active.get()
        if translation is None:
            return self._function(*args, **kwargs)
        given = self._signature.bind(*args, **kwargs)
        given.apply_defaults()
        arguments = {name: self._passed(name, value) for name, value in given.arguments.items()}
        caller = translation.location
        try:
            return Interpreter(self._source, visible_names(self._function), arguments).run()
        except LocatedError as error:
            note = f"\nin the macro that {caller.file}:{caller.line} calls"
            error.args = (str(error).removesuffix(note) + note,)
            raise

    def _passed(self, name: str, value: Any) -> Any:
        annotation = self._signature.parameters[name].annotation
        if annotation is not Ref and not (isinstance(annotation, str) and annotation.endswith("Ref")):
            return named(name, value)
        if not isinstance(value, Element | Variable):
            raise UserError(f"'{name}' is a T.Ref, so it takes a variable or an element of a buffer.")
        return Variable(value.buffer, value.indices)


def macro(function: Callable[..., Any] | None = None, *, hygienic: bool = True) -> Any:
    return Macro if function is None else Macro(function)
