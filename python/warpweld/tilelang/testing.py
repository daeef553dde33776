"""For tests of kernels. The decorators work under pytest and under unittest."""

import functools
import importlib.util
import operator
import random
import sys
import unittest
from collections.abc import Callable
from typing import Any, NoReturn

import numpy
import torch

from warpweld.errors import UserError
from warpweld.tile.profiler import assert_mostly_close

_COMPARISONS = {name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq")}


def main() -> NoReturn:
    """Runs the tests of the script that calls it."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def torch_assert_close(
    tensor_a: torch.Tensor,
    tensor_b: torch.Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> bool:
    """That all but a share of the elements are close."""
    facts: dict[str, tuple[bool, Callable[[torch.Tensor], object]]] = {
        "device": (check_device, lambda tensor: tensor.device),
        "dtype": (check_dtype, lambda tensor: tensor.dtype),
        "layout": (check_layout, lambda tensor: tensor.layout),
        "strides": (check_stride, torch.Tensor.stride),
    }
    for fact, (is_checked, of) in facts.items():
        if is_checked and of(tensor_a) != of(tensor_b):
            raise AssertionError(f"{base_name} has the {fact} {of(tensor_a)}, and {ref_name} {of(tensor_b)}.")
    assert_mostly_close(
        base_name, tensor_a.to_dense(), tensor_b.to_dense(), rtol, atol, max_mismatched_ratio, equal_nan
    )
    return True


def requires_cuda(test: Any) -> Any:
    return unittest.skipUnless(torch.cuda.is_available(), "needs a GPU")(test)


def requires_package(*packages: str) -> Any:
    return unittest.skipUnless(all(map(importlib.util.find_spec, packages)), f"needs {', '.join(packages)}")


def requires_rocm(test: Any) -> Any:
    return unittest.skip("warpweld has no other target than CUDA")(test)


requires_metal = requires_llvm = requires_rocm


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Any:
    if mode not in _COMPARISONS:
        raise UserError(f"the mode is one of {', '.join(_COMPARISONS)}, not {mode!r}.")
    holds = torch.cuda.is_available() and _COMPARISONS[mode](
        torch.cuda.get_device_capability(), (major_version, minor_version)
    )
    return unittest.skipUnless(holds, f"needs a GPU of capability {mode} {major_version}.{minor_version}")


requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
