"""What a function under `jit` uses without being given it, and how it is run on stand-ins for those tensors."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from warpweld import compat
from warpweld.compat import pytree
from warpweld.errors import UserError
from warpweld.frontend.state import Snapshot, compares_by_identity


def refusal(what: str) -> UserError:
    return UserError(f"jit cannot trace a function that {what}. Use torch.compile.")


class Captures:
    """The modules, tensors and attributes that a function uses without being given them."""

    def __init__(self) -> None:
        self.modules: dict[nn.Module, None] = {}
        self.flagged: dict[nn.Module, None] = {}  # Those, and any other whose `training` is read.
        # What may be replaced: parameters, buffers, and the attributes that are read of an argument.
        self.slots: list[tuple[Any, str]] = []
        self.homes: list[tuple[Any, Any]] = []  # Where other tensors were found. These get no stand-ins.
        self.loose: list[Tensor] = []

    def add_module(self, module: nn.Module) -> None:
        if module not in self.modules:
            self.modules[module] = self.flagged[module] = None
            self.slots += [(owner, name) for owner in compat.tensor_slots(module) for name in owner]

    def add_slot(self, owner: Any, name: str) -> None:
        if not any(owner is known and name == known_name for known, known_name in self.slots):
            self.slots.append((owner, name))

    def add_home(self, owner: Any, name: Any) -> None:
        if not any(owner is known and name == known_name for known, known_name in self.homes):
            self.homes.append((owner, name))

    def current(self) -> list[Any]:
        if not (places := self.slots + self.homes if self.homes else self.slots):
            return self.loose
        try:
            return [*self.loose, *[owner[name] for owner, name in places]]
        except KeyError:
            return [*self.loose, *[owner.copy().get(name, KeyError) for owner, name in places]]

    def training(self) -> list[bool]:
        return [module.training for module in self.flagged] if self.flagged else []


class Substitution(TorchFunctionMode):
    """Shows PyTorch a stand-in for each tensor that it is passed."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.stand_in = stand_in

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self.stand_in, (args, kwargs or {}))
        return self.apply(func, args, kwargs)

    def apply(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any, captures: Captures) -> Any:
        """The arguments hold stand-ins already."""
        with explaining_errors(), compat.as_compiling(), ExitStack() as stack:
            # An autograd.Function is passed its arguments behind this mode's back.
            held = captures.current()[len(captures.loose) :][: len(captures.slots)]
            for (owner, name), tensor in zip(captures.slots, held, strict=True):
                if isinstance(tensor, Tensor):
                    stack.callback(owner.__setitem__, name, tensor)
                    owner[name] = self.stand_in(tensor)
            with self:
                result = fn(*args, **kwargs)
            self.finish()
        return pytree.tree_map_only(Tensor, self.stand_in, result)

    def finish(self) -> None:
        """Called while the slots still hold what the function has left in them."""


@contextmanager
def explaining_errors() -> Iterator[None]:
    try:
        yield
    except compat.DependsOnData as error:
        raise UserError(
            f"jit cannot trace control flow or sizes that depend on a tensor's values ({error}). "
            "Use torch.where, or torch.compile, which runs such code in Python."
        ) from error
    except compat.UnsupportedByDynamo as error:
        raise refusal("starts Dynamo itself, as flex_attention does") from error
    except AssertionError as error:
        if not compat.is_about_a_real_tensor(error):
            raise
        raise refusal("finds a tensor from outside only in its backward pass, as a hook may") from error


def named_arguments(args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    return [*((f"args[{i}]", each) for i, each in enumerate(args)), *kwargs.items()]


def snapshot_of_values(args: Any, kwargs: Any) -> Snapshot:
    """The parts of the arguments for which a later call may pass equal ones."""
    return Snapshot(lambda each: not compares_by_identity(each)).add(named_arguments(args, kwargs))
