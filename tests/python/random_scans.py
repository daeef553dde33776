"""`associative_scan` with many combiners, at random shapes and plans. For hunt.py, a case is a combiner and a seed.

The reference is PyTorch's generic scan in float64, which autograd differentiates operator by operator.
"""

import random
from collections import Counter

import torch
from torch._higher_order_ops.associative_scan import (
    associative_scan,
    associative_scan_op,
    generic_associative_scan,
)

from harness import BOOL, F32, F64, I32, Tensors, check_calls, compile
from judging import describe
from random_shapes import draw_shape
from warpweld._testing import overrides


def linear(a, b, later_a, later_b):
    return a * later_a, later_a * b + later_b


def rotating(ar, ai, br, bi, cr, ci, dr, di):
    """The same in complex numbers."""
    return ar * cr - ai * ci, ar * ci + ai * cr, cr * br - ci * bi + dr, cr * bi + ci * br + di


def matrices(a, b, c, d, e, f, g, h):
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


def online_softmax(peak, total, later_peak, later_total):
    higher = torch.maximum(peak, later_peak)
    return higher, total * (peak - higher).exp() + later_total * (later_peak - higher).exp()


def segmented(starts, total, later_starts, later_total):
    return starts | later_starts, torch.where(later_starts, later_total, total + later_total)


def last_positive(x, later):
    return (torch.where(later > 0, later, x),)


def best_so_far(score, tag, later_score, later_tag):
    wins = later_score >= score
    return torch.where(wins, later_score, score), torch.where(wins, later_tag, tag)


def decays(new, shape, dtype):
    return new.normal(*shape, dtype=dtype).add(3).sigmoid()


def normal(new, shape, dtype):
    return new.normal(*shape, dtype=dtype)


def rotations(new, shape, dtype):
    angle, radius = normal(new, shape, dtype), decays(new, shape, dtype)
    return radius * angle.cos(), radius * angle.sin(), normal(new, shape, dtype), normal(new, shape, dtype)


def shears(new, shape, dtype):
    """Of determinant 1, so that their products wrap around and never become 0."""
    p, q = (new.integers(-3, 4, *shape, dtype=I32) for _ in range(2))
    return 1 + p * q, p, q, torch.ones_like(p)


# fmt: off
COMBINERS = {
    "linear": (linear, lambda *how: (decays(*how), normal(*how))),
    "rotating": (rotating, rotations),
    "matrices": (matrices, shears),
    "online_softmax": (online_softmax, lambda *how: (normal(*how), normal(*how))),
    "segmented": (segmented, lambda *how: ((normal(*how) > 2).to(BOOL), normal(*how))),
    "last_positive": (last_positive, lambda *how: (normal(*how) - 2,)),
    "best_so_far": (best_so_far, lambda new, shape, dtype: (normal(new, shape, dtype), new.integers(0, 99, *shape))),
}
# fmt: on


def scan(combine, xs, dim, reverse=False):
    """PyTorch's function refuses the CPU, so there this does the same around the operator."""
    if xs[0].is_cuda:
        return associative_scan(lambda earlier, later: combine(*earlier, *later), tuple(xs), dim, reverse)
    return _along(lambda xs: associative_scan_op(combine, tuple(xs), additional_inputs=()), xs, dim, reverse)


def reference(combine, xs, dim, reverse=False):
    def generic(xs):
        wide = [x.double() if x.is_floating_point() else x for x in xs]
        return [y.to(x.dtype) for x, y in zip(xs, generic_associative_scan(combine, wide), strict=True)]

    return _along(generic, xs, dim, reverse)


def _along(scan_first_axis, xs, dim, reverse):
    axes = [0] if reverse else []
    ys = scan_first_axis([x.movedim(dim, 0).flip(axes) if reverse else x.movedim(dim, 0) for x in xs])
    return tuple([(y.flip(axes) if reverse else y).movedim(0, dim) for y in ys])


def check_scan(program, calls, dynamic=None, **settings):
    """`program` takes the function that scans, and then its arguments."""
    __tracebackhide__ = True
    compiled = compile(lambda *args: program(scan, *args), dynamic)
    check_calls(lambda *args: program(reference, *args), calls, compiled=compiled, strides=False, **settings)


def cases(options):
    names = options.only or list(COMBINERS)
    seeds = range(options.seed, options.seed + (options.count or 300))
    return [name for name in names if "-" in name] or [f"{names[seed % len(names)]}-{seed}" for seed in seeds]


def run(name, options):
    chance = random.Random(name)
    combine, inputs = COMBINERS[name.split("-")[0]]
    shape = draw_shape(chance, chance.randint(1, 3), 2 ** chance.uniform(8, 15.5))
    dim, reverse, dtype = chance.randrange(len(shape)), chance.random() < 0.3, chance.choice([F32, F32, F64])
    xs = inputs(Tensors(options.device, chance.getrandbits(32)), shape, dtype)
    floats = [i for i, x in enumerate(xs) if x.is_floating_point()]
    backward, start = bool(floats) and chance.random() < 0.4, chance.choice([0, *floats])
    device = None if options.gpu else chance.choice(["tiny", "tiny", "sm_90", "sm_80"])
    target = {"device": device, "plan": chance.choice([None, None, 1, 2, 3])}
    try:
        with overrides(**target):
            check_scan(
                lambda scan, *xs: scan(combine, xs, dim, reverse)[start:],
                [xs],
                dynamic=chance.random() < 0.2 and not backward,  # PyTorch refuses both at once.
                backward=backward,
                tolerance=1e-9 if dtype == F64 else 2e-3,
            )
    except Exception as error:
        return Counter(["failed"]), [
            f"{dtype} {shape}, {dim=}, {reverse=}, {backward=}, {target}: {describe(error)}"
        ]
    return Counter(["right in kernels"]), []
