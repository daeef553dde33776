"""Arguments that overlap, updates in place and returned views give eager's answers."""

import pytest
import torch

import warpweld
from harness import BF16, F16, F32, F64, check, check_calls, compile, name_of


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


def test_shift_rows_in_place(new):
    """A protective copy is fused away, so a kernel reads elements that it has already overwritten."""

    def fn(history, newest):
        history[1:] = history[:-1].clone()
        history[0] = newest
        return history[-1] - newest

    check_calls(fn, [(new.normal(rows, 200), new.normal(200)) for rows in (240, 3)], exact=True)


def test_read_before_update(new):
    """A read of an argument is moved past an in-place update of that argument."""

    def fn(saved, live, step):
        peak = live.amax(0)
        saved[:] = live[:]
        live.sub_(step)
        return peak, live - saved

    check_calls(fn, [(new.normal(37, 50), new.normal(37, 50), new.normal(50)) for _ in range(2)], exact=True)


def test_overlapping_arguments(new):
    """A write through one argument is not seen through another that shares its memory."""

    def fn(written, read):
        written.neg_()
        return torch.maximum(written, read)

    def windows(first, second, dtype):
        base = new.normal(3000, dtype=dtype)
        return base[first : first + 2000], base[second : second + 2000]

    # Dynamo does not guard on how arguments overlap, so the overlap changes only with the dtype.
    check_calls(
        fn, [windows(0, 701, F32), windows(0, 701, F32), windows(903, 2, F16), windows(0, 0, F64)], exact=True
    )


def test_an_absolute_offset_in_an_argument_that_has_moved(new):
    calls = [(new.normal(30, offset=offset),) for offset in (2, 4)]
    check_calls(lambda x: x.as_strided((3, 3), (2, 1), 5) * 2, calls, fallbacks=None, exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_absolute_offset_in_an_argument_that_was_updated(new, dynamic):
    def fn(x):
        x[1:].add_(1)
        x.as_strided((3, 3), (5, 1), 6).mul_(2)
        return x + x.as_strided((1,), (1,), 9)

    calls = [(new.normal(40),), (new.normal(40, offset=3),), (new.normal(80)[::2],)]
    check_calls(fn, calls, dynamic=dynamic, launches=None, fallbacks=None, exact=True)


@pytest.mark.parametrize(("size", "step", "fallbacks"), [(2, 3, True), (4, 4, True), (3, 3, 0)])
def test_a_write_through_windows_leaves_the_other_elements(new, size, step, fallbacks):
    def fn(x):
        y = x + 1
        y.unfold(0, size, step).mul_(2)
        return y

    check(fn, new.normal(30, 2), launches=None, fallbacks=fallbacks, exact=True)


@pytest.mark.parametrize("route", [compile, warpweld.jit], ids=["compile", "jit"])
@pytest.mark.parametrize("shape", [(12,), (3, 4)], ids=name_of)
def test_a_returned_view_of_overlapping_arguments(new, route, shape):
    def fn(a, b):
        b.neg_()
        return b[..., 1:3], a + 1

    base = new.normal(15)
    check(
        fn,
        base[:12].view(shape),
        base[3:].view(shape),
        compiled=route(fn),
        exact=True,
        launches=None,
        fallbacks=None,
    )


@pytest.mark.parametrize("writes_both", [False, True])
def test_a_returned_view_of_an_argument_beside_others_that_overlap(new, writes_both):
    def fn(a, b, c):
        c.neg_()
        if writes_both:
            b.neg_()
        return c[1:3], a + b

    base = new.normal(15)
    check(fn, base[:12], base[3:], new.normal(9, offset=3), exact=True, launches=None, fallbacks=None)


def test_a_load_may_cover_the_columns_that_its_kernel_writes(new):
    def fn(written, read):
        written.copy_(read * 2)
        return read.sum(1)

    base = new.whole(100, 6, dtype=F64)
    check(fn, base[:, 3:], base[:, :3], exact=True)


def test_a_returned_view_of_a_dynamic_argument_that_is_updated_at_an_offset(new):
    def fn(x):
        view = x.t().flatten(0, 0).t().reshape(x.shape)
        x[:, 8:].neg_()
        return view, x.sum(1)

    check(fn, new.whole(9, 12), dynamic=True, exact=True)
    calls = [(new.whole(9, 12, offset=2),), (new.whole(11, 14, offset=5),)]
    check_calls(fn, calls, dynamic=True, exact=True, launches=None, fallbacks=None)


def test_an_update_of_a_float64_scalar_on_the_cpu(new):
    def fn(x, total):
        total.add_(2)
        return x + total

    with pytest.warns(warpweld.Notice, match="float64 scalar"):
        check(fn, new.whole(5), torch.tensor(1.0, dtype=F64), launches=0, fallbacks=None)
