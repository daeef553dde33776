"""Convolutions stay with PyTorch's library. The layouts and the bias that kernels take over must not show."""

import torch
import torch.nn.functional as F

from harness import F16, check, check_calls


def test_a_depthwise_convolution_may_have_any_width_and_a_transposed_input(new):
    def fn(tokens, taps, bias):
        x, channels = tokens.transpose(1, 2), tokens.shape[2]
        causal = F.conv1d(x, taps[:channels], bias[:channels], padding=3, groups=channels)[..., : x.shape[2]]
        doubled = F.conv2d(x[:, :, None], taps[:, :, None], bias, 2, (0, 3), (1, 2), channels)
        return F.silu(causal).transpose(1, 2).contiguous(), doubled.contiguous()

    def arguments(length, channels):
        shapes = (2, length, channels), (2 * channels, 1, 4), (2 * channels,)
        return tuple(new.normal(*shape, dtype=F16) for shape in shapes)

    check_calls(fn, [arguments(19, 6), arguments(3, 9)], dynamic=True, backward=True, tolerance=2e-2)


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
