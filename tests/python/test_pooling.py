import math

import pytest
import torch.nn.functional as F

from harness import BF16, check, check_calls

POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "max_dilated": lambda x: F.max_pool2d(x, (2, 3), (1, 2), 1, 2, ceil_mode=True, return_indices=True),
    "max_3d": lambda x: F.max_pool3d(x, 2, return_indices=True),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average_inside": lambda x: F.avg_pool2d(x, (3, 2), 1, 1, count_include_pad=False),
    "average_with_gaps": lambda x: F.avg_pool2d(x, 2, 3, divisor_override=5),
    "average_large": lambda x: F.avg_pool2d(x, 7, 1, 2),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (4, 13)),
    "nearest_doubled": lambda x: F.interpolate(x, scale_factor=2),
    "nearest": lambda x: F.interpolate(x, size=(13, 7)),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "reflected": lambda x: F.pad(x, (2, 1, 0, 3), mode="reflect"),
}


@pytest.mark.parametrize("name", POOLS)
def test_results_and_gradients(new, name):
    check(POOLS[name], new.normal(2, 3, 9, 10), backward=True)


@pytest.mark.parametrize("name", ["max", "average_with_gaps", "nearest_doubled"])
def test_channels_last_with_dynamic_sizes(new, name):
    """No padded average: on CUDA, eager 2.11 gets its gradient wrong in this layout."""
    calls = [(new.channels_last(2, 8, *pixels, dtype=BF16),) for pixels in ((9, 10), (12, 7))]
    check_calls(POOLS[name], calls, backward=True, dynamic=True)


def test_a_size_scaled_by_a_float_stays_dynamic(new):
    calls = [(new.normal(2, 3, *pixels),) for pixels in ((9, 10), (13, 7))]
    check_calls(POOLS["bilinear"], calls, backward=True, dynamic=True)


def test_max_pooling_takes_the_first_of_equals_and_any_nan(new):
    x = new.whole(1, 2, 9, 10)
    x[0, 0, :4] = -math.inf
    x[0, 1, 4, 4] = x[0, 1, 5, 3] = math.nan
    check(POOLS["max"], x, exact=True)


def test_a_last_window_that_overhangs_the_padding_averages_what_it_covers(new):
    def fn(x):
        return (
            F.avg_pool1d(x[0], 3, 2, ceil_mode=True),
            F.avg_pool2d(x, (3, 4), (2, 3), (1, 2), ceil_mode=True),
            F.avg_pool2d(x, 7, 4, 1, ceil_mode=True, count_include_pad=False),
            F.avg_pool3d(x, (2, 3, 3), 2, (0, 1, 0), ceil_mode=True),
        )

    check(fn, new.normal(2, 3, 8, 10), backward=True)


def test_a_factor_that_leaves_a_size_unchanged_resamples_only_where_eager_does(new):
    def fn(x):
        line, square, cube = x[0, :, 0], x[0], x
        return [
            F.interpolate(each, scale_factor=factors, mode=mode)
            for each, factors, modes in (
                (line, 1.2, ["linear"]),
                (square, (1.2, 2.5), ["bilinear"]),
                (square, 1.2, ["bilinear", "bicubic"]),
                (cube, (1.2, 1.2, 1.5), ["trilinear"]),
                (cube, 1.2, ["trilinear"]),
                (line, 1.24, ["nearest", "nearest-exact"]),
                (square, (1.24, 2.5), ["nearest", "nearest-exact"]),
                (cube, (1.24, 1.24, 2.5), ["nearest", "nearest-exact"]),
            )
            for mode in modes
        ]

    check(fn, new.normal(1, 2, 3, 4, 4))


def test_a_size_may_stay_in_one_call_and_grow_in_the_next(new):
    calls = [(new.normal(1, 2, height, 6),) for height in (4, 8, 3)]
    check_calls(lambda x: F.interpolate(x, scale_factor=(1.2, 2.5)), calls, dynamic=True, exact=True)


def test_a_dynamic_size_times_an_inexact_factor_rounds_as_in_eager(new):
    def fn(x):
        return [F.interpolate(x, scale_factor=1 / 300, mode=mode) for mode in ("nearest", "linear")]

    check_calls(fn, [(new.normal(1, 2, 300 * count),) for count in (7, 396, 99)], dynamic=True)
