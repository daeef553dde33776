"""Convolutions as GEMMs, or by PyTorch's library. The layouts and the bias that kernels take over must not show."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import random_windows
import warpweld
from harness import F16, F32, check, check_calls, compile
from judging import without_dynamo
from test_matmul import check_generated, meta, small


@pytest.mark.parametrize("matmul", ["auto", pytest.param("generated", marks=pytest.mark.thorough)])
def test_a_depthwise_convolution_may_have_any_width_and_a_transposed_input(new, matmul):
    def fn(tokens, taps, bias):
        x, channels = tokens.transpose(1, 2), tokens.shape[2]
        causal = F.conv1d(x, taps[:channels], bias[:channels], padding=3, groups=channels)[..., : x.shape[2]]
        doubled = F.conv2d(x[:, :, None], taps[:, :, None], bias, 2, (0, 3), (1, 2), channels)
        return F.silu(causal).transpose(1, 2).contiguous(), doubled.contiguous()

    def arguments(length, channels):
        shapes = (2, length, channels), (2 * channels, 1, 4), (2 * channels,)
        return tuple(new.normal(*shape, dtype=F16) for shape in shapes)

    calls, compiled = [arguments(19, 6), arguments(3, 9)], compile(fn, dynamic=True, matmul=matmul)
    check_calls(fn, calls, compiled=compiled, backward=True, tolerance=2e-2)


def test_results_and_gradients_keep_eagers_strides(new):
    def fn(x, weight, bias):
        y = F.conv2d(x * 2, weight, bias, stride=2, padding=1)
        return y, y.as_strided((y.numel() // 2,), (2,)).tanh()

    def arguments(channels, filters, side, layout=torch.contiguous_format):
        shapes = (2, channels, side, side), (filters, channels, 3, 3), (filters,)
        x, weight, bias = (new.normal(*shape, dtype=F16) for shape in shapes)
        return x, weight.contiguous(memory_format=layout), bias

    calls = [
        arguments(3, 5, 8),
        arguments(1, 4, 6),
        arguments(4, 6, 2),
        arguments(4, 6, 7, torch.channels_last),
    ]
    check_calls(fn, calls, dynamic=False, backward=True, tolerance=2e-2)


def test_a_convolution_of_no_channels_ignores_its_bias(new):
    check(
        lambda *args: F.conv1d(*args), new.normal(2, 0, 6), new.normal(3, 0, 3), new.normal(3), launches=None
    )


def test_the_bias_of_an_empty_batch_has_a_gradient_of_zero(new):
    args = new.normal(0, 2, 6), new.normal(3, 2, 3), new.normal(3)
    check(lambda *args: F.conv1d(*args), *args, backward=True, launches=None, fallbacks=None)


def calls_of_cudnn(fn, *args, **settings):
    """Whether each got its input channels-last."""
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.convolution.default:
                seen.append(args[0].stride(1) == 1)
            return op(*args, **kwargs or {})

    check(fn, *args, launches=None, **settings)
    compiled = without_dynamo(fn)
    compiled(*args)
    with Watcher():
        compiled(*args)
    return seen


@pytest.mark.parametrize("allows_tf32", [True, False])
def test_float32_is_channels_last_where_cudnn_may_use_tf32(new, allows_tf32):
    def fn(x, dense, pointwise, transposed):
        y = F.conv2d(F.conv2d(x, dense).clamp(-2, 2), pointwise).clamp(-2, 2)
        return (F.conv_transpose2d(y, transposed, stride=2),)

    args = [
        small(new, *shape, dtype=F32) for shape in ((2, 3, 7, 8), (8, 3, 3, 3), (4, 8, 1, 1), (4, 5, 3, 3))
    ]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allows_tf32):
        assert calls_of_cudnn(fn, *args, backward=True, tolerance=1e-2) == [allows_tf32] * 3


def test_a_lone_pointwise_convolution_of_float32_keeps_its_layout(new):
    args = small(new, 2, 8, 5, 5, dtype=F32), small(new, 4, 8, 1, 1, dtype=F32)
    assert calls_of_cudnn(lambda x, w: (F.conv2d(x, w),), *args) == [False]


@pytest.mark.parametrize(("channels", "is_channels_last"), [(16, True), (3, False)])
def test_volumes_are_channels_last_if_they_have_channels_for_the_tensor_cores(
    new, channels, is_channels_last
):
    args = small(new, 2, channels, 4, 5, 3, dtype=F32), small(new, 16, channels, 2, 3, 3, dtype=F32)
    seen = calls_of_cudnn(
        lambda x, w: (F.conv3d(x, w, padding=1).relu(),), *args, backward=True, tolerance=1e-2
    )
    assert seen == [is_channels_last]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "window"), [(16, 1), (3, 4), (8, (2, 3))])
def test_windows_that_do_not_overlap_make_a_gemm(new, layout, channels, window):
    def fn(x, weight, bias):
        return F.conv2d(x, weight, bias, stride=window).relu()

    sides = (window, window) if isinstance(window, int) else window
    x = small(new, 2, channels, 9, 13).contiguous(memory_format=layout)
    kernels = check_generated(fn, x, small(new, 24, channels, *sides), small(new, 24))
    assert kernels[-1].scheduler == "matmul"


def test_a_bottleneck_in_channels_last_is_one_kernel_for_each_convolution():
    def fn(x, narrow, scale, wide):
        y = F.conv2d((F.conv2d(x, narrow) * scale).relu(), wide) + x
        return y.relu().contiguous(memory_format=torch.channels_last)

    x = meta(128, 256, 56, 56).contiguous(memory_format=torch.channels_last)
    report = warpweld.explain(fn, x, meta(64, 256, 1, 1), meta(64, 1, 1), meta(256, 64, 1, 1), arch="sm_90")
    assert [kernel.scheduler for kernel in report.kernels] == ["matmul"] * 2 and not report.library_calls


@pytest.mark.parametrize("seed", range(6))
def test_random_windows(device, seed):
    counts, failures = random_windows.run(
        str(seed), SimpleNamespace(device=device, gpu=device == "cuda", dynamic=False)
    )
    assert not failures, failures[0]
    assert sum(counts.values()) == 1
