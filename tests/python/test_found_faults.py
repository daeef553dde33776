"""Faults that the searches of hunt.py, or a reading of the code, have found here."""

import pytest
import torch
import torch.nn.functional as F

import warpweld
from harness import (
    BF16,
    F64,
    I32,
    I64,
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

MASKED_LOOKUPS = {
    "padded": lambda table, i: F.pad(table[i - 1000, 0], (3, 3)),
    "joined": lambda table, i: torch.cat([table[i - 1000], table]).amax(0),
    "counted": lambda table, i: F.pad(table[torch.arange(5, device=i.device) * 2], (0, 0, 40, 40)),
}


@pytest.mark.parametrize("fn", MASKED_LOOKUPS.values(), ids=MASKED_LOOKUPS)
def test_a_lookup_reads_nothing_where_its_result_is_not_used(new, fn):
    check(fn, new.normal(9, 8), new.integers(1000, 1009, 13), exact=True)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_changing_float_that_one_operator_needs_as_a_constant_is_not_stale(new, dynamic):
    def fn(x, limit):
        return (x * limit).clamp(max=limit)

    check_calls(fn, [(new.normal(40) * 3, limit) for limit in (0.5, 0.25, 0.125, 0.75)], dynamic=dynamic)


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", [I32, I64], ids=name_of)
def test_an_integer_division_keeps_the_mask_of_its_divisor(new, dtype):
    """Only the optimiser that NVRTC has for sm_100 and later dropped it."""

    def fn(a, b):
        a, b = a[::2], b[::2]
        return torch.cat([a % b, a]), a.div(b, rounding_mode="trunc").sum()

    with overrides(device="sm_120"):
        check(fn, new.integers(-99, 99, 13, dtype=dtype), new.integers(1, 9, 13, dtype=dtype))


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


def test_a_quotient_that_cancels_under_a_root_is_exact(new):
    def fn(x, bound):
        return (1 - x.float() / bound.float()).sqrt().to(BF16)

    x = new.normal(5000, dtype=BF16)
    check(fn, x, x.clone(), exact=True)
    # The emulator's approximate division is exact, so there only the source can tell.
    assert "fast_div" not in kernels_of(fn, x, x.clone())[0].source


def test_an_absolute_offset_in_an_argument_that_has_moved(new):
    calls = [(new.normal(30, offset=offset),) for offset in (2, 4)]
    check_calls(lambda x: x.as_strided((3, 3), (2, 1), 5) * 2, calls, fallbacks=None, exact=True)


def test_evenly_spaced_numbers_between_fractions(new):
    def fn(x):
        return tuple(x + torch.linspace(4.3, 0, 50, dtype=dtype, device=x.device) for dtype in (I32, None))

    check(fn, new.normal(50), fallbacks=1)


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


@pytest.mark.parametrize(("size", "step"), [(2, 3), (5, 2), (40, 1)])
def test_the_gradient_of_windows(new, size, step):
    check(lambda x: x.unfold(1, size, step) * 2, new.normal(3, 50, 4), backward=True)


def test_the_gradient_of_a_filling_value_counts_each_position_once(new):
    arguments = new.normal(4, 5), new.of([0, 2, 2, 4], I64), new.normal()
    check(lambda x, index, value: x.index_fill(1, index, value), *arguments, backward=True)


def test_rows_that_are_copied_ahead_need_all_be_aligned(new):
    """With one block, only its first row was looked at."""

    def fn(x):
        return (x - x.amax((1, 2), keepdim=True)).sum(0)

    kernels = check_every_plan(fn, new.whole(32, 4, 13, dtype=F64).transpose(0, 1), exact=True)
    assert kernels[0].scheduler == "inner_outer_persistent"


def test_a_load_that_is_whole_vectors_at_the_start_of_a_row_alone(new):
    def fn(x):
        y = F.pad(x[:, :8001], (0, 999), "reflect")
        return y.amax(1, keepdim=True) - y

    check_every_plan(fn, new.whole(8, 8004), exact=True)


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


def test_rows_so_few_that_one_line_of_threads_folds_all_their_columns(new):
    def fn(x):
        shifted = x + x.amax((2, 3), keepdim=True)
        return shifted.sum((0, 1)) + 1, shifted.amax((0, 1)).t().contiguous() + 1

    check(fn, new.whole(2, 2, 33, 40), exact=True)


@pytest.mark.host
def test_rows_that_share_a_block_form_no_cluster():
    (kernel,) = warpweld.explain(lambda x: x.softmax(1), torch.empty(5235, 561, device="meta")).kernels
    assert not any("cluster" in plan for plan in kernel.plans)


def test_a_load_may_cover_the_columns_that_its_kernel_writes(new):
    def fn(written, read):
        written.copy_(read * 2)
        return read.sum(1)

    base = new.whole(100, 6, dtype=F64)
    check(fn, base[:, 3:], base[:, :3], exact=True)


@pytest.mark.emulator
def test_attention_in_float64_trains_on_a_cpu(new):
    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, mask).transpose(1, 2).view(2, 3, 32)

    keys = [new.normal(2, 4, 6, 8, dtype=F64) for _ in range(2)]
    mask = new.of([[1, 0, 1, 1, 0, 1], [0] * 6, [1] * 6], torch.bool)
    check(fn, new.normal(2, 3, 4, 8, dtype=F64), *keys, mask, backward=True)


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


def test_a_returned_view_of_a_dynamic_argument_that_is_updated_at_an_offset(new):
    def fn(x):
        view = x.t().flatten(0, 0).t().reshape(x.shape)
        x[:, 8:].neg_()
        return view, x.sum(1)

    check(fn, new.whole(9, 12), dynamic=True, exact=True)
    calls = [(new.whole(9, 12, offset=2),), (new.whole(11, 14, offset=5),)]
    check_calls(fn, calls, dynamic=True, exact=True, launches=None, fallbacks=None)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hook_may_hand_back_saved_tensors_in_another_layout(new, dynamic):
    def fn(a, b, c, d):
        return (a * b * c * d).sin()

    def gradients(run, arguments):
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda saved: saved):
            result = run(*arguments)
        return torch.autograd.grad(result.sum(), arguments)

    views = (
        new.normal(5, 4).t(),
        new.normal(4, 20)[:, 3:13:2],
        new.normal(5).expand(4, 5),
        new.normal(8).unfold(0, 5, 1),
    )
    arguments = [each.requires_grad_() for each in views]
    with counted():
        for got, want in zip(
            gradients(compile(fn, dynamic), arguments), gradients(fn, arguments), strict=True
        ):
            assert_same(got, want, strides=False)


def test_the_gradient_of_running_products_takes_a_few_scans_with_or_without_zeros(new):
    def rows(length):
        x = 1 + new.normal(5, length) / 8
        x[1, 0] = x[2, -1] = x[3, 4] = x[3, 9] = x[4, 5] = x[4, 6] = 0
        return x

    check_calls(lambda x: x.cumprod(1), [(rows(40),), (rows(61),)], dynamic=True, backward=True, launches=10)


def test_an_update_of_a_float64_scalar_on_the_cpu(new):
    def fn(x, total):
        total.add_(2)
        return x + total

    with pytest.warns(warpweld.Notice, match="float64 scalar"):
        check(fn, new.whole(5), torch.tensor(1.0, dtype=F64), launches=0, fallbacks=None)


@pytest.mark.host
@pytest.mark.parametrize("dtype", [torch.int16, I32], ids=name_of)
def test_an_opaque_addition_follows_each_maximum_of_integers(new, dtype):
    """ptxas would fuse two maxima, and lose a minus."""
    (kernel,) = kernels_of(lambda x: (-x).amax(1), new.whole(64, 32, dtype=dtype))
    assert kernel.ptx.count("add.u32") >= kernel.ptx.count("max.s") > 0


def test_short_rows_whose_result_lies_in_shorter_pieces(new):
    def fn(x):
        return (x - x.sum((1, 2), keepdim=True)).flip(2)

    kernels = check_every_plan(fn, new.whole(96, 24, 2), exact=True)
    assert "staged" in kernels[0].plan


def test_dynamic_padding_of_a_norm_may_crop(new):
    def fn(x):
        return F.pad(F.layer_norm(x, x.shape[-1:]), (0, 48 - x.shape[1]))

    check_calls(fn, [(new.normal(5, 40),), (new.normal(5, 56),)], dynamic=True, backward=True)


def test_running_products_along_one_element_pass_their_gradient_on(new):
    x = new.normal(3, 1)
    x[0] = torch.inf
    check(lambda x: (x * 2).cumprod(1), x, backward=True)
