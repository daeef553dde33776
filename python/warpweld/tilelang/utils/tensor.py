"""Making and comparing tensors."""

from warpweld.tilelang.profiler import TensorSupplyType
from warpweld.tilelang.testing import torch_assert_close

__all__ = ["TensorSupplyType", "torch_assert_close"]
