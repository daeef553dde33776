"""Compares with eager where nobody has chosen a tolerance for the program, as in the searches of hunt.py."""

import contextlib
import traceback

import torch
from torch import Tensor, nn
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

import warpweld
from harness import TOLERANCES, difference, observe, twins
from warpweld.frontend.passes import trace_passes
from warpweld.frontend.routes import compile_module
from warpweld.options import Options
from warpweld.trace import TensorType


class Flat(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *tensors):
        return list(self.fn(*tensors))


def _described(dtype, shape, strides):
    shown = [
        stride if size > 1 and 0 not in shape else None for size, stride in zip(shape, strides, strict=True)
    ]
    return f"{dtype} {list(shape)} with strides {shown}"


def traced_types(fn, args):
    """Of the results of a function from tensors to a list of them. No kernel is built."""
    with tracing(TracingContext(FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True))):
        (forward,) = trace_passes(Flat(fn), args, Options())[1]
    return [result.type for result in forward.trace.results]


def layout_problems(fn, args):
    """How the dtypes and strides of its traced results differ from eager's. Complex results are ATen's own."""
    pairs = (
        (_described(got.dtype, got.shape, got.strides), _described(want.dtype, want.shape, want.stride()))
        for got, want in zip(traced_types(fn, args)[::-1], fn(*twins(args))[::-1], strict=False)
        if isinstance(got, TensorType) and got.shape == want.shape and not want.is_complex()
    )
    return [f"is {got}, expected {want}" for got, want in pairs if got != want]


def without_dynamo(fn, **options):
    """For a function from tensors to a tuple of them. Dynamo would take longer than all the rest."""
    compiled = []

    def call(*tensors):
        if not compiled:
            compiled.append(compile_module(Flat(fn), tensors, Options.parse(options)))
        return compiled[0](*tensors)

    return call


@contextlib.contextmanager
def tallied(where):
    """Appends to `where` what did the work of the block."""
    before = warpweld.stats()
    yield
    launched, fell_back = (
        getattr(warpweld.stats(), n) > getattr(before, n) for n in ("launches", "fallbacks")
    )
    where.append(("partly in ATen" if fell_back else "in kernels") if launched else "without kernels")


def describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}: {str(error)[:600]}"


def _in_float64(fn, args, backward):
    wide = pytree.tree_map_only(Tensor, lambda x: x.double() if x.is_floating_point() else x, twins(args))
    try:
        return observe(fn, wide, backward)
    except Exception:
        return {}


def _typical(x):
    """Not above 1, so that huge elements hide nothing, nor so small that a cancellation's noise is an error."""
    return x[x.isfinite() & (x != 0)].abs().median().nan_to_num(1).clamp(0.01, 1).item()


def _is_near(got, want, tolerance):
    return torch.isclose(got, want, rtol=tolerance, atol=tolerance * _typical(want), equal_nan=True)


def _far(got, want, precise, tolerance):
    """The elements that are near neither eager's result nor the one in float64, and are further from that than
    eager's own errors are."""
    got, eager = got.cpu().double(), want.cpu().double()
    far = ~_is_near(got, eager, tolerance)
    if far.any() and (truth := precise()) is not None and truth.shape == want.shape:
        truth = truth.cpu().double()
        noise = (eager - truth)[truth.abs() < 1e3 * _typical(truth)].abs().nan_to_num(0, 0, 0)
        far &= ~_is_near(got, truth.to(want.dtype).double(), tolerance)
        far &= ~((got - truth).abs() <= 4 * (noise.max() if noise.numel() else 0))
    return far


def problems_of(got, want, fn, args, backward, slack=1, strides=True):
    """`got` and `want` are observations of `fn(*args)`. `slack` scales the tolerance for each dtype."""
    if got.keys() != want.keys():
        return [f"only one of the two has {sorted(got.keys() ^ want.keys())}"]
    problems, wide = [], []

    def precise(name):
        wide[:] = wide or [_in_float64(fn, args, backward)]
        return wide[0].get(name)

    # A float32 result may have come through 16-bit values.
    dtypes = {x.dtype for x in want.values()} & TOLERANCES.keys()
    tolerance = slack * max(map(TOLERANCES.get, dtypes), default=0)
    for name, expected in want.items():
        actual = got[name]
        if actual.is_complex() and expected.is_complex():
            actual, expected = (torch.view_as_real(x.resolve_conj()) for x in (actual, expected))
        problem = difference(actual, expected, tolerance=0, strides=strides)
        if problem and problem.startswith("differs") and slack and expected.is_floating_point():
            far = _far(actual, expected, lambda name=name: precise(name), tolerance)
            problem = difference(
                actual.cpu().where(far, expected.cpu()), expected.cpu(), tolerance=0, strides=False
            )
        if problem:
            problems.append(f"{name} {problem}")
    return problems
