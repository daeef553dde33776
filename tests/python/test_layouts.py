"""Results have eager's strides and dtypes, also where PyTorch's tracing gives others."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from harness import BF16, F32, check, compile, counted
from judging import layout_problems, traced_types


def first(x):
    """The indices of an axis's first element."""
    return x.new_zeros(1, dtype=torch.int64)


def channels(x):
    return x.new_ones(x.shape[1], dtype=F32)


# Each takes a batch of images of 4 channels.
REARRANGING = {
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "reflect": lambda x: F.pad(x, (1, 2, 1, 0), "reflect"),
    "replicate": lambda x: F.pad(x, (1, 2, 1, 0), "replicate"),
    "max_unpool2d": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
}
RESAMPLING = {
    f"{mode} by {factor}": lambda x, mode=mode, factor=factor: F.interpolate(
        x[:, :3], scale_factor=factor, mode=mode
    )
    for mode, factor in (
        ("nearest", 2),
        ("nearest", 1.5),
        ("nearest-exact", 1.5),
        ("bilinear", 1.5),
        ("bicubic", 1.5),
    )
}
UPDATES = {
    "masked_fill_": lambda x: (x + 1).masked_fill_(x > 0, 2),
    "tril_": lambda x: (x + 1).tril_(),
    "cumsum_": lambda x: (x + 1).cumsum_(2),
    "zero_": lambda x: (x + 1).zero_(),
    "scatter_": lambda x: (x + 1).scatter_(1, first(x).view(1, 1, 1, 1), 2),
    "index_add_": lambda x: (x + 1).index_add_(1, first(x), x[:, :1]),
    "index_fill_": lambda x: (x + 1).index_fill_(1, first(x), 2),
}
OTHERS = {
    "number to a power": lambda x: 2**x,
    "power": lambda x: x**2,
    "rsub": lambda x: 2 - x,
    "remainder of a number": lambda x: torch.remainder(2, x),
    "xlogy of a number": lambda x: torch.xlogy(2, x),
    "ldexp": lambda x: torch.ldexp(x, x),
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout2d": lambda x: F.dropout2d(x, 0.5),
    "normal": lambda x: torch.normal(x, 1),
    "bernoulli_": lambda x: (x + 1).bernoulli_(),
    "uniform_": lambda x: (x + 1).uniform_(),
    "fill_": lambda x: (x + 1).fill_(1),
    "assignment": lambda x: (x + 1).index_put_((first(x),), x[:1]),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "affine batch_norm": lambda x: F.batch_norm(x, channels(x), channels(x), channels(x), channels(x)),
    "group_norm": lambda x: F.group_norm(x, 2),
    "instance_norm": F.instance_norm,
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:]),
    "softmax": lambda x: x.softmax(1),
    "logsigmoid": F.logsigmoid,
    "prelu": lambda x: F.prelu(x, channels(x).to(x.dtype)),
    "glu": lambda x: F.glu(x, 1),
    "constant pad": lambda x: F.pad(x, (1, 2)),
    "circular pad": lambda x: F.pad(x, (1, 2, 1, 0), "circular"),
    "roll": lambda x: x.roll((1, 2), (2, 3)),
    "flip": lambda x: x.flip(1),
    "cat": lambda x: torch.cat([x, x], 1),
    "stack": lambda x: torch.stack([x, x], 1),
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "index_select": lambda x: x.index_select(2, first(x).repeat(2)),
    "index": lambda x: x[:, :, first(x).repeat(2)],
    "masked_fill": lambda x: x.masked_fill(x > 0, 2),
    "index_fill": lambda x: x.index_fill(1, first(x), x.amax()),
    "sort": lambda x: x.sort(1).values,
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "max_pool2d": lambda x: F.max_pool2d(x, 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 3),
    "adaptive_max_pool2d": lambda x: F.adaptive_max_pool2d(x, 2),
    "grid_sample": lambda x: F.grid_sample(x, x[..., :2], align_corners=False),
    "antialias": lambda x: F.interpolate(x.float(), scale_factor=0.5, mode="bilinear", antialias=True),
}
# Each takes a batch of volumes.
VOLUMES = {
    "nearest": lambda x: F.interpolate(x, scale_factor=2.0),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=1.5, mode="nearest-exact"),
    "trilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="trilinear"),
    "reflect": lambda x: F.pad(x, (1,) * 6, "reflect"),
    "avg_pool3d": lambda x: F.avg_pool3d(x, 2),
    "max_pool3d": lambda x: F.max_pool3d(x, 2),
    "adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(x, 3),
}
IMAGES = REARRANGING | RESAMPLING | UPDATES | OTHERS


@pytest.mark.parametrize(
    "form",
    [
        "channels last",
        pytest.param("transposed", marks=pytest.mark.thorough),
        pytest.param("autocast", marks=pytest.mark.gpu),
    ],
)
def test_operators_are_traced_with_eagers_strides_and_dtypes(new, form):
    def problems(name, operator, *shape):
        x = new.channels_last(*shape, dtype=BF16 if form == "autocast" else F32)
        with torch.autocast(new.device, BF16, enabled=form == "autocast"):
            found = layout_problems(
                lambda x: [operator(x)], [x.contiguous().mT if form == "transposed" else x]
            )
        return [f"{name} of {len(shape)} axes {each}" for each in found]

    found = [each for name, operator in IMAGES.items() for each in problems(name, operator, 2, 4, 6, 8)]
    found += [each for name, operator in VOLUMES.items() for each in problems(name, operator, 2, 4, 4, 4, 6)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("dynamic", [False, True])
def test_corrected_operators_stay_in_kernels_and_have_gradients(new, dynamic):
    chosen = "pixel_shuffle", "reflect", "masked_fill_", "cumsum_", "index_add_", "number to a power"
    check(
        lambda x: [IMAGES[name](x) for name in chosen],
        new.channels_last(2, 4, 6, 8),
        backward=True,
        dynamic=dynamic,
        tolerance=1e-4,
    )


def test_operators_are_corrected_where_a_function_enters_inference_mode(new):
    def fn(x):
        with torch.inference_mode():
            frozen = [IMAGES[name](x) for name in ("number to a power", "masked_fill_", "pixel_shuffle")]
        return frozen, x.sin()

    check(fn, new.channels_last(2, 4, 6, 8), backward=True)


def test_a_function_that_enters_inference_mode_updates_a_cache_that_was_made_in_it(new):
    @torch.inference_mode()
    def fn(cache, x):
        return cache.add_(x) * 2

    x = new.whole(5)
    with torch.inference_mode():
        cache = x.clone()
    with counted():
        result = compile(fn)(cache, x)
    assert torch.equal(cache, x * 2) and torch.equal(result, x * 4)


def test_operators_are_corrected_at_sizes_that_depend_on_data(new):
    def fn(x, kept):
        chosen = "number to a power", "masked_fill_", "replicate", "reflect"
        return [IMAGES[name](x[kept]) for name in chosen]

    x, kept = new.channels_last(3, 4, 6, 8), new.of([1, 0, 1], torch.bool)
    check(fn, x, kept, launches=None, fallbacks=True)


def test_an_update_through_a_transposed_view_keeps_the_strides_of_its_base(new):
    def fn(x, argument):
        y = x * 2
        y.t().masked_fill_(x.t() > 0, 1)
        return y, y.view(-1) + 1, argument.tril_()

    check(fn, new.normal(5, 7), new.normal(4, 6).t(), exact=True)


@pytest.mark.host
def test_a_gpus_layouts_and_autocast_differ_from_a_cpus():
    def traced(operator, dtype):
        with FakeTensorMode():
            x = torch.empty(2, 4, 6, 8, dtype=dtype, device="cuda", memory_format=torch.channels_last)
        return traced_types(lambda x: [operator(x)], [x])[0]

    for name in REARRANGING:
        assert traced(REARRANGING[name], F32).strides[-1] == 1, name
    torch.set_autocast_enabled("cuda", True)
    try:
        for name, operator in RESAMPLING.items():
            result = traced(operator, BF16)
            assert (result.dtype, result.strides[1]) == (F32, 1), name
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_samples_from_opinfo_are_traced_with_eagers_strides_and_dtypes(pytestconfig):
    command = [sys.executable, Path(__file__).with_name("hunt.py"), "layouts", "--count=60", "--samples=1"]
    done = subprocess.run(command + ["--gpu"] * pytestconfig.getoption("gpu"), capture_output=True, text=True)
    assert done.returncode == 0 and "as in eager" in done.stdout, done.stdout + done.stderr
