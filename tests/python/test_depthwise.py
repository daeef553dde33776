"""Generated depthwise convolutions, and the plan that keeps what their windows share."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import random_stencils
import warpweld
from benchmarks.depthwise import causal_conv, same_size
from harness import BF16, check, check_every_plan, compile
from warpweld._testing import overrides

GENERATED = {"matmul": "generated"}
thorough = pytest.mark.thorough


def check_generated(fn, *args, **settings):
    assert not warpweld.explain(fn, *args, backward=True, options=GENERATED).library_calls
    check(fn, *args, compiled=compile(fn, **GENERATED), backward=True, **settings)


def test_a_causal_convolution_of_tokens_is_one_kernel_with_its_gate(new):
    def fn(x, w, b, gate):
        return gate * causal_conv(x * 2, w, b)

    args = new.normal(2, 21, 16), new.normal(16, 1, 4), new.normal(16), new.normal(2, 21, 16)
    report = warpweld.explain(fn, *args)
    assert len(report.kernels) == 1 and not report.library_calls
    check(fn, *args, backward=True)


@pytest.mark.host
def test_only_short_filters_along_sequences_are_generated_by_default():
    x, b = torch.empty(2, 8, 16), torch.empty(8)

    def calls(fn, x, *taps, **options):
        return len(warpweld.explain(fn, x, torch.empty(8, 1, *taps), b, options=options).library_calls)

    assert calls(causal_conv, x.mT, 4, matmul="library") == calls(causal_conv, x.mT, 9) == 1
    assert calls(same_size, x.view(2, 8, 4, 4), 3, 3) == 1


@pytest.mark.parametrize("width", [8, 7])
def test_a_thread_takes_several_windows_whether_or_not_they_divide_a_row(new, width):
    args = new.channels_last(2, 8, width, width), new.normal(8, 1, 3, 3), new.normal(8)
    assert "4 windows at once" in warpweld.explain(same_size, *args, options=GENERATED).kernels[-1].plans[1]
    with overrides(plan=1):
        check(same_size, *args, compiled=compile(same_size, **GENERATED), backward=width == 7, tolerance=1e-4)


def test_shifts_written_by_hand_are_a_stencil_too(new):
    def fn(x, w):
        return sum(x[:, k : k + 10] * w[k] for k in range(4))

    kernels = check_every_plan(fn, new.whole(2, 13, 8), new.whole(4, 8), exact=True)
    assert "4 windows at once" in kernels[0].plans[1]


@thorough
def test_several_windows_at_once_under_a_reduction(new):
    def fn(x, w, b):
        return same_size(x, w, b), F.layer_norm(same_size(x, w[:, :, :3, :3], b).movedim(1, -1), (16,))

    args = new.channels_last(2, 16, 6, 7), new.normal(16, 1, 7, 7), new.normal(16)
    kernels = warpweld.explain(fn, *args, options=GENERATED).kernels
    assert sum("windows at once" in str(kernel.plans) for kernel in kernels) == 2
    with overrides(plan=1):
        check(fn, *args, compiled=compile(fn, **GENERATED), tolerance=1e-4)


@pytest.mark.host
def test_a_large_stencil_loads_each_shared_vector_once():
    x = torch.empty(32, 56, 56, 96, dtype=BF16).movedim(-1, 1)
    w, b = torch.empty(96, 1, 3, 3, dtype=BF16), torch.empty(96, dtype=BF16)
    kernel = warpweld.explain(same_size, x, w, b, options=GENERATED).kernels[-1]
    assert kernel.ptx.count("ld.global") == 3 * 6 + 9 + 1 and not kernel.spill_bytes


@pytest.mark.parametrize(
    ("taps", "stride", "padding", "dilation"),
    [
        ((5, 4), (2, 3), (2, 0), (1, 1)),
        ((3,), (2,), (5,), (3,)),
        pytest.param((2, 3, 3), (1, 2, 1), (0, 1, 1), (2, 1, 1), marks=thorough),
    ],
    ids=str,
)
def test_strides_dilation_and_several_filters_for_a_channel(new, taps, stride, padding, dilation):
    def fn(x, w):
        return torch.convolution(x, w, None, stride, padding, dilation, False, [0] * len(taps), 3)

    check_generated(fn, new.normal(2, 3, *(9, 8, 5)[: len(taps)]), new.normal(6, 1, *taps), tolerance=1e-4)


@pytest.mark.parametrize(
    "seed", [seed if seed < 3 else pytest.param(seed, marks=thorough) for seed in range(30)]
)
def test_random_stencils(device, seed):
    _, failures = random_stencils.run(str(seed), SimpleNamespace(device=device, dynamic=False))
    assert not failures, failures[0]
