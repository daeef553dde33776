"""Degenerate shapes and unusual layouts give eager's answers."""

import pytest
import torch

import samples
from harness import (
    F16,
    F64,
    assert_same,
    check,
    check_calls,
    compile,
    counted,
    name_of,
)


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


def test_misaligned_after_aligned(new):
    """A kernel vectorised for aligned pointers is reused on views at odd storage offsets."""

    def fn(x, y):
        return x * y, (x.float() + y).sum(1), x[:, 1:] - y[:, :-1]

    def at(offset):
        return new.normal(4200, dtype=F16)[offset : offset + 4096].view(16, 256)

    check_calls(fn, [(at(0), at(0)), (at(1), at(0)), (at(0), at(3)), (at(2), at(4)), (at(8), at(8))])


def test_empty_axes(new):
    """A size of zero crashes scheduling, or an empty reduction does not give its identity."""

    def fn(x):
        y = x * 3
        return y, y.sum(0), y.sum(1), y.prod(1), y.mean(), (y > 0).all(1), y.softmax(1)

    check_calls(fn, [(new.normal(*shape),) for shape in ((7, 0), (0, 7), (0, 0), (1, 0))], launches=None)


def test_expanded_arguments(new):
    """An axis of stride zero or size one is indexed, or reduced, as though it were dense."""

    def fn(x, y):
        return x.cos() * y, x.sum(0), x.mean(1)

    stored = ((24, 40), (1, 40), (24, 1), (1, 1))
    calls = [(new.normal(*s).expand(24, 40), new.normal(24, 40)) for s in stored]
    check_calls(fn, [*calls, (new.normal(1, 40), new.normal(24, 1))])


def test_output_strides(new):
    """An output holds the right values in a layout other than the one that eager gives."""

    def fn(x, bias):
        y = x + bias[:, None, None]
        pitched = torch.empty_strided((6, 7), (16, 1), device=x.device).copy_(y[0, 0])
        return y, y.contiguous(), y.transpose(1, 3).abs(), pitched

    layouts = (
        new.normal(3, 6, 7, 5).permute(0, 3, 1, 2),
        new.normal(3, 5, 6, 7),
        new.normal(14, 6, 5, 3)[::2].permute(3, 2, 1, 0),
    )
    check_calls(fn, [(x, new.normal(5)) for x in layouts], exact=True)
