"""Every scheduler and every plan of it gives eager's answer, on every kind of device."""

import pytest
import torch
import torch.nn.functional as F

import samples
import warpweld
from harness import (
    ARCHITECTURES,
    BF16,
    F16,
    F64,
    I32,
    check,
    check_calls,
    check_every_plan,
    kernels_of,
    name_of,
)
from samples import SAMPLES
from warpweld._testing import overrides

# One or two for each skeleton. The others meet the further devices only in a thorough run.
TYPICAL = {
    "pointwise-odd_rows",
    "transpose-odd",
    "reduction-odd_rows",
    "reduction-short_rows",
    "reduction-odd_columns",
    "inner_persistent-short_odd",
    "inner_persistent-long",
    "outer_persistent-tall",
    "inner_outer_persistent-by_hand",
    "scan-one_row",
    "scan-columns",
    "sort-best_of_long_rows",
}
typical_samples = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in TYPICAL else pytest.mark.thorough) for name in SAMPLES]
)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_plan(new, name):
    sample = SAMPLES[name]
    kernels = check_every_plan(sample.fn, *sample.inputs(new), **sample.settings)
    assert sample.scheduler in {kernel.scheduler for kernel in kernels}, [k.refusals for k in kernels]


@typical_samples
def test_every_plan_for_an_h100(new, name):
    sample = SAMPLES[name]
    check_every_plan(sample.fn, *sample.inputs(new), target="sm_90", **sample.settings)


@pytest.mark.emulator
@typical_samples
def test_every_plan_for_an_a100(new, name):
    sample = SAMPLES[name]
    check_every_plan(sample.fn, *sample.inputs(new), target="sm_80", **sample.settings)


@typical_samples
def test_wide_offsets(new, name):
    sample = SAMPLES[name]
    with overrides(device="tiny", wide_offsets=True):
        check(sample.fn, *sample.inputs(new), **sample.settings)


@typical_samples
def test_symbolic_sizes(new, name):
    sample = SAMPLES[name]
    with overrides(device="tiny"):
        check(sample.fn, *sample.inputs(new), dynamic=True, **sample.settings)


@pytest.mark.host
@pytest.mark.parametrize("arch", [arch for arch in ARCHITECTURES if arch not in ("sm_80", "sm_90")])
@typical_samples
def test_kernels_assemble(new, name, arch):
    sample = SAMPLES[name]
    kernels = kernels_of(sample.fn, *sample.inputs(new), backward="backward" in sample.settings, arch=arch)
    assert kernels
    assert all(f".target {arch}" in kernel.ptx and kernel.registers > 0 for kernel in kernels)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 2 + x[0],
        lambda x: (x + 1).t().contiguous(),
        samples.row_sums,
        samples.column_sums,
        samples.softmax,
        samples.softmax_columns,
        lambda x: (x - x.amax(1, keepdim=True), samples.column_sums(x)),
        lambda x: x.float().cumsum(1),
        lambda x: x.float().cumsum(0),
    ],
    ids=["pointwise", "transpose", "rows", "columns", "inner", "outer", "inner_outer", "scan", "outer_scan"],
)
def test_one_dynamic_program_serves_other_sizes_and_offsets(new, fn):
    """Neighbouring sizes tempt the program to reuse a kernel whose assumptions no longer hold."""
    calls = [
        (40, 256, 0),
        (48, 248, 0),
        (41, 256, 0),
        (40, 255, 0),
        (39, 257, 0),
        (40, 256, 3),
        (40, 256, 4),
        (2, 3, 0),
        (600, 24, 0),
        (3, 5000, 0),
    ]
    with overrides(device="tiny"):
        check_calls(fn, [(new.whole(m, n, dtype=F16, offset=k),) for m, n, k in calls], dynamic=True)


@pytest.mark.parametrize("shape", [(2, 150001), (40001, 8)], ids=name_of)
def test_axes_too_long_for_the_chip(new, shape):
    axis = shape.index(max(shape))

    def fn(x):
        x = x.float()
        variance, mean = torch.var_mean(x, axis, keepdim=True)
        return x.softmax(axis), (x - mean) * variance.rsqrt()

    with overrides(device="tiny"):
        check(fn, new.normal(*shape, dtype=BF16), tolerance=2e-4)


@pytest.mark.parametrize("classes", [10, 1000, 20011])
def test_cross_entropy(new, classes):
    labels = new.integers(0, classes, 6)
    labels[2] = -100
    check_every_plan(
        lambda x, labels: F.cross_entropy(x, labels), new.normal(6, classes), labels, backward=True
    )


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.cummax(1), lambda x: (x > 0).flip(1).cumsum(1).flip(1), lambda x: x.cumsum_(1)],
    ids=["with_positions", "reversed", "in_place"],
)
def test_a_few_long_rows_are_scanned_in_one_kernel(new, fn):
    calls = [(new.whole(5, length),) for length in (40961, 40000)]
    with overrides(device="tiny"):
        (kernel,) = kernels_of(fn, *calls[0])
        assert "cooperative turns" in kernel.plan
        check_calls(fn, calls, dynamic=True, exact=True)


def normed(x):
    return F.layer_norm(x, x.shape[-1:])


def partly_rotated(x, y):
    q = F.rms_norm(x, x.shape[-1:])
    return torch.cat((samples.rope(q[:, :32], 0.5, 2.0), q[:, 32:]), -1)


AROUND_A_NORM = {
    "partial_rotary": partly_rotated,
    "glu": lambda x, y: F.glu(normed(x)),
    "slice": lambda x, y: normed(x)[:, 13:] * y[:, 13:],
    "concatenation": lambda x, y: torch.cat((y[:, :40] * 2, normed(x)), -1),
    "softmax_with_a_sink": lambda x, y: torch.cat((x, y[:, :1]), -1).softmax(-1)[:, :-1].contiguous(),
}


@pytest.mark.parametrize("fn", AROUND_A_NORM.values(), ids=AROUND_A_NORM)
def test_slices_and_concatenations_stay_in_the_kernel_of_a_norm(new, fn):
    check(fn, new.normal(9, 128), new.normal(9, 128), launches=1)


def test_a_norm_and_a_rotary_embedding_are_one_kernel_in_training_too(new):
    def fn(x, weight):
        return samples.rope(F.rms_norm(x, (128,), weight), 0.5, 2.0)

    kernels = kernels_of(fn, new.normal(9, 128, dtype=BF16), new.normal(128, dtype=BF16), backward=True)
    assert [kernel.scheduler for kernel in kernels if not kernel.backward] == ["inner_persistent"]


def test_a_loss_over_all_rows_reads_them_once(new):
    def fn(x, y):
        return F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean")

    x, y = new.normal(9, 256), new.normal(9, 256)
    assert sum(kernel.bytes_moved for kernel in kernels_of(fn, x, y)) < 1.1 * (x.nbytes + y.nbytes)
    check(fn, x, y)


@pytest.mark.parametrize("reduce", [torch.sum, torch.prod, torch.amax], ids=["sum", "prod", "amax"])
def test_distances_between_all_pairs_of_points_are_never_stored(new, reduce):
    def nearest(a, b):
        return reduce((a[:, None] - b).abs(), -1).min(1)

    a, b = new.whole(40, 3), new.whole(300, 3)
    assert sum(kernel.bytes_moved for kernel in kernels_of(nearest, a, b)) < 2 * (a.nbytes + b.nbytes)
    check(nearest, a, b, exact=True, launches=1)


def test_a_scan_follows_its_axis_through_a_permuted_layout(new):
    check(lambda x: x.t().reshape(-1).cumsum(0), new.whole(6, 70), exact=True)
    check(lambda x: x.flatten(1).cumsum(1), new.whole(2, 5, 5, 6).movedim(-1, 1), exact=True)


def test_pieces_of_one_transposed_tensor_each_get_their_elements(new):
    check(lambda x: torch.cat([x.t()[:20] * 2, x.t()[20:] * 3]).contiguous(), new.normal(64, 48), exact=True)
    check(
        lambda x, y: y + x.t() + F.pad(x.t()[:, :20], (0, 44)),
        new.normal(64, 48),
        new.normal(48, 64),
        exact=True,
    )


def test_column_sums_see_an_input_before_it_is_overwritten(new):
    check(lambda x: ((x * x.sum(1, keepdim=True)).sum(0), x.add_(1)), new.whole(40, 67), exact=True)


def test_a_transposed_result_sees_an_input_before_it_is_overwritten(new):
    check_every_plan(lambda x: ((x - x.amax(0)).t().contiguous(), x.add_(1)), new.whole(2048, 32), exact=True)


def test_more_column_sums_than_one_kernel_holds(new):
    check(lambda x: [x.sum(1)] + [(x + i).sum(0) for i in range(7)], new.whole(40, 16).double(), exact=True)


def test_rows_and_columns_of_so_few_rows_that_one_block_has_all(new):
    check(lambda x: (x.sum(1), x.sum(0)), new.whole(2, 2048), exact=True)


def test_the_logistic_function_reaches_subnormal_numbers(new):
    check(lambda x: x.sigmoid().log(), new.of([-88.0, -87.5, -80.0, 1.0], torch.bfloat16))


def test_comparing_a_clamped_integer_with_its_bound(new):
    check(lambda x: (c := x.clamp(0, 8), c == 8), new.integers(-4, 20, 1023, dtype=torch.int32), exact=True)
    x, w, b = (new.normal(*shape) for shape in ((64, 1023), (1023,), (1023,)))
    check(lambda x, w, b: F.layer_norm(x.bfloat16(), (1023,), w.bfloat16(), b.bfloat16()), x, w, b)


@pytest.mark.parametrize("dynamic", [False, True])
def test_offsets_whose_terms_exceed_32_bits_and_cancel(new, dynamic):
    check(
        lambda x: x.t().reshape(x.shape).t().reshape(x.shape).sum(0),
        new.whole(17, 1030),
        exact=True,
        dynamic=dynamic,
    )
    check(lambda x: x.t().reshape(-1)[1:] + 1, new.whole(3, 50001), exact=True, dynamic=dynamic)


def test_a_norm_that_does_not_fit_reads_back_what_it_has_stored(new):
    def fn(a, b, mask, x):
        gradient = torch.where(mask > 0, a + b, 0)
        return gradient, gradient - x * (gradient * x).float().mean(0).to(BF16)

    args = [new.whole(4000, 64, dtype=BF16) for _ in range(4)]
    with overrides(device="tiny"):
        check(fn, *args)
        _, second = warpweld.explain(fn, *args).kernels
    assert second.plan == "two passes" and second.source.count("const bf16*") <= 3


@pytest.mark.host
def test_a_large_norm_that_spills_still_uses_the_whole_gpu():
    shape = (128, 256, 56, 56)

    def fn(x, y, weight, bias):
        a, b = (
            torch.nn.functional.batch_norm(each, None, None, weight, bias, training=True) for each in (x, y)
        )
        return (a + b).relu()

    x = torch.empty(shape, dtype=BF16, device="meta", memory_format=torch.channels_last)
    weight = torch.empty(shape[1], dtype=BF16, device="meta")
    report = warpweld.explain(fn, x, x.clone(), weight, weight.clone(), backward=True)
    assert all(kernel.blocks >= 100 for kernel in report.kernels if kernel.bytes_moved > x.nbytes)


def test_cumsum_across_blocks(new):
    """A scan with a fused producer loses its carry between blocks or counts in too narrow a type."""

    def fn(x, bias):
        return (x + bias).cumsum(1), (x > 0).cumsum(1), x.cumsum(2)

    shapes = ((2, 259, 24), (1, 20011, 1), (3, 2, 1100))
    check_calls(fn, [(new.normal(*shape), new.normal(shape[2])) for shape in shapes])


def test_stacked_norms_backward(new):
    """Row and column reductions fused in a norm's backward leave part of a gradient unwritten."""

    def fn(x, table):
        weight, bias, gain, shift = table.unbind(0)
        hidden = x + F.layer_norm(x, x.shape[-1:], weight, bias)
        return F.rms_norm(hidden, x.shape[-1:], gain, 1e-6) + shift

    check_calls(
        fn,
        [(new.normal(*s), new.normal(4, s[-1])) for s in ((3, 67, 96), (1, 5, 1030), (1, 1, 33))],
        backward=True,
    )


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


def test_rows_so_few_that_one_line_of_threads_folds_all_their_columns(new):
    def fn(x):
        shifted = x + x.amax((2, 3), keepdim=True)
        return shifted.sum((0, 1)) + 1, shifted.amax((0, 1)).t().contiguous() + 1

    check(fn, new.whole(2, 2, 33, 40), exact=True)


@pytest.mark.host
def test_rows_that_share_a_block_form_no_cluster():
    (kernel,) = warpweld.explain(lambda x: x.softmax(1), torch.empty(5235, 561, device="meta")).kernels
    assert not any("cluster" in plan for plan in kernel.plans)


def test_short_rows_whose_result_lies_in_shorter_pieces(new):
    def fn(x):
        return (x - x.sum((1, 2), keepdim=True)).flip(2)

    kernels = check_every_plan(fn, new.whole(96, 24, 2), exact=True)
    assert "staged" in kernels[0].plan


@pytest.mark.host
@pytest.mark.parametrize("dtype", [torch.int16, I32], ids=name_of)
def test_an_opaque_addition_follows_each_maximum_of_integers(new, dtype):
    """ptxas would fuse two maxima, and lose a minus."""
    (kernel,) = kernels_of(lambda x: (-x).amax(1), new.whole(64, 32, dtype=dtype))
    assert kernel.ptx.count("add.u32") >= kernel.ptx.count("max.s") > 0


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=pytest.mark.thorough)], ids=name_of)
def test_a_row_that_is_rounded_often_is_computed_in_pairs_with_eagers_bits(new, dtype):
    def fn(x, weight, cos, sin):
        scaled = weight * (x / x.abs().amax(-1, keepdim=True))
        heads = scaled.unflatten(-1, (-1, 32))
        low, high = heads.chunk(2, -1)
        uneven = torch.cat((heads[..., 3:], -heads[..., :3]), -1)
        return heads * cos + torch.cat((-high, low), -1) * sin - uneven * cos

    x, weight = new.normal(9, 256, dtype=dtype), new.normal(256, dtype=dtype)
    args = x, weight, new.normal(9, 1, 32, dtype=dtype), new.normal(9, 1, 32, dtype=dtype)
    check(fn, *args, exact=True, launches=1)
    assert "choose_pack" in kernels_of(fn, *args)[0].source


def test_a_sum_of_rows_that_are_looked_up_checks_their_indices_before_it_loads_any(new):
    def fn(table, ids):
        return table[ids].sum(1)

    (kernel, *_) = check_every_plan(fn, new.normal(50, 64), new.integers(-50, 50, 300, 11))
    assert kernel.source.rindex("checked<") < kernel.source.index("load<")
