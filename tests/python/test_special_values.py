"""NaN, infinities, signed zeros, subnormal numbers and sums that lose precision easily."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import samples
from harness import (
    BF16,
    F16,
    F32,
    F64,
    I32,
    assert_same,
    check,
    check_calls,
    check_every_plan,
    compile,
    counted,
    kernels_of,
    name_of,
)
from warpweld._testing import overrides


def spoil(x):
    """Gives the first rows of `x` the values that softmax and variance go wrong on."""
    x[0], x[1, :-1], x[2, 1:], x[3, -1], x[4, 0] = -inf, -inf, -inf, nan, inf
    x[5] += 1e4
    return x


@pytest.mark.parametrize("length", [13, 1000, 20011])
def test_softmax_over_rows_with_infinities_and_nan(new, length):
    check_every_plan(lambda x: x.softmax(1), spoil(new.normal(7, length)))


@pytest.mark.parametrize("length", [13, 1500])
def test_softmax_over_columns_with_infinities_and_nan(new, length):
    check_every_plan(lambda x: x.log_softmax(0), spoil(new.normal(32, length)).t().contiguous())


@pytest.mark.parametrize(("shape", "axis"), [((5, 77), 1), ((3, 20011), 1), ((1500, 32), 0)], ids=name_of)
def test_normalising_values_with_a_large_mean(new, shape, axis):
    def fn(x):
        variance, mean = torch.var_mean(x, axis, keepdim=True)
        return variance, (x - mean) * variance.rsqrt()

    # Float32 resolves 1e4 to a thousandth. The mean square less the squared mean would be off by 10.
    check_every_plan(fn, new.normal(*shape) + 1e4, tolerance=5e-3)


def test_layer_norm_of_constant_and_spoilt_rows(new):
    x = spoil(new.normal(7, 300))
    x[5] = 0
    check(lambda x: F.layer_norm(x, (300,)), x, tolerance=1e-3)


def test_a_maximum_over_the_middle_axis_keeps_nan(new):
    x = new.normal(3, 200, 127)
    x[0, 0, 0] = x[1, 199, 126] = x[2, 77, 5] = nan
    x[1, :, 3] = -inf
    check_every_plan(lambda x: torch.max(x, dim=1)[0], x, exact=True)


def test_subnormal_numbers_are_not_flushed(new):
    x = new.of([1e-39, -3e-42, 1e-45, 1.2e-38] * 9)
    check(lambda x: (x * 0.5, x + x, x > 0, x.to(BF16), x.amax(), (x * 2.0**100).to(F16)), x, exact=True)


def test_long_sums_of_narrow_floats_accumulate_in_float32(new):
    x = new.normal(2, 30000, dtype=F16).abs() + 3
    with counted():
        assert_same(compile(lambda x: x.mean(1))(x), x.float().mean(1).to(F16), tolerance=1e-3)


def test_sums_of_int32_do_not_wrap(new):
    check(lambda x: (x.sum(), x.cumsum(0)), new.integers(2**30, 2**31, 3000, dtype=I32))


@pytest.mark.parametrize(
    "name",
    [
        "reduction-variance",
        "inner_persistent-long",
        "outer_persistent-tall",
        "inner_outer_persistent-layer_norm",
    ],
)
def test_results_repeat_bit_for_bit(new, name):
    sample = samples.SAMPLES[name]
    args = [a.requires_grad_("backward" in sample.settings) for a in sample.inputs(new)]
    fast = compile(sample.fn)

    def results():
        y = fast(*args)
        y = y if isinstance(y, torch.Tensor) else y[0]
        return torch.autograd.grad(y, args, y.detach()) if y.requires_grad else (y,)

    with overrides(device="tiny"), counted():
        first = results()
        for _ in range(3):
            assert all(map(torch.equal, results(), first))


def test_nonfinite_min_max_clamp(new):
    """A minimum, maximum or clamp drops a NaN, or turns an infinity into a finite number."""

    def fn(a, b):
        pairwise = torch.maximum(a, b), torch.minimum(a, b), a.clamp(min=b)
        bounded = a.clamp(min=0.5), a.clamp(max=0.5), a.clamp(-1, 1), a.relu()
        return *pairwise, *bounded, a.amax(1), a.amin(1), b.amax(0)

    def pair(dtype):
        a, b = new.normal(6, 131, dtype=dtype), new.normal(6, 131, dtype=dtype)
        a[0, 0] = a[1, 130] = b[2, 64] = b[0, 0] = nan
        a[3], a[4], a[5, 7], b[5, 9] = -inf, inf, inf, -inf
        return a, b

    check_calls(fn, [pair(F32), pair(F16), pair(BF16)], exact=True)


def test_negative_zero(new):
    """The sign of a zero is lost or invented, and with it the sign of a later infinity."""

    def fn(x):
        return x.signbit(), -x, x.abs(), x + 0.0, torch.copysign(x + 8, x), (-x).reciprocal()

    values = [0.0, -0.0, 4.0, -0.5, -0.0] * 13
    check_calls(fn, [(new.of(values, dtype),) for dtype in (F32, F64, BF16)], exact=True)


def test_softmax_nonfinite_rows(new):
    """Softmax gives NaN on a partly masked row, or numbers on a row where eager gives NaN."""

    def fn(x):
        return x.softmax(1), x.log_softmax(1), x.logsumexp(1)

    def logits(length):
        x = new.normal(7, length)
        x[0, :-3] = x[1, 2:] = x[2, ::2] = x[3] = -inf
        x[4, length // 2], x[5, -1] = inf, nan
        return x

    check_calls(fn, [(logits(11),), (logits(6007),)])


def test_argmax_ties_and_nan(new):
    """An index reduction does not pick the first of equal extremes, or passes over a NaN."""

    def fn(x):
        return x.argmax(1), x.argmin(1), x.argmax(0), *x.min(1)

    def scores(length):
        x = new.integers(1, 5, 8, length, dtype=F32)
        x[0], x[1] = -inf, inf
        x[2, length // 2] = x[2, -1] = x[3, 0] = nan
        return x

    check_calls(fn, [(scores(19),), (scores(5003),)], exact=True)


def test_variance_with_large_mean(new):
    """Variance is taken as the mean square less the squared mean, and cancels to noise."""

    def fn(x):
        return x.var(1), x.std(0), x.var(), F.layer_norm(x, x.shape[1:])

    check_calls(fn, [(new.normal(*shape) + 1000,) for shape in ((40, 1031), (700, 48))], tolerance=2e-3)


def test_a_quotient_that_cancels_under_a_root_is_exact(new):
    def fn(x, bound):
        return (1 - x.float() / bound.float()).sqrt().to(BF16)

    x = new.normal(5000, dtype=BF16)
    check(fn, x, x.clone(), exact=True)
    # The emulator's approximate division is exact, so there only the source can tell.
    assert "fast_div" not in kernels_of(fn, x, x.clone())[0].source


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)
def test_gelu_and_its_slope_are_within_one_step_at_every_16_bit_value(new, dtype):
    def fn(x):
        return F.gelu(x), torch.ops.aten.gelu_backward(torch.ones_like(x), x)

    x = torch.arange(1 << 16, device=new.device).to(torch.int16).view(dtype)
    with counted():
        got = compile(fn)(x)
    for actual, exact in zip(got, fn(x.double()), strict=True):
        step = torch.finfo(dtype).eps
        torch.testing.assert_close(actual.double(), exact, rtol=step, atol=1e-6, equal_nan=True)
        assert (actual != exact.to(dtype))[x.abs() < 4].sum() < 1 << (5 if dtype == BF16 else 9)
