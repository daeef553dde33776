"""Checks and times a kernel on inputs that are made as TileLang makes them."""

import enum

import torch

from warpweld.tile.profiler import Profiler, Supply, do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]


class TensorSupplyType(Supply):
    Integer = enum.auto()
    Uniform = enum.auto()
    Normal = enum.auto()  # Its mean is -1. That of Randn is 0.
    Randn = enum.auto()
    Zero = enum.auto()
    One = enum.auto()
    Auto = enum.auto()

    def values(self, like: torch.Tensor) -> torch.Tensor:
        if like.dtype == torch.int8 and self in (TensorSupplyType.Uniform, TensorSupplyType.Normal):
            return torch.ones_like(like)
        is_shifted = self is TensorSupplyType.Normal and like.is_floating_point()
        return super().values(like) - (1 if is_shifted else 0)
