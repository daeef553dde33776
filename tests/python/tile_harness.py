"""Compiles tile functions for a device, and compares their results."""

import pytest
import torch

from warpweld import tile as T
from warpweld._testing import overrides

# An H100, or the GPU at hand, and one with neither wgmma nor bulk copies.
on_both_gpus = pytest.mark.parametrize("gpu", [None, pytest.param("sm_80", marks=pytest.mark.emulator)])


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def build(function, gpu=None, out_idx=-1):
    with overrides(device=gpu):
        return T.compile(function, out_idx=out_idx)


def whole_numbers(device, *shape, dtype="float32"):
    """Their sums and products are exact in any order, so results can be compared bit for bit."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-3, 4, shape, generator=generator).to(device, getattr(torch, dtype))


def assert_equal(result, wanted):
    torch.testing.assert_close(result, wanted.to(result.dtype), rtol=0, atol=0)


def product(a, b):
    return a.double() @ b.double()
