"""Index arithmetic and unrolled code stay small enough to compile quickly, and stay right."""

import time

import pytest
import torch
import torch.fx.experimental._config as shapes
import torch.nn.functional as F

import warpweld
from harness import F16, check, check_calls, kernels_of

MOST_PTX_LINES = 12_000  # NVRTC takes a few seconds over so many.


@pytest.fixture
def within_30_seconds():
    start = time.process_time()
    yield
    assert time.process_time() - start < 30


def on_meta(*shape):
    return torch.empty(shape, device="meta", dtype=F16)


@pytest.mark.thorough
def test_a_group_norm_follows_a_convolution_whose_kernel_has_a_symbolic_size(new, within_30_seconds):
    def fn(x, kernel):
        return F.group_norm(F.conv2d(x, kernel, padding=1), 2)

    args = new.normal(2, 4, 5, 7, dtype=F16), new.normal(4, 4, 3, 3, dtype=F16)
    check(fn, *args, dynamic=True, backward=True, tolerance=5e-2, strides=False)


@pytest.mark.thorough
@shapes.patch(use_duck_shape=False)
def test_a_stride_of_unknown_sign_splits_no_axis_into_negative_extents(new, within_30_seconds):
    """The convolution's result has h - k + 3 rows, which for all that the core knows may be negative."""

    def fn(x, scale, kernel):
        y = F.conv2d(x, kernel, padding=1) * scale
        normed = F.group_norm(y, 2, scale.flatten()).contiguous(memory_format=torch.channels_last)
        return normed * torch.cat(y.chunk(2, 1)[::-1], 1).tanh()

    x, scale = new.normal(1, 4, 3, 3, dtype=F16), new.normal(1, 4, 1, 1, dtype=F16)
    kernel = new.channels_last(4, 4, 3, 3, dtype=F16) * 0.2
    check(fn, x, scale, kernel, dynamic=True, backward=True, tolerance=5e-2, strides=False)


@pytest.mark.thorough
def test_slices_by_a_changing_integer_may_be_shuffled_and_reduced(new):
    def fn(x, n):
        y = x[:, n:, n:]
        return y.transpose(1, 2).reshape(y.shape).flatten(1).flip(1).cumsum(0).sum(1), y.flatten() * 2

    calls = [(new.whole(*shape), n) for shape, n in (((3, 7, 9), 2), ((4, 8, 11), 5))]
    check_calls(fn, calls, dynamic=True, exact=True)


def shuffled(x, step, scale=1):
    for rows, columns in [(6, 35), (10, 21), (14, 15)] * 4:
        x = step(x.reshape(rows * scale, columns * scale).t())
    return x + 1


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda x: x, id="views"),
        pytest.param(lambda x: x.flip(0) + 1, id="arithmetic", marks=pytest.mark.thorough),
    ],
)
def test_a_long_chain_of_reshapes_and_transposes_is_cut(new, step):
    check(lambda x: shuffled(x, step), new.whole(210), exact=True, launches=True)


@pytest.mark.host
def test_such_a_chain_overflows_nothing_in_a_huge_tensor():
    report = warpweld.explain(lambda x: shuffled(x, lambda x: x, 10_000), on_meta(210 * 10**8))
    assert not report.fallbacks
    assert 0 < sum(len(kernel.source) for kernel in report.kernels) < 20_000


def test_a_chain_of_positions_is_cut_too(new):
    check(
        lambda x: x + shuffled(torch.arange(210, device=x.device), lambda x: x), new.whole(15, 14), exact=True
    )


def test_a_long_chain_of_reflections_is_cut(new):
    def fn(x):
        for _ in range(8):
            x = F.pad(x, (1, 2, 2, 1), mode="reflect")
        return x

    x = new.whole(2, 4, 5)
    check(fn, x, exact=True)
    assert sum(len(kernel.source) for kernel in kernels_of(fn, x)) < 20_000


@pytest.mark.host
@pytest.mark.parametrize("counts_padding", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_gradient_of_a_3d_average_pool_is_of_moderate_size(within_30_seconds, counts_padding):
    def gradient(upstream, x):
        window = [3] * 3, [1] * 3, [1] * 3
        return torch.ops.aten.avg_pool3d_backward(
            upstream, x, *window, not counts_padding, counts_padding, None
        )

    (kernel,) = warpweld.explain(gradient, on_meta(1, 1, 20, 20, 15), on_meta(1, 1, 20, 20, 15)).kernels
    assert kernel.ptx.count("\n") < MOST_PTX_LINES


@pytest.mark.parametrize(
    "finish",
    [
        pytest.param(lambda y, x: y, id="pointwise"),
        pytest.param(lambda y, x: y.sum(0), id="columns", marks=pytest.mark.thorough),
        pytest.param(lambda y, x: y.softmax(1), id="rows", marks=pytest.mark.thorough),
        pytest.param(lambda y, x: y.t() + x, id="transpose", marks=pytest.mark.thorough),
        pytest.param(lambda y, x: y.cumsum(1), id="scan", marks=pytest.mark.thorough),
    ],
)
def test_a_loop_over_much_arithmetic_stays_rolled(new, finish):
    def fn(x):
        y = x
        for _ in range(48):
            y = y.erf().sinh()
        return finish(y, x)

    x = new.normal(72, 72).abs()
    check(fn, x, tolerance=1e-3)
    largest = max(kernels_of(fn, x), key=lambda kernel: len(kernel.ptx))
    assert "#pragma unroll 1" in largest.source
    assert largest.ptx.count("\n") < MOST_PTX_LINES
