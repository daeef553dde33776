"""Bags, scatters that reduce, and resampling, with their gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

from harness import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    assert_same,
    check,
    check_calls,
    compile,
    counted,
    kernels_of,
    name_of,
)

thorough = pytest.mark.thorough


@pytest.mark.parametrize("mode", ["sum", pytest.param("mean", marks=thorough), "max"])
def test_bags_of_one_length(new, mode):
    def fn(table, ids):
        return F.embedding_bag(ids, table, mode=mode, padding_idx=3 if mode != "sum" else None) * 2

    args = new.normal(11, 24), new.integers(0, 11, 7, 5)
    check(fn, *args, backward=True)
    assert mode != "sum" or len(kernels_of(fn, *args)) == 1


def test_bags_that_are_long_empty_or_all_padding(new):
    def fn(table, weights, ids, starts):
        common = {"include_last_offset": True, "padding_idx": 2}
        bags = [F.embedding_bag(ids, table * 2, starts, mode=mode, **common) + 1 for mode in ("mean", "max")]
        return *bags, F.embedding_bag(ids, table, starts[:-1], mode="sum", per_sample_weights=weights).tanh()

    ids = torch.cat([new.of([4, 4, 0, 2, 2], I64), new.integers(0, 9, 27)])
    check(fn, new.normal(9, 12), new.normal(32), ids, new.of([0, 0, 3, 3, 5, 13, 32, 32], I64), backward=True)


def test_a_bags_mean_does_not_overflow_where_its_sum_would(new):
    table, ids = new.whole(3, 8, dtype=F16) * 8192, new.integers(0, 3, 2, 16)
    wanted = F.embedding_bag(ids, table.float()).half()
    with counted():
        assert_same(compile(lambda ids, table: F.embedding_bag(ids, table))(ids, table), wanted)


def test_a_nan_is_a_bags_maximum_only_if_it_comes_first(new):
    table = new.of([[1, -math.inf], [math.nan, -math.inf], [2, math.nan]])
    ids, starts = new.of([0, 1, 2, 1, 0, 2, 2, 0], I32), new.of([0, 3, 6], I32)
    check(
        lambda table, ids, starts: F.embedding_bag(ids, table, starts, mode="max"),
        table,
        ids,
        starts,
        exact=True,
    )


@pytest.mark.emulator
def test_bags_whose_offsets_are_out_of_order_raise(new):
    compiled = compile(lambda table, ids, starts: F.embedding_bag(ids, table, starts, mode="sum"))
    for starts in ([0, 5, 3], [0, 3, 9], [1, 2, 3]):
        with pytest.raises(IndexError):
            compiled(new.normal(4, 4), new.integers(0, 4, 8), new.of(starts, I64))


@thorough
def test_bags_of_sizes_that_change(new):
    def fn(table, ids, starts):
        return F.embedding_bag(ids, table), F.embedding_bag(ids.flatten(), table, starts, mode="sum")

    calls = [
        (new.normal(9, 8), new.integers(0, 9, bags, 6 + bags), torch.arange(bags + 7) * 2) for bags in (3, 4)
    ]
    check_calls(fn, [(*call[:2], call[2].to(new.device)) for call in calls], dynamic=True, backward=True)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize(
    "dtype", [F32, *(pytest.param(each, marks=thorough) for each in (F64, I8, I64))], ids=name_of
)
def test_scatters_that_reduce(new, reduce, dtype):
    def fn(base, rows, values):
        spread = rows[:, None].expand_as(values)
        results = [
            base.scatter_reduce(0, spread, values, reduce, include_self=each) for each in (False, True)
        ]
        return *results, *(
            [] if reduce == "sum" else [base.index_reduce(0, rows, values, reduce, include_self=False)]
        )

    values = new.whole(12, 5, dtype=dtype) - 4
    check(fn, new.whole(9, 5, dtype=dtype), new.integers(0, 7, 12), values)


def test_extremes_of_a_scatter_pass_nan_on_and_have_gradients(new):
    def fn(base, indices, values):
        return [
            base.scatter_reduce(0, indices, values, reduce, include_self=False) for reduce in ("amax", "amin")
        ]

    indices = new.of([0, 0, 1, 1, 2, 2, 3, 3], I64)
    values = new.of([math.nan, 1, -1, -math.nan, -math.inf, -2, 3, math.inf], BF16)
    check(fn, new.normal(5, dtype=BF16), indices, values, exact=True)
    check(fn, new.normal(5), indices, new.normal(8), backward=True)


@pytest.mark.filterwarnings("ignore:The reduce argument")
def test_an_argument_that_a_scatter_adds_to_or_multiplies(new):
    def fn(x, y, indices, values):
        return x.scatter_(1, indices, values, reduce="add") + y.scatter_(1, indices, 2, reduce="multiply")

    check(fn, new.whole(4, 9), new.whole(4, 9), new.integers(0, 9, 4, 6), new.whole(4, 6), exact=True)


def test_masked_scatter_of_elements_and_of_tokens(new):
    def fn(x, mask, tokens, source):
        return x.masked_scatter(mask, source), x.masked_scatter(tokens[..., None].expand_as(x), source * 2)

    masks = new.normal(2, 7, 8) > 0, new.normal(2, 7) > 0
    check(fn, new.normal(2, 7, 8), *masks, new.normal(14, 8), backward=True)


def test_repeat_interleave_with_a_known_size(new):
    def fn(x, repeats):
        return x.repeat_interleave(repeats, 0, output_size=9)

    check(fn, new.normal(6, 4), new.of([0, 3, 0, 0, 6, 0], I32), backward=True)


@pytest.mark.emulator
def test_sizes_that_the_data_contradict_raise(new):
    repeat = compile(lambda repeats: torch.repeat_interleave(repeats, output_size=4))
    for repeats in ([1, 2], [3, 3], [5, -1]):
        with pytest.raises(IndexError):
            repeat(new.of(repeats, I64))
    with pytest.raises(IndexError):
        compile(torch.masked_scatter)(new.normal(5), new.whole(5) > 0, new.normal(4))


@pytest.mark.parametrize(
    ("mode", "padding", "corners", "rank"),
    [
        ("bilinear", "zeros", False, 2),
        ("bicubic", "reflection", True, 2),
        pytest.param("nearest", "border", False, 2, marks=thorough),
        pytest.param("bilinear", "reflection", False, 3, marks=thorough),
        pytest.param("bilinear", "border", True, 3, marks=thorough),
    ],
)
def test_grid_sample(new, mode, padding, corners, rank):
    x, grid = new.normal(2, 3, *(5, 6, 4)[:rank]), new.normal(2, *(4, 3, 2)[:rank], rank) * 1.5
    check(
        lambda x, grid: F.grid_sample(x, grid, mode, padding, corners), x, grid, backward=True, tolerance=2e-4
    )


@pytest.mark.parametrize("sizes", [(3, 4), (1, 2), pytest.param((2, 3, 9), marks=thorough)], ids=name_of)
def test_adaptive_max_pooling_has_eagers_positions(new, sizes):
    pool = F.adaptive_max_pool2d if len(sizes) == 2 else F.adaptive_max_pool3d
    x = new.whole(2, 3, *(10, 13, 5)[: len(sizes)])
    x[0, 0, 1:3, 1] = math.nan
    check(lambda x: pool(x, sizes, return_indices=True), x, backward=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "bilinear", "scale_factor": 2},
        {"mode": "bicubic", "size": (17, 4), "align_corners": True},
        pytest.param({"mode": "bicubic", "scale_factor": (1.7, 0.4)}, marks=thorough),
        pytest.param({"mode": "bilinear", "size": (60, 3)}, marks=thorough),
    ],
    ids=str,
)
def test_the_gradient_of_resampling_needs_no_atomics(new, settings):
    def fn(x):
        return F.interpolate(x, **settings)

    check(fn, new.normal(2, 3, 7, 10), backward=True, tolerance=1e-4)
    assert not any(
        "scatter_sum" in kernel.source for kernel in kernels_of(fn, new.normal(2, 3, 7, 10), backward=True)
    )


@thorough
def test_resampling_of_sizes_that_change(new):
    def fn(x):
        return F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(x, (5, 5), mode="bilinear")

    compiled = compile(fn, dynamic=True)
    check_calls(fn, [(new.normal(2, 3, 7, 10),)], compiled=compiled, backward=True, tolerance=1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_calls(fn, [(new.normal(2, 3, 9, 12),)], compiled=compiled, backward=True, tolerance=1e-4)


@pytest.mark.parametrize(
    "amounts", [(1, 2, 3, 0), (-1, 4, 2, -2), pytest.param((1, 1, 0, 2, 3, 1), marks=thorough)]
)
def test_the_gradient_of_replication_padding(new, amounts):
    x = new.normal(2, 3, *(4, 5, 3)[: len(amounts) // 2])
    check(lambda x: F.pad(x, amounts, mode="replicate"), x, backward=True)
