"""`associative_scan` with the user's own combiner."""

from types import SimpleNamespace

import pytest
import torch
from torch._higher_order_ops.associative_scan import associative_scan

import random_scans
import warpweld
from harness import ARCHITECTURES, BF16, F32, F64, check, compile, kernels_of
from random_scans import check_scan, decays, linear, matrices, scan, shears
from warpweld._testing import overrides

thorough = pytest.mark.thorough


def gated(scan, gate, x):
    """A minimal gated recurrent unit."""
    keep = gate.sigmoid()
    return scan(linear, (keep, (1 - keep) * x), 1)[1].tanh()


def test_a_recurrence_fuses_with_its_neighbours_and_its_gradient_is_one_more_kernel(new):
    args = new.normal(2, 70, 12), new.normal(2, 70, 12)
    check_scan(gated, [args], backward=True, launches=2, tolerance=1e-4)


def test_long_columns_get_one_lane_for_each_thread(new):
    args = new.normal(1, 333, 64), new.normal(1, 333, 64)
    (kernel,) = kernels_of(lambda *args: gated(scan, *args), *args)
    assert "1 lanes" in kernel.plan
    check_scan(gated, [args], tolerance=1e-4)


@pytest.mark.parametrize("shape", [(20011,), pytest.param((9001, 3), marks=thorough)])
def test_blocks_that_share_a_scan_keep_its_order(new, shape):
    xs = shears(new, shape, None)
    with overrides(device="tiny"):
        check_scan(lambda scan, *xs: scan(matrices, xs, 0), [xs], launches=2)


def test_narrow_floats_are_rounded_once(new):
    xs = decays(new, (3, 500), BF16), new.normal(3, 500, dtype=BF16)
    check_scan(lambda scan, *xs: scan(linear, xs, 1, True)[1], [xs], launches=1, tolerance=2**-7)


def test_a_combiner_may_capture_a_tensor_and_its_operands_may_broadcast(new):
    def program(scan, a, b, weight):
        def combine(a, b, later_a, later_b):
            return a + later_a, (-later_a * weight).exp() * b + later_b

        return scan(combine, (a, b), 0)

    args = decays(new, (30, 1), F64), new.normal(30, 5, dtype=F64), decays(new, (5,), F64)
    check_scan(program, [args])
    check_scan(lambda scan, a, b: scan(linear, (a, b), 0), [args[:2]], backward=True)


@thorough
def test_lengths_may_change_down_to_one(new):
    calls = [(new.normal(2, length, 3), new.normal(2, length, 3)) for length in (9, 40, 2, 1)]
    check_scan(gated, calls, backward=True, tolerance=1e-4)


def test_a_combiner_without_a_lowering_runs_in_aten_and_says_why(new):
    def program(scan, x):
        return scan(lambda a, b: (torch.gcd(a, b),), (x * 12,), 0)

    x = new.integers(1, 9, 20, 3)
    check_scan(program, [(x,)], fallbacks=1)
    (fallback,) = warpweld.explain(lambda x: program(scan, x), x).fallbacks
    assert fallback.reason == "its combiner uses aten.gcd.default"


def test_aten_gives_a_combiner_the_slices_that_it_was_traced_for(new):
    z = torch.complex(new.normal(6, 2), new.normal(6, 2))
    torch.testing.assert_close(compile(lambda z: scan(lambda a, b: (a * b,), (z,), 0)[0])(z), z.cumprod(0))


@thorough
def test_the_generic_mode_is_traced_through(new):
    check(
        lambda x: associative_scan(torch.matmul, x, 0, combine_mode="generic"),
        new.whole(4, 2, 2),
        strides=False,
    )


@pytest.mark.host
@pytest.mark.parametrize(
    "arch", [pytest.param(a, marks=() if a == "sm_90" else thorough) for a in ARCHITECTURES]
)
@pytest.mark.parametrize("dtype", [BF16, pytest.param(F32, marks=thorough)])
def test_a_large_recurrence_moves_each_byte_once_and_stays_in_registers(dtype, arch):
    x = torch.empty(8, 4096, 2048, dtype=dtype, device="meta")
    (kernel,) = kernels_of(lambda *args: gated(scan, *args), x, x.clone(), arch=arch)
    assert (kernel.bytes_moved, kernel.plan) == (
        3 * x.nbytes,
        kernel.plans[0],
    )  # It would step down otherwise.


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            f"{combiner}-{seed}", marks=() if combiner in ("segmented", "online_softmax") else thorough
        )
        for seed, combiner in enumerate(random_scans.COMBINERS)
    ],
)
def test_random_scans(device, name):
    _, failures = random_scans.run(name, SimpleNamespace(device=device, gpu=device == "cuda"))
    assert not failures, failures
