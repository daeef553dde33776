"""Compiled code is reused only for the sizes and numbers that it is right for."""

import pytest
import torch
import torch.nn.functional as F

from harness import check_calls


def test_sizes_change_between_calls(new):
    """A kernel is reused for sizes that break its vector width, launch grid or baked-in counts."""

    def fn(x, bias):
        y = x + bias
        return y.softmax(1), y.mean(0), y / x.shape[1]

    shapes = ((16, 128), (16, 127), (3, 9001), (1500, 6), (64, 64), (1, 40), (40, 1), (16, 128))
    check_calls(fn, [(new.normal(*shape), new.normal(shape[1])) for shape in shapes], dynamic=True)


def test_python_scalars_change(new):
    """A Python number from an earlier call stays baked into the kernel."""

    def fn(x, gain, bound, offset):
        return (x * gain).clamp(-bound, bound), x + offset

    scalars = ((0.5, 1.0, 2), (1.5, 0.25, 3), (-2.0, 0.75, 7), (1.0, 0.75, 0), (0.5, 1.0, -4))
    check_calls(fn, [(new.normal(9, 33), *values) for values in scalars])


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_changing_float_that_one_operator_needs_as_a_constant_is_not_stale(new, dynamic):
    def fn(x, limit):
        return (x * limit).clamp(max=limit)

    check_calls(fn, [(new.normal(40) * 3, limit) for limit in (0.5, 0.25, 0.125, 0.75)], dynamic=dynamic)


def test_pieces_of_a_concatenation_that_nothing_reads_in_the_end(new):
    def fn(x, y, z):
        pieces = [x[:1], y[12:28], (x + 1)[12:17], x[4:6], x[8:9], y[7:8], x[1:3], (x + 1)[1:3], y[1:3]]
        joined = torch.cat(pieces) + 1
        joined[6:] = z
        return joined[12] + 1

    calls = [
        (new.whole(n), new.whole(n, dtype=torch.int8), new.whole(rest, dtype=torch.int8))
        for n, rest in ((13, 7), (21, 19))
    ]
    check_calls(fn, calls, dynamic=True, exact=True)


def test_dynamic_padding_of_a_norm_may_crop(new):
    def fn(x):
        return F.pad(F.layer_norm(x, x.shape[-1:]), (0, 48 - x.shape[1]))

    check_calls(fn, [(new.normal(5, 40),), (new.normal(5, 56),)], dynamic=True, backward=True)
