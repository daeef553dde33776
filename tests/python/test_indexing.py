"""Lookups, reshapes, slices and concatenations read the right elements."""

import pytest
import torch
import torch.nn.functional as F

from harness import F16, I64, assert_same, check, check_calls, compile


def test_reshape_after_permute(new):
    """Index arithmetic is simplified wrongly across reshapes whose factors do not line up."""

    def fn(x):
        regrouped = x.permute(2, 0, 1).reshape(15, 28).t().reshape(35, 12)
        repeated = x[:, :, None].expand(6, 10, 3, 7).reshape(60, 7, 3).transpose(0, 1).reshape(-1, 4)
        return regrouped + 1, regrouped.amax(1), repeated - 1

    check_calls(fn, [(new.normal(6, 10, 7),), (new.normal(7, 10, 6).permute(2, 1, 0),)], exact=True)


def test_argmax_of_permuted(new):
    """An index reduction reports a position in memory instead of a position in the tensor."""

    def fn(x, y):
        z = x + y
        return z.argmax(), z.transpose(0, 2).argmin(), *z.max(1)

    orders = ((2, 0, 1), (1, 0, 2), (0, 1, 2))
    check_calls(
        fn, [(new.normal(12, 12, 12).permute(order), new.normal(12, 1, 12)) for order in orders], exact=True
    )


def test_cat_of_uneven_pieces(new):
    """Concatenation mishandles an empty piece, mixed dtypes or a boundary inside a vector."""

    def fn(past, a, b):
        joined = torch.cat((past, a, b.exp(), a[:, :0]), -2)
        return joined, F.pad(joined + 1, (1, 2)), joined.sum(1)

    pasts = (new.normal(0), new.normal(2, 1, 13), new.normal(2, 9, 13))
    check_calls(fn, [(past, new.normal(2, 3, 13, dtype=F16), new.normal(2, 5, 13)) for past in pasts])


def test_assignment_to_stepped_slice(new):
    """Writing to a slice with a step, or its gradient, touches the wrong elements."""

    def fn(x, patch):
        y = x.sin()
        y[:, 2:-3:3] = patch
        return y.sum(1), y[1::2, -9::4] * 2

    check_calls(fn, [(new.normal(7, width), new.normal(7, 6)) for width in (23, 21)], backward=True)


def test_negative_indices(new):
    """A negative entry of an index tensor is not counted from the end of its axis."""

    def fn(table, rows, columns):
        marked = table.index_put((rows,), table.new_full((), 5.0))
        return table[rows] + 1, table[:, columns] + 1, table[rows, columns], marked

    def arguments(rows, dtype):
        indices = new.of([-1, -rows, 2, -3], dtype), new.of([-21, 20, -1, 0], dtype)
        return new.normal(rows, 21), *indices

    check_calls(
        fn, [arguments(10, torch.int64), arguments(33, torch.int64), arguments(33, torch.int32)], exact=True
    )


@pytest.mark.emulator  # On a GPU the assertion ends the process's use of it: see test_interface.py.
def test_index_out_of_range(new):
    """An index past the end of its axis reads other memory and no error is reported."""

    def fn(table, rows):
        return table[rows] + 1

    table, fast = new.normal(16, 8)[:10], compile(fn)
    check_calls(fn, [(table, new.of([0, 9, 3], torch.int64))], compiled=fast, exact=True)
    with pytest.raises(IndexError):
        fast(table, new.of([0, 10, 3], torch.int64))


MASKED_LOOKUPS = {
    "padded": lambda table, i: F.pad(table[i - 1000, 0], (3, 3)),
    "joined": lambda table, i: torch.cat([table[i - 1000], table]).amax(0),
    "counted": lambda table, i: F.pad(table[torch.arange(5, device=i.device) * 2], (0, 0, 40, 40)),
}


@pytest.mark.parametrize("fn", MASKED_LOOKUPS.values(), ids=MASKED_LOOKUPS)
def test_a_lookup_reads_nothing_where_its_result_is_not_used(new, fn):
    check(fn, new.normal(9, 8), new.integers(1000, 1009, 13), exact=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_of_a_value_that_is_never_stored_count_beyond_32_bits(new, dynamic):
    def fn(a, b, places):
        table = (a[:, None] * b).flatten()
        return table[places], table[:: 90_017 * 50] + 0, F.pad(a, (2**32, 0))[:: 2**20] + 0

    a, b = new.normal(70_001), new.normal(90_013)
    places = new.of([5, 2**31 + 7, 2**32 + 9, a.numel() * b.numel() - 1], I64)
    steps = torch.arange(0, a.numel() * b.numel(), 90_017 * 50, device=a.device)
    wanted = *(a[at // len(b)] * b[at % len(b)] for at in (places, steps)), F.pad(a[:1], (4096, 0))
    for got, want in zip(compile(fn, dynamic)(a, b, places), wanted, strict=True):
        assert_same(got, want, exact=True)


@pytest.mark.parametrize(("size", "step"), [(2, 3), (5, 2), (40, 1)])
def test_the_gradient_of_windows(new, size, step):
    check(lambda x: x.unfold(1, size, step) * 2, new.normal(3, 50, 4), backward=True)
