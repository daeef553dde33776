"""The dtypes and strides that tracing gives the results of PyTorch's operator samples, against eager's.

No kernel is built. A case is an operator: its samples with their axes in other orders, and under autocast.
"""

import random
import re
from collections import Counter
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from harness import BF16, F32
from judging import describe, layout_problems
from opinfo import MOST_ELEMENTS, OPERATORS, leaves_of, summary, tensors_of
from warpweld.lowering.table import CORRECTIONS

# Dynamo leaves a resize to eager, only autograd calls the next, and autocast reaches into the kernels of the last.
EXCLUDED = r"resize_(as_)?|native_dropout_backward|linalg.pinv.*"

ARRANGEMENTS = {
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "reversed": lambda x: x.permute(*range(x.ndim)[::-1]).contiguous().permute(*range(x.ndim)[::-1]),
}


def cases(options):
    names = [name for name, op in OPERATORS.items() if op.get_op() and name in (options.only or [name])]
    names = [name for name in names if not re.fullmatch(EXCLUDED, name)]
    random.Random(options.seed).shuffle(names)
    return names[: options.count]


def _samples(op, dtype, options):
    """Those with the most long axes, in which an order shows best."""

    def long_axes(sample):
        return max(sum(size > 1 for size in x.shape) * (x.numel() > 0) for x in tensors_of(sample))

    def is_plain(sample):
        tensors = tensors_of(sample)
        return tensors and all(x.layout == torch.strided and x.numel() <= MOST_ELEMENTS for x in tensors)

    if dtype not in op.supported_dtypes(options.device):
        return []
    settings = {"num_input_tensors": [2]} if op.name.startswith("_foreach") else {"set_seed": False}
    samples = list(filter(is_plain, op.sample_inputs(options.device, dtype, **settings)))
    random.Random(options.seed).shuffle(samples)
    return sorted(samples, key=long_axes, reverse=True)[: options.samples or 2]


def _as_function(op, sample):
    leaves, structure = leaves_of(sample)

    def fn(*tensors):
        given = iter(tensors)
        first, args, kwargs = pytree.tree_unflatten(
            [next(given) if isinstance(x, Tensor) else x for x in leaves], structure
        )
        return [x for x in pytree.tree_leaves(op.get_op()(first, *args, **kwargs)) if isinstance(x, Tensor)]

    return fn


def _problems(fn, args):
    """An error is one too, unless it also comes without the corrections."""
    try:
        return layout_problems(fn, args)
    except Exception as error:
        with mock.patch.dict(CORRECTIONS, clear=True):
            layout_problems(fn, args)
        return [describe(error)]


def run(name, options):
    op = OPERATORS[name]
    torch.manual_seed(options.seed)
    dtype = F32 if F32 in op.supported_dtypes(options.device) else torch.int32
    forms = [(sample, how, False) for sample in _samples(op, dtype, options) for how in ARRANGEMENTS]
    forms += [
        (sample, "under autocast", True) for each in (BF16, F32) for sample in _samples(op, each, options)[:1]
    ]
    counts, failures = Counter(), {}
    for sample, how, autocasts in forms:
        args = [ARRANGEMENTS[how](x) if x.ndim > 1 and not autocasts else x for x in tensors_of(sample)]
        if not autocasts and all(x.is_contiguous() for x in args):
            continue
        try:
            with torch.autocast(options.device, BF16, enabled=autocasts):
                found = _problems(_as_function(op, sample), args)
        except Exception:
            counts["skipped: eager refuses it, or it cannot be traced"] += 1
            continue
        counts["different" if found else "as in eager"] += 1
        if found:
            failures.setdefault(how, f"{how}, {summary(sample)}: {found[0]}")
    return counts, list(failures.values())
