"""What Dynamo assumes of a later call, and `jit` has it check.

Each function here stands around a method of Dynamo's while `jit` traces, and gets that method as `stock`.
"""

import functools
import inspect
import operator
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy
import torch
from torch._dynamo.exc import ObservedAttributeError
from torch._dynamo.guards import DictGuardManager, GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import (
    AttrSource,
    GlobalSource,
    GlobalStateSource,
    is_from_global_source,
    is_from_local_source,
)
from torch._dynamo.symbolic_convert import InliningInstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    PythonModuleVariable,
    TensorVariable,
    UserDefinedClassVariable,
    UserFunctionVariable,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.modules import module as modules

SETTINGS = {
    "assume_dunder_attributes_remain_unchanged": False,
    "guard_nn_modules": True,
    "replay_side_effects": True,
    "skip_guards_on_constant_func_defaults": False,
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # `module.half()` changes no dictionary.
    "use_lamba_guard_for_object_aliasing": True,
    "use_recursive_dict_tags_for_guards": False,
}

_UNCHANGING_PACKAGES = {"torch", "numpy", "warpweld", *sys.stdlib_module_names}


def wrappers() -> list[tuple[type, str, Callable[..., Any]]]:
    """For one conversion."""
    found: list[tuple[type, str, Callable[..., Any]]] = [
        (VariableBuilder, "__call__", functools.partial(_guard_identity, [])),
        (VariableBuilder, "__call__", functools.partial(_guard_behaviour, {})),
        (GuardBuilder, "EQUALS_MATCH", _guard_exactly),
        (TensorVariable, "method_attr_grad_fn", _guard_history),
        (TensorVariable, "method_attr_is_leaf", _guard_history),
        (TensorVariable, "method_attr__base", _guard_history),
        (InstructionTranslatorBase, "_load_attr", _guard_missing_attribute),
        (InstructionTranslatorBase, "call_function", _guard_hasattr),
        (ConstDictVariable, "getitem_const_raise_exception_if_absent", _guard_missing_key),
        (
            InliningInstructionTranslator,
            "get_globals_source_and_value",
            functools.partial(_guard_globals, {}),
        ),
    ]
    if "var_getattr" in vars(UserDefinedClassVariable):  # The releases that have renamed it have the guard.
        found.append((UserDefinedClassVariable, "var_getattr", _guard_class_attribute))
    return found


def _is_guardable(source: Any) -> bool:
    return source is not None and (is_from_local_source(source) or is_from_global_source(source))


def _require(guards: Any, guard: Any, condition: Callable[[Any], bool], text: str) -> None:
    manager = guards.get_guard_manager(guard)
    if isinstance(manager, DictGuardManager):  # It takes no function, so Python finds the object again.
        code = f"___holds({guards.arg_ref(guard)})"
        guards.add_python_lambda_leaf_guard_to_root(
            [code], [text], _get_closure_vars() | {"___holds": condition}
        )
    else:
        manager.add_lambda_guard(condition, [text], None)


# Which objects are one


def _guard_identity(dicts: list[tuple[Any, Any]], stock: Any, self: Any, value: Any) -> Any:
    """Dynamo checks that two objects stay one only if both are local or both global, and that they stay two only if
    they are tensors."""
    tracked = self.tx.output.side_effects  # Has each object once, with the first way to it.
    is_known = value in tracked
    variable = stock(self, value)
    if value not in tracked or not _is_guardable(self.source):
        return variable
    if is_known:
        if (first := tracked[value].source) != self.source and _is_guardable(first):
            self.install_guards(functools.partial(GuardBuilder.DUPLICATE_INPUT, source_b=first))
    elif not issubclass(type(value), torch.Tensor | tuple | ModuleType):
        if issubclass(type(value), dict):
            dicts.append((tracked, variable))
        self.install_guards(functools.partial(_distinct, tracked=tracked, variable=variable, dicts=dicts))
    return variable


def _distinct(guards: Any, guard: Any, tracked: Any, variable: Any, dicts: list[tuple[Any, Any]]) -> None:
    """Joins Dynamo's check that no two tensors are one, which only compares addresses."""
    manager = guards.get_guard_manager(guard)
    if not isinstance(manager, DictGuardManager):
        guards.no_tensor_aliasing_names.append(guard.name)
        guards.no_tensor_aliasing_guard_managers.append(manager)
        return
    # A dict whose order matters cannot join. Python compares it with those that a write tells from it.
    for of_attempt, other in dicts:
        if (
            of_attempt is tracked
            and other is not variable
            and any(map(tracked.is_modified, (variable, other)))
        ):
            code = f"{guards.arg_ref(guard)} is not {guards.arg_ref(other.source.name)}"
            guards.object_aliasing_guard_codes.append((code, code))


# Values


def _guard_exactly(stock: Any, self: Any, guard: Any, *rest: Any, **named: Any) -> None:
    """Equality does not tell 0.0 from -0.0, or (2,) from (2.0,)."""
    stock(self, guard, *rest, **named)
    value = self.get(guard)
    if type(value) in (tuple, slice, complex) or (isinstance(value, float | numpy.floating) and value == 0):
        text = repr(value)
        _require(self, guard, lambda other: other is value or repr(other) == text, f"{guard.name} is {text}")


def _guard_history(stock: Any, self: Any, tx: Any) -> Any:
    """Dynamo does not tell a leaf from another tensor that requires a gradient, nor a view from its base."""

    def history(tensor: torch.Tensor) -> tuple[bool, bool]:
        return tensor.is_leaf, tensor._is_view()

    def same_history(guards: Any, guard: Any) -> None:
        traced = history(guards.get(guard))
        _require(guards, guard, lambda tensor: history(tensor) == traced, f"{guard.name} has its history")

    if _is_guardable(self.source):
        install_guard(self.source.make_guard(same_history))
    return stock(self, tx) if stock else None


def _guard_class_attribute(stock: Any, self: Any, tx: Any, name: str) -> Any:
    """Dynamo takes a number or a string in a class for a constant."""
    value = inspect.getattr_static(self.value, name, stock)
    if _is_guardable(self.source) and not name.startswith("__") and ConstantVariable.is_literal(value):
        return VariableBuilder(tx, AttrSource(self.source, name))(value)
    return stock(self, tx, name)


class _Globals:
    """Stands for a module, and shares its dictionary."""


def _guard_globals(stand_ins: dict[int, _Globals], stock: Any, self: Any, name: str) -> Any:
    """Dynamo finds a function's globals by their `__name__`, which after `exec` or `runpy` names others, or none. And
    it trusts those of the standard library, among which is `os.environ`."""
    scope = self.f_globals
    if getattr(sys.modules.get(scope.get("__name__")), "__dict__", None) is scope and scope is not vars(os):
        return stock(self, name)
    stand_in = stand_ins.setdefault(id(scope), _Globals())
    stand_in.__dict__ = scope
    source = GlobalSource(self.output.install_global_by_id("___globals", stand_in))
    return stand_in, VariableBuilder(self, source)(stand_in), AttrSource(source, name)


# What objects do


def _guard_behaviour(watched: dict[int, Any], stock: Any, self: Any, value: Any) -> Any:
    """Dynamo checks an object's class, but not always which methods that has, nor the hooks of all modules."""
    attempt = self.tx.output
    for each in (value if issubclass(type(value), type) else type(value)).__mro__:
        if watched.get(id(each)) is attempt:
            continue
        watched[id(each)] = attempt
        if each is torch.nn.Module:
            _require_always(_same_global_hooks, "the hooks of all modules are the same")
        elif str(getattr(each, "__module__", "")).partition(".")[0] not in _UNCHANGING_PACKAGES:
            _require_always(functools.partial(_same_methods, each), f"{each.__name__} has the same methods")
    return stock(self, value)


def _require_always(make_condition: Callable[[], Callable[[Any], bool]], text: str) -> None:
    """The condition is made when the trace has ended, since tracing may leave something in a class."""

    def add(guards: Any, guard: Any) -> None:
        guards.guard_manager.root.add_lambda_guard(make_condition(), [text], None)

    install_guard(GlobalStateSource().make_guard(add))


def _same_global_hooks() -> Callable[[Any], bool]:
    tables: list[dict[int, Any]] = [
        modules._global_forward_pre_hooks,
        modules._global_forward_hooks,
        modules._global_backward_pre_hooks,
        modules._global_backward_hooks,
    ]
    traced = [dict(each) for each in tables]
    return lambda scope: traced == tables


def _same_methods(owner: type) -> Callable[[Any], bool]:
    """Its other attributes, such as a count of calls, have guards where they are read."""
    members = vars(owner)
    methods = [name for name, each in members.items() if hasattr(type(each), "__get__")]
    pick = operator.itemgetter("__doc__", *methods)  # It needs a name, and every class has that one.
    count, traced = len(members), pick(members)
    return lambda scope: len(members) == count and pick(members) == traced


# What is not there


def _keep_absent(owner: Any, name: str) -> None:
    def absent(guards: Any, guard: Any) -> None:
        if not hasattr(guards.get(guard), name):
            _require(guards, guard, lambda value: not hasattr(value, name), f"{guard.name} has no {name}")

    if _is_guardable(owner.source):
        install_guard(owner.source.make_guard(absent))


def _keep_unshadowed(owner: Any, name: str) -> None:
    """What `__getattr__` gives is hidden once the instance has that name. A module sees to this itself."""

    def unshadowed(guards: Any, guard: Any) -> None:
        _require(guards, guard, lambda value: name not in vars(value), f"{guard.name} holds no {name}")

    source, kind = owner.source, type(vars(owner).get("value"))
    may_hide = hasattr(kind, "__getattr__") and kind.__dictoffset__ and not issubclass(kind, torch.nn.Module)
    if may_hide and _is_guardable(source) and name not in vars(owner.value):
        install_guard(source.make_guard(unshadowed))


def _guard_missing_attribute(stock: Any, self: Any, name: str) -> None:
    """The function may catch the error."""
    owner = self.stack[-1]
    try:
        stock(self, name)
    except ObservedAttributeError:
        _keep_absent(owner, name)
        raise
    _keep_unshadowed(owner.realize(), name)


def _guard_hasattr(stock: Any, self: Any, fn: Any, args: Any, kwargs: Any) -> None:
    """Dynamo guards the answer for an instance, but not for a function or a Python module."""
    asks = fn.is_python_constant() and any(fn.as_python_constant() is each for each in (hasattr, getattr))
    if asks and len(args) > 1 and isinstance(args[0], (UserFunctionVariable, PythonModuleVariable)):
        _keep_absent(args[0], args[1].as_python_constant())
    elif asks and len(args) > 1 and args[1].is_python_constant():
        _keep_unshadowed(args[0].realize(), args[1].as_python_constant())
    stock(self, fn, args, kwargs)


def _guard_missing_key(stock: Any, self: Any, tx: Any, key: Any) -> Any:
    """The function may catch the error, as `Mapping.get` does."""
    if key not in self:
        self.install_dict_keys_match_guard()
    return stock(self, tx, key)
