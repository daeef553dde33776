import pytest
import torch
import torch.nn.functional as F

import warpweld
from harness import (
    BF16,
    BOOL,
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
from warpweld.lowering import scatters


@pytest.mark.parametrize("dtype", [BF16, F32, F64, I8, I32, I64, BOOL], ids=name_of)
def test_sums_with_colliding_indices(new, dtype):
    def fn(base, rows, columns, values):
        return (
            base.index_add(0, rows, values),
            base.scatter_add(1, columns[:5], values),
            base.index_put((rows[:, None] - 7, columns), values, accumulate=True),
        )

    indices = new.integers(0, 7, 20), new.integers(0, 9, 20, 9)
    check(fn, new.whole(7, 9, dtype=dtype), *indices, new.whole(20, 9, dtype=dtype), exact=True)


def add_rows(x, sources, targets):
    x.index_add_(0, targets, x[sources].relu())


@pytest.mark.parametrize(("width", "offset", "is_wide"), [(12, 0, True), (12, 1, False), (10, 0, False)])
def test_aligned_rows_are_added_as_vectors_where_the_device_can(new, width, offset, is_wide):
    args = new.whole(7, width, offset=offset).sub_(5), new.integers(0, 7, 50), new.integers(0, 7, 50)
    check(add_rows, *args, exact=True)
    for arch, has_vectors in (("sm_89", False), ("sm_90", is_wide)):
        kernels = warpweld.explain(add_rows, *args, arch=arch).kernels
        assert any("red.global.add.v4.f32" in kernel.ptx for kernel in kernels) == has_vectors


def test_assignments_and_their_gradients(new):
    def fn(base, rows, values):
        spread = rows[None, :, None].expand(2, 3, 4)
        assigned = base.clone()
        assigned[rows, :, rows - 4] = values[:, 0, :3].t()[:, :1]
        assigned[base > 1] = 0.5
        return (
            assigned,
            base.index_copy(1, rows, values),
            base.index_fill(2, rows, 2),
            base.scatter(1, spread, values[:2, :, :4]),
        )

    calls = [(new.normal(size, 6, 5), new.of([4, 0, 2], I64), new.normal(size, 3, 5)) for size in (7, 8)]
    check_calls(fn, calls, backward=True, dynamic=True)


def test_the_last_of_colliding_assignments_wins(new):
    fast = compile(lambda base, places, values: base.index_put((places,), values))
    with counted():
        result = fast(new.of([-1, -1, -1]), new.of([0, 2] * 300, I64), new.of(list(range(600))))
    assert_same(result, new.of([598, -1, 599]))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_gradient_of_a_large_embedding_has_float32_sums_for_the_rows_in_use(new, monkeypatch, dynamic):
    def fn(gradient, ids):
        return torch.ops.aten.embedding_dense_backward(gradient, ids, 300, 2, False)

    monkeypatch.setattr(scatters, "_FEWEST_SPARED", 0)
    ids = new.integers(0, 12, 5, 8) * 2
    gradient = new.integers(-4, 5, 5, 8, 24, dtype=BF16)
    check(fn, gradient, ids, exact=True, dynamic=dynamic)
    assert max(kernel.bytes_moved for kernel in kernels_of(fn, gradient, ids)) < 300 * 24 * 4


def test_the_gradient_of_an_embedding_skips_its_padding(new):
    check(
        lambda ids, table: F.embedding(ids, table, padding_idx=2),
        new.integers(0, 5, 4, 30),
        new.normal(6, 40),
        backward=True,
    )


def test_deterministic_mode_uses_no_atomic_sums_of_floats(new):
    args = new.normal(4), new.integers(0, 4, 9), new.normal(9)
    torch.use_deterministic_algorithms(True)
    try:
        report = warpweld.explain(lambda base, places, values: base.index_add(0, places, values), *args)
    finally:
        torch.use_deterministic_algorithms(False)
    assert ["deterministic" in fallback.reason for fallback in report.fallbacks] == [True]


@pytest.mark.emulator
@pytest.mark.parametrize("write", [torch.index_add, torch.index_copy])
def test_an_index_out_of_range_writes_nothing(new, write):
    with pytest.raises(IndexError):
        warpweld.jit(write)(new.normal(4), 0, new.of([1, 4], I64), new.normal(2))


@pytest.mark.parametrize("dtype", [BF16, I8, BOOL], ids=name_of)
def test_one_index_to_a_row_is_one_kernel(new, dtype):
    def fn(base, columns, values):
        rows = torch.arange(len(base), device=base.device)
        base = base.scatter_add(1, columns[:, :1], values).scatter(1, columns[:, 1:2], values)
        return base.index_put((rows, columns[:, 2] - 9), values[:, 1], accumulate=True)

    base, values = (new.integers(0, 2, 7, 9, dtype=dtype) for _ in range(2))
    check(fn, base, new.integers(0, 9, 7, 3), values, exact=True, launches=1)


@pytest.mark.emulator
@pytest.mark.parametrize(("write", "index"), [(torch.scatter, 4), (torch.scatter_add, -1)])
def test_the_one_index_of_a_row_is_checked(new, write, index):
    with pytest.raises(IndexError):
        warpweld.jit(write)(new.normal(2, 4), 1, new.of([[1], [index]], I64), new.normal(2, 1))


def _smoothed(x, target):
    log_shares = x.log_softmax(-1)
    return 0.9 * log_shares.gather(-1, target[:, None])[:, 0] + 0.1 * log_shares.mean(-1)


CROSS_ENTROPIES = {
    "gather": lambda x, target: x.log_softmax(-1).gather(-1, target[:, None]),
    "logsumexp": lambda x, target: x.logsumexp(-1) - x.take_along_dim(target[:, None], -1)[:, 0],
    "indexed": lambda x, target: x.log_softmax(-1)[torch.arange(len(x), device=x.device), target],
    "smoothed": _smoothed,
    "label_smoothing": lambda x, target: F.cross_entropy(x, target, label_smoothing=0.1, ignore_index=3),
}


@pytest.mark.parametrize("fn", CROSS_ENTROPIES.values(), ids=CROSS_ENTROPIES)
def test_the_gradient_of_cross_entropy_is_one_elementwise_pass_however_it_is_written(new, fn):
    x, target = new.normal(5, 300), new.of([0, 3, 299, 7, 7], I64)
    check(fn, x, target, backward=True)
    backward = [kernel for kernel in kernels_of(fn, x, target, backward=True) if kernel.backward]
    assert {kernel.scheduler for kernel in backward} == {"pointwise"}
    assert sum(kernel.bytes_moved for kernel in backward) < 2.1 * x.nbytes


def test_the_gradient_of_two_choices_from_one_row(new):
    def fn(x, first, second):
        log_shares = x.log_softmax(0)
        return log_shares.gather(0, first) - 2 * log_shares.gather(0, second)

    check(fn, new.normal(3, 20), new.integers(0, 3, 1, 20), new.integers(0, 3, 1, 20), backward=True)


def test_duplicate_scatter_indices(new):
    """Updates to the same element are lost, or idle threads add updates of their own."""

    def fn(base, index, updates):
        spread = index[:, None].expand_as(updates)
        return (
            base.index_add(0, index, updates + 1),
            base.scatter_add(0, spread, updates.cos()),
            base.index_put((index,), updates, accumulate=True),
            base.long().index_add(0, index, torch.ones_like(spread)),
        )

    def arguments(bins, count, width):
        return new.normal(bins, width), new.integers(0, bins, count), new.normal(count, width) + 1

    check_calls(fn, [arguments(11, 700, 5), arguments(1, 37, 1), arguments(90, 50, 33)])


def test_the_gradient_of_a_filling_value_counts_each_position_once(new):
    arguments = new.normal(4, 5), new.of([0, 2, 2, 4], I64), new.normal()
    check(lambda x, index, value: x.index_fill(1, index, value), *arguments, backward=True)
