"""Python evaluates a kernel's expressions itself. The few that a value cannot overload are rewritten into calls."""

from __future__ import annotations

import ast
import builtins
import copy
import functools
from collections.abc import Callable, Sequence
from types import CodeType, SimpleNamespace
from typing import Any

from warpweld._core import ScalarOp
from warpweld._core import tile as ir
from warpweld.errors import UserError
from warpweld.tile import loops, maths
from warpweld.tile.names import merge, read
from warpweld.tile.translation import Block, current
from warpweld.tile.values import Computed, Value, adapted, apply, cast, dtype_of, is_scalar, term_of

HELPERS_NAME = "__warpweld__"


class _Arm:
    """An operand that is evaluated only if a condition asks for it."""

    def __init__(self, evaluate: Callable[[], Any]) -> None:
        with current().inside(Block()) as self.block:
            self.value = evaluate()
            if not is_scalar(self.value):
                raise UserError(
                    "a condition that is not known until the kernel runs can only choose between scalars."
                )
            self.term = term_of(self.value)
        self.has_statements = bool(self.block.statements())


def _select(test: Value, chosen: _Arm, otherwise: _Arm) -> Any:
    if not chosen.has_statements and not otherwise.has_statements:
        term = ir.Term.apply(
            ScalarOp.where,
            [test.term(), *adapted([chosen.value, otherwise.value], [chosen.term, otherwise.term])],
        )
        return Computed(term, [test, chosen.value, otherwise.value])
    result = merge("chosen", [(arm.block, arm.value) for arm in (chosen, otherwise)])
    current().emit(ir.Statement.branch, test.term(), chosen.block.statements(), otherwise.block.statements())
    return result()


def _choose(condition: Any, chosen: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if not isinstance(condition, Value):
        return chosen() if condition else otherwise()
    if current().open_kernel is None:
        return maths.if_then_else(maths.truth(condition), chosen(), otherwise())
    return _select(maths.truth(condition), _Arm(chosen), _Arm(otherwise))


def _short_circuit(op: ScalarOp, first: Any, second: Callable[[], Any]) -> Any:
    is_and = op == ScalarOp.bit_and
    if not isinstance(first, Value):
        return second() if bool(first) == is_and else first
    if current().open_kernel is None:
        return apply(op, maths.truth(first), maths.truth(second()))
    same, other = _Arm(lambda: first), _Arm(second)
    # Where the second operand can do no harm, both are computed, which keeps conditions on indices simple.
    is_harmless = not other.has_statements and not getattr(other.value, "reads_memory", False)
    if is_harmless and first.dtype == dtype_of(other.value) == "bool":
        return Computed(ir.Term.apply(op, [same.term, other.term]), [first, other.value])
    return _select(maths.truth(first), *((other, same) if is_and else (same, other)))


def _contains(item: Any, items: Any) -> Any:
    return (
        maths.any_of(False, *(item == each for each in items)) if isinstance(item, Value) else item in items
    )


_BUILTINS: dict[Any, Callable[..., Any]] = {
    builtins.range: loops.serial,
    builtins.min: maths.min,
    builtins.max: maths.max,
    builtins.bool: maths.truth,
    builtins.int: lambda x: x if x.dtype.is_integer else cast(x, "int32"),
    builtins.float: lambda x: x if x.dtype == "float64" else cast(x, "float32"),
}


def _builtin(function: Any) -> Any:
    """What a built-in function means for values of a kernel."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return (_BUILTINS[function] if any(isinstance(each, Value) for each in args) else function)(
            *args, **kwargs
        )

    return call if any(function is each for each in _BUILTINS) else function


class _Key:
    def __getitem__(self, key: Any) -> Any:
        return key


HELPERS = SimpleNamespace(
    choose=_choose,
    both=functools.partial(_short_circuit, ScalarOp.bit_and),
    either=functools.partial(_short_circuit, ScalarOp.bit_or),
    negation=maths.logical_not,
    contains=_contains,
    builtin=_builtin,
    read=read,
    key=_Key(),
)


def _helper(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(HELPERS_NAME, ast.Load()), name, ast.Load())


def _call(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(_helper(name), list(arguments), [])


def _function(body: ast.expr, *parameters: str) -> ast.expr:
    return ast.Lambda(ast.arguments([], [ast.arg(each) for each in parameters], None, [], [], None, []), body)


def _comparison(left: ast.expr, ops: Sequence[ast.cmpop], rights: Sequence[ast.expr]) -> ast.expr:
    if len(ops) > 1:  # An operand between two operators is evaluated once.
        names = [f"{HELPERS_NAME}{len(ops)}{side}" for side in ("left", "middle")]
        first, middle = (ast.Name(name, ast.Load()) for name in names)
        rest = _function(_comparison(middle, ops[1:], rights[1:]))
        body = _call("both", _comparison(first, ops[:1], [middle]), rest)
        return ast.Call(_function(body, *names), [left, rights[0]], [])
    if isinstance(ops[0], ast.In | ast.NotIn):
        contains = _call("contains", left, rights[0])
        return contains if isinstance(ops[0], ast.In) else _call("negation", contains)
    return ast.Compare(left, list(ops), list(rights))


class _Rewriter(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        is_builtin = isinstance(node, ast.Call) and any(
            ast.unparse(node.func) == each.__name__ for each in _BUILTINS
        )
        self.generic_visit(node)
        match node:
            case ast.Name(ctx=ast.Load()) | ast.Subscript(ctx=ast.Load()) | ast.Attribute(ctx=ast.Load()):
                return _call("read", node)
            case ast.IfExp(test, body, orelse):
                return _call("choose", test, _function(body), _function(orelse))
            case ast.BoolOp(op, [first, *others]):
                for other in others:
                    first = _call("both" if isinstance(op, ast.And) else "either", first, _function(other))
                return first
            case ast.UnaryOp(ast.Not(), operand):
                return _call("negation", operand)
            case ast.Compare(left, ops, comparators):
                return _comparison(left, ops, comparators)
            case ast.Call(function) if is_builtin:
                node.func = _call("builtin", function)
            case ast.Yield() | ast.YieldFrom() | ast.Await() | ast.NamedExpr():
                raise UserError("`yield`, `await` and `:=` are not supported in a kernel.")
        return node


def compile_expression(node: ast.expr, file: str) -> CodeType:
    """Also takes what stands between the brackets of a subscript."""
    whole = ast.copy_location(
        ast.Subscript(_helper("key"), _Rewriter().visit(copy.deepcopy(node)), ast.Load()), node
    )
    return compile(ast.fix_missing_locations(ast.Expression(whole)), file, "eval", dont_inherit=True)
