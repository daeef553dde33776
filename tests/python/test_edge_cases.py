"""Degenerate shapes, overlapping arguments and special values give eager's answers."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

import samples
from harness import (
    BF16,
    F16,
    F64,
    I32,
    assert_same,
    check,
    check_calls,
    check_every_plan,
    compile,
    counted,
    name_of,
)
from warpweld._testing import overrides


def many_kinds(x):
    return x * 2, x.sum(-1), x.sum(0), x.softmax(-1), x.softmax(0), x.cumsum(-1), torch.cat((x, x + 1))


@pytest.mark.parametrize("shape", [(1,), (1, 1), (1, 40), (40, 1), (3, 1, 5, 1)], ids=name_of)
def test_axes_of_size_one(new, shape):
    check(lambda x: (*many_kinds(x), x.var(-1, correction=0), x.max(0)), new.normal(*shape))


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0), (2, 0, 3)], ids=name_of)
def test_empty_tensors(new, shape):
    check(many_kinds, new.normal(*shape), launches=None)


def test_empty_tensors_have_gradients(new):
    check(samples.layer_norm, new.normal(0, 8), new.normal(8), new.normal(8), backward=True, fallbacks=None)


def test_scalars(new):
    def fn(s, x):
        return (
            s + 1,
            s * x,
            s.sum(),
            s.amax(0),
            s.argmax(),
            s.softmax(0),
            s.cumsum(0),
            x.sum() * s,
            s[None] - 1,
        )

    check(fn, new.normal(), new.normal(9, dtype=F16))


def test_a_scalar_on_the_host_joins_tensors_on_the_device(new):
    check_calls(lambda x, s: x * s, [(new.normal(50), torch.tensor(s, dtype=F64)) for s in (1.5, -2.0)])


@pytest.mark.parametrize("stored", [(1, 70), (33, 1), (1, 1)], ids=name_of)
def test_strides_of_zero(new, stored):
    check(many_kinds, new.normal(*stored).expand(33, 70))


def test_an_argument_that_overlaps_itself_is_read(new):
    check(many_kinds, new.normal(200).unfold(0, 50, 3))


def test_a_variance_without_degrees_of_freedom_is_nan(new):
    with pytest.warns(UserWarning, match="degrees of freedom"):
        check(lambda x: (x.var(1), x.std(0, correction=5)), new.normal(4, 1))


def test_eight_axes_in_different_orders(new):
    x, y = (
        new.whole(2, 3, 2, 3, 2, 3, 2, 3),
        new.whole(3, 2, 3, 2, 3, 2, 3, 2).permute(7, 6, 5, 4, 3, 2, 1, 0),
    )
    check(lambda x, y: (x + y, (x * y).sum((1, 2, 5))), x, y, exact=True)


def test_more_tensors_than_one_kernel_has_parameters_for(new):
    check(lambda xs: torch.stack(xs).sum(0), [new.whole(5) for _ in range(600)], exact=True)


def test_outputs_alias_what_they_alias_in_eager(new):
    def fn(x):
        y = x + 1
        return x, x[1:], y, y.t(), x + 1, x.clone()

    x = new.normal(6, 7)
    with counted():
        owners = [t.untyped_storage().data_ptr() for t in (x, *compile(fn)(x))]
    assert [owners.index(owner) for owner in owners] == [0, 0, 0, 3, 3, 5, 6]


def test_a_lazily_negated_argument(new):
    x = new.normal(40)
    fast = compile(lambda x: x + 1)
    with counted(fallbacks=None):
        assert_same(fast(x), x + 1)
        assert_same(fast(torch._neg_view(x)), 1 - x)


# Overlap


def update_then_read(written, read):
    before = read * 2  # With a read on each side of the write, no order of kernels is right by luck.
    written.add_(1)
    return read * 2 + before


def windows(new, first, second):
    base = new.whole(3000)
    return base[first : first + 2000], base[second : second + 2000]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shift", [0, 1, 701])
def test_an_overlap_that_first_appears_on_a_later_call(new, shift, dynamic):
    apart = new.whole(2000), new.whole(2000)
    calls = [apart, windows(new, 0, shift), windows(new, shift, 0), apart]
    check_calls(update_then_read, calls, dynamic=dynamic, exact=True, fallbacks=None)


def test_an_overlap_that_changes_or_ends_on_a_later_call(new):
    calls = [
        windows(new, 0, 701),
        windows(new, 0, 5),
        windows(new, 900, 0),
        (new.whole(2000), new.whole(2000)),
    ]
    check_calls(update_then_read, calls, exact=True, fallbacks=None)


def test_one_tensor_passed_twice(new):
    x = new.whole(2000)
    check_calls(update_then_read, [(x, x.clone()), (x, x)], exact=True)


def test_interleaved_arguments(new):
    base = new.whole(500, 2)
    check(update_then_read, base[:, 0], base[:, 1], exact=True)


def test_arguments_that_are_only_read_may_overlap_freely(new):
    check_calls(
        lambda a, b: a - b,
        [windows(new, 0, 1000), windows(new, 3, 0), windows(new, 8, 8)],
        exact=True,
        launches=3,
    )


def test_an_update_leaves_the_neighbours_of_a_view_alone(new):
    views = new.whole(9, 50, dtype=BF16)[1:-1, 3:-4], new.whole(301, dtype=BF16, offset=5), new.whole(99)[::3]
    check_calls(lambda x: x.neg_(), [(view,) for view in views], exact=True)


# Special values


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
