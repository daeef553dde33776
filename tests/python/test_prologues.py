"""Elementwise loops that a tiled GEMM runs itself, as it multiplies their result."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import random_products
import random_prologues
import warpweld
from harness import BF16, assert_same, compile, counted
from warpweld._testing import overrides


def small(new, *shape):
    """Sums of these are exact."""
    return new.integers(-2, 3, *shape, dtype=BF16)


def names_when_right(fn, *args, plan=None):
    """On the device `few`, a factor of 64 KiB is too large for L2."""
    with random_products.ExactProducts():
        wanted = fn(*(each.clone() for each in args))
    with overrides(device="few", plan=plan), counted():
        report = warpweld.explain(fn, *args, options={"matmul": "generated"})
        got = compile(fn, matmul="generated")(*args)
    for own, expected in zip(got, wanted, strict=True):
        assert_same(own, expected, tolerance=0)
    return [kernel.name for kernel in report.kernels]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_factor_of_a_narrow_product_is_never_stored(new, is_transposed):
    def fn(x, scale, w):
        h = (x * scale).relu() + 1
        return ((h.t() if is_transposed else h) @ w,)

    x, w = small(new, 500, 504), small(new, 500 if is_transposed else 504, 40)
    assert names_when_right(fn, x, small(new, 500, 1), w) == ["prologue_matmul"]


def test_the_other_columns_and_users_read_what_the_prologue_stores(new):
    def fn(x, w, v):
        h = x.relu()
        return h.t() @ w, h @ v

    names = names_when_right(fn, small(new, 1024, 512), small(new, 1024, 264), small(new, 512, 8))
    assert names[0] == "prologue_matmul"
    assert all(name.startswith("matmul") for name in names[1:3])


def test_the_copy_that_aligns_odd_rows_is_a_prologue(new):
    names = names_when_right(lambda g, x: (g.t() @ x,), small(new, 512, 509), small(new, 512, 64))
    assert names == ["prologue_matmul"]


def test_what_lies_past_the_end_of_k_adds_nothing(new):
    """There the loop would divide by zero."""
    x, w = new.integers(1, 3, 512, 456, dtype=BF16), small(new, 456, 16)
    assert names_when_right(lambda x, w: ((2 / x) @ w,), x, w) == ["prologue_matmul"]


def test_a_loop_does_not_move_past_a_write_to_its_operand(new):
    def fn(x, w):
        y = x.relu() @ w
        x[:, :16] = y
        return y, x

    names_when_right(fn, small(new, 512, 512), small(new, 512, 16))


def with_target(x, targets, w):
    return (x.scatter(1, targets, 2) @ w,)


def test_an_index_that_is_only_compared_is_checked_before_the_gemm(new):
    x, w = small(new, 512, 512), small(new, 512, 16)
    assert names_when_right(with_target, x, new.integers(0, 512, 512, 1), w)[-1] == "prologue_matmul"


@pytest.mark.emulator
@pytest.mark.parametrize(
    "fn", [with_target, lambda x, t, w: (x @ w).scatter(1, t, 2)], ids=["before", "after"]
)
def test_such_an_index_out_of_range_is_an_error(new, fn):
    x, targets, w = small(new, 512, 512), new.integers(0, 16, 512, 1), small(new, 512, 16)
    targets[300] = 512
    with overrides(device="few"), pytest.raises(warpweld.Error, match="index out of range"):
        compile(fn, matmul="generated")(x, targets, w)


@pytest.mark.host
def test_a_factor_that_fits_in_l2_keeps_its_own_kernel():
    x, w = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(4096, 2048), (2048, 256)])
    report = warpweld.explain(lambda x, w: F.silu(x) @ w, x, w, arch="sm_90")
    assert report.kernels[0].scheduler == "pointwise"


@pytest.mark.host
@pytest.mark.parametrize("rows", [256, 4096])
def test_weights_are_unpacked_first_for_many_rows(rows):
    x, scales = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(rows, 4096), (28672, 1)])
    codes = torch.empty(28672, 4096, dtype=torch.int8, device="meta")
    report = warpweld.explain(lambda x, q, s: F.linear(x, q.to(BF16) * s), x, codes, scales, arch="sm_90")
    assert report.kernels[0].scheduler == "pointwise"


@pytest.mark.parametrize("seed", range(4))
def test_random_prologues(device, seed):
    options = SimpleNamespace(device=device, gpu=device == "cuda", dynamic=False)
    counts, failures = random_prologues.run(str(seed), options)
    assert not failures, failures[0]
    assert counts == {"right in kernels": 1}
