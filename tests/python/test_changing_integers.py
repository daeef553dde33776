"""Python's integers have no limit, and PyTorch guards only some of what a graph needs of them."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F

import warpweld
from harness import I64, check, check_calls, compile

MULTIPLIER = 6364136223846793005

# Each with values for its argument. The second is the one that is traced as changing.
WIDE_ON_THE_WAY = {
    "product": (lambda s: (s * MULTIPLIER + 1) % 1000003, (7, 9, -(2**62))),
    "later": (lambda s: s * s * s // 10**12, (7, 9, 3_000_000)),
    "constant": (lambda s: (s * MULTIPLIER + 1) % 2**64 >> 40, (7, 9, 12)),
    "argument": (lambda s: s % 1000, (7, 2**63, 2**70, 5)),
}


@pytest.mark.parametrize(("number", "values"), WIDE_ON_THE_WAY.values(), ids=WIDE_ON_THE_WAY)
def test_arithmetic_may_pass_64_bits_on_the_way(new, number, values):
    check_calls(lambda x, s: x + number(s), [(new.whole(6, dtype=I64), s) for s in values])


@pytest.mark.parametrize(
    ("number", "last"),
    [
        (lambda s: s * s * s % 1009, 2**50),
        (lambda s: s % 1000, 2**63),
        (lambda s: math.floor(s / 3) % 99, 2**60 + 100),
    ],
    ids=["beyond 128 bits", "argument", "rounded quotient"],
)
def test_a_later_call_that_the_core_cannot_work_out_runs_in_aten(new, number, last):
    calls = [(new.normal(6), s) for s in (9, last, 11)]
    check_calls(lambda x, s: (x * number(s)).sin(), calls, dynamic=True, backward=True, fallbacks=True)


def test_a_returned_integer_is_exact(new):
    step = compile(lambda x, s: (x + 1, s * MULTIPLIER + 1), dynamic=True)
    for s in (-1, 9, 2**70):
        assert step(new.normal(3), s)[1] == s * MULTIPLIER + 1


def test_a_divisor_that_changes_to_zero_raises(new):
    fn = compile(lambda x, a, b: x + a // b, dynamic=True)
    assert fn(new.of([1]), 9, 3) == 4
    with pytest.raises(ZeroDivisionError):
        fn(new.of([1]), 9, 0)


def test_strict_refuses_a_call_that_its_kernels_were_not_built_for(new):
    fn = compile(lambda x, s: x + s, dynamic=True, strict=True)
    fn(new.normal(3), 5)
    with pytest.raises(warpweld.UserError, match="does not fit 64 bits"):
        fn(new.normal(3), 2**63)


@pytest.mark.parametrize("dynamic", [False, True])
def test_bounds_at_the_ends_of_int64(new, dynamic):
    def fn(x):
        far = sys.maxsize
        triangles = [cut(k) for cut in (x.triu, x.tril) for k in (far, -far - 1)]
        return *triangles, x.roll(far, 1), x.slice_scatter(x * 2, 0, -(2**62), far)

    check(fn, new.normal(5, 6), dynamic=dynamic, exact=True)


def test_a_diagonal_that_changes_to_the_ends_of_int64(new):
    calls = [(new.normal(5, 6), k) for k in (2, 2**40, sys.maxsize, -sys.maxsize)]
    check_calls(lambda x, k: (x.triu(k), x.tril(k)), calls, dynamic=True, exact=True, fallbacks=True)


def test_padding_cannot_crop_more_than_there_is(new):
    with pytest.raises(RuntimeError, match="must be non-negative"):
        compile(lambda x: F.pad(x, (9, -9)))(new.normal(5, 6))


@pytest.mark.parametrize(
    "view",
    [lambda x, n: x.as_strided((n,), (1,)), lambda x, n: x.as_strided((3,), (1,), n)],
    ids=["size", "offset"],
)
def test_a_later_strided_view_may_reach_past_its_argument(new, view):
    calls = [(new.normal(40)[:10], n) for n in (3, 4, 12, 5)]
    check_calls(lambda x, n: view(x, n) * 2, calls, exact=True, fallbacks=True)


def test_a_later_strided_view_may_not_reach_past_its_storage(new):
    fn = compile(lambda x, n: (x + 1).as_strided((n,), (2,)) * 2, dynamic=True)
    fn(new.normal(10), 4)
    with pytest.raises(RuntimeError, match="out of bounds for storage"):
        fn(new.normal(10), 6)


def test_linspace_can_end_at_a_remainder(new):
    def fn(x, n):
        return x + torch.linspace(0, n % 5 - 2, x.shape[1], device=x.device)

    check_calls(fn, [(new.normal(3, 7), n) for n in (-2, 9)], dynamic=True)


def functions_of(n):
    """Small numbers, that depend on the low bits of a large one."""
    whole = (
        n % 5,
        -n % 7,
        n // 3 % 11,
        n & 6,
        (n | 1) % 9,
        (n >> 2) % 5,
        n**2 % 13,
        min(n % 9, 4),
        abs(n % 9 - 5),
    )
    return *whole, math.floor(n / 3) % 7, math.ceil(n % 8 * 0.3), round(n % 10 / 4), math.sqrt(n % 6)


def test_a_float_that_follows_from_an_integer_is_pythons(new):
    """PyTorch would work it out in float32 tensors, and lacks some of the functions."""

    def fn(x, n):
        return torch.stack([x * (each * 0.5) for each in functions_of(n)]), torch.add(x, n % 4 * 0.5, alpha=3)

    check_calls(fn, [(new.normal(6), n) for n in (2**24 + 3, 2**31 + 1, 77)], dynamic=True, backward=True)


def test_a_changing_float_stays_dynamic_beside_a_function_of_an_integer(new):
    def fn(x, n, rate):
        factors = n % 5, n // 3 % 11, n & 6, math.sqrt(n % 6)
        return torch.stack([x * rate, *(x * (rate * each) for each in factors)])

    calls = [(new.normal(6), n, rate) for n, rate in ((2**24 + 3, 0.5), (2**31 + 1, 0.3), (77, 1.5))]
    compiled = compile(fn, dynamic=True)
    check_calls(fn, calls[:1], compiled=compiled, fallbacks=None)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_calls(fn, calls[1:], compiled=compiled, fallbacks=None)
