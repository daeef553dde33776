"""What a parameter can be annotated with."""

from __future__ import annotations

from typing import Any

from warpweld.errors import UserError
from warpweld.tile.buffers import Argument, Pointer, as_tuple
from warpweld.tile.values import dyn, is_scalar
from warpweld.tile.views import view


class _Subscriptable(type):
    def __getitem__(cls, arguments: Any) -> Any:
        """`Tensor[shape, dtype]`, or `Tensor[shape]`."""
        is_shape = not isinstance(arguments, tuple) or all(map(is_scalar, arguments))
        return cls(arguments) if is_shape else cls(*arguments)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """With `x.data` it gives no type, but a view of `x`."""
        *others, data = (*args, kwargs.pop("data")) if "data" in kwargs else args or (None,)
        if not isinstance(data, Pointer):
            return super().__call__(*args, **kwargs)
        declared = super().__call__(*others, **kwargs)
        if declared.strides is not None or not all(type(each) is int and each == 0 for each in data.indices):
            raise UserError("a view has no strides of its own, and starts at the buffer's `.data`.")
        return view(data.buffer, declared.shape, declared.dtype)


class Tensor(metaclass=_Subscriptable):
    """The type of a parameter, contiguous unless it has `strides`. With `restrict=False` it may overlap others."""

    def __init__(
        self,
        shape: Any,
        dtype: Any = "float32",
        *,
        strides: Any = None,
        restrict: bool = True,
        scope: str = "global",
    ) -> None:
        self.shape = tuple(dyn[each] if isinstance(each, str) else each for each in as_tuple(shape))
        self.dtype, self.restrict = dtype, restrict
        self.strides = None if strides is None else as_tuple(strides)

    def argument(self, name: str | None) -> Argument:
        return Argument(name, self.shape, self.dtype, self.strides, self.restrict)

    def __repr__(self) -> str:
        return f"T.Tensor({self.shape}, {self.dtype!r})"


class StridedTensor(Tensor):
    def __init__(self, shape: Any, strides: Any, dtype: Any = "float32", *, restrict: bool = True) -> None:
        super().__init__(shape, dtype, strides=strides, restrict=restrict)


class Ref:
    """Marks a macro's parameter through which it assigns to the caller's variable or element."""
