"""PyTorch's own samples for its operators, compiled and in eager. A case is an operator in one dtype.

Importing this freezes `torch.backends`, so it runs only in the processes of hunt.py.
"""

import itertools
import math
import random
from collections import Counter

import torch
from torch import Tensor
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils import _pytree as pytree

from harness import BOOL, FLOATS, INTEGERS, difference, name_of, observe, twins
from judging import describe, problems_of, tallied, without_dynamo
from opinfo_exclusions import exclusion
from warpweld import compat

FOREACH = [
    op
    for kind in ("unary", "binary", "pointwise", "reduce", "other")
    for op in getattr(database, f"foreach_{kind}_op_db")
]
OPERATORS = {op.full_name: op for op in (*database.op_db, *FOREACH)}
MOST_ELEMENTS = 1 << 17
PATIENCE = 10  # An operator that kernels alone never compute in this many runs is not lowered in this dtype.


def cases(options):
    names = [
        f"{name} {name_of(dtype)}"
        for name, op in OPERATORS.items()
        for dtype in (BOOL, *INTEGERS, *FLOATS)
        if dtype in op.supported_dtypes(options.device)
        and name_of(dtype) in (options.dtypes or [name_of(dtype)])
        and {name, f"{name} {name_of(dtype)}"} & {*(options.only or [name])}
    ]
    random.Random(options.seed).shuffle(names)
    return names[: options.count]


def edges(dtype):
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        sizes = [0.0, limits.tiny / 4, 1e-3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 20.0, 100.0, limits.max, math.inf]
        return [*sizes, *(-size for size in sizes), math.nan]
    if dtype == BOOL:
        return [False, True]
    limits = torch.iinfo(dtype)
    return [n for n in (limits.min + 1, -7, -2, -1, 0, 1, 2, 3, 8, 63, 64, limits.max) if n >= limits.min]


def edge_samples(op, dtype, device):
    """The database keeps its samples within each operator's domain. These leave it."""
    x = torch.tensor(edges(dtype), dtype=dtype, device=device)
    if isinstance(op, UnaryUfuncInfo):
        yield SampleInput(x, kwargs=op.sample_kwargs(device, dtype, x)[0], name="edges")
    if isinstance(op, BinaryUfuncInfo):
        y = x[x != 0] if op.rhs_make_tensor_kwargs.get("exclude_zero") and not x.is_floating_point() else x
        settings = op.sample_kwargs(device, dtype, x)[0]
        yield SampleInput(x[:, None], args=(y,), kwargs=settings, name="edges")
        for number in (3, -0.5) if op.supports_rhs_python_scalar else ():
            yield SampleInput(x, args=(number,), kwargs=settings, name="edges")


def variations(op, dtype, device):
    """Each sample as it is and strided, without and with gradients."""
    has_gradient = op.supports_autograd and op.supports_dtype(dtype, device) and dtype.is_floating_point
    has_gradient = has_gradient and dtype in op.supported_backward_dtypes(device)
    settings = {"num_input_tensors": [2]} if op.name.startswith("_foreach") else {"set_seed": False}
    samples = [*op.sample_inputs(device, dtype, requires_grad=has_gradient, **settings)]
    samples += edge_samples(op, dtype, device)
    if op.name == "__rmod__" and not dtype.is_floating_point:  # Unlike `%`, its samples divide by zero.
        for sample in samples:
            sample.input = sample.input.masked_fill(sample.input == 0, 1)
    for (number, sample), strided, backward in itertools.product(enumerate(samples), *[(False, True)] * 2):
        tensors = tensors_of(sample)
        if (not backward or any(x.requires_grad for x in tensors)) and (
            not strided or any(x.numel() > 1 for x in tensors)
        ):
            yield number, sample, strided, backward


def leaves_of(sample):
    return pytree.tree_flatten(
        (sample.input, sample.args, sample.kwargs), lambda x: isinstance(x, torch.Size)
    )


def tensors_of(sample):
    return [x for x in leaves_of(sample)[0] if isinstance(x, Tensor)]


def as_function(op, sample, differentiable):
    """Of the sample's tensors alone. A view is copied, or no kernel would follow its index function."""
    leaves, structure = leaves_of(sample)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    operator = op.get_op() or op.inplace_variant

    def fn(*tensors):
        filled = list(leaves)
        if any(tensor.dtype != leaves[place].dtype for place, tensor in zip(places, tensors, strict=True)):
            # This is the float64 reference, so the dtypes that the sample names must follow.
            filled = [torch.float64 if any(leaf is each for each in FLOATS) else leaf for leaf in leaves]
        for place, tensor, wanted in zip(places, tensors, differentiable, strict=True):
            filled[place] = tensor.detach() if tensor.requires_grad and not wanted else tensor
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        results = pytree.tree_leaves(operator(first, *args, **kwargs))
        return [x.clone() for x in results if isinstance(x, Tensor) and x.layout == torch.strided]

    return fn


def is_untraceable(error):
    """Before any backend sees it: mostly because it needs a tensor's values."""
    refusals = (*compat.DependsOnData, torch._dynamo.exc.TorchRuntimeError)
    return isinstance(error, refusals) or "data pointer" in str(error)


def try_sample(op, sample, strided, backward, dynamic):
    """What became of it, and its problems."""
    if any(x.layout != torch.strided or x.is_conj() or x.is_neg() for x in tensors_of(sample)):
        return "skipped: a sparse or conjugated argument", []
    if any(x.numel() > MOST_ELEMENTS for x in tensors_of(sample)):
        return f"skipped: an argument of over {MOST_ELEMENTS} elements", []
    differentiable = [x.requires_grad for x in tensors_of(sample)]
    sample = sample.noncontiguous() if strided else sample
    fn, args = as_function(op, sample, differentiable), [x.detach() for x in tensors_of(sample)]
    try:
        want = observe(fn, twins(args), backward)
    except Exception:
        return "skipped: eager refuses it", []
    torch.compiler.reset() if dynamic else None
    options = {"matmul": "generated"}  # Samples are so small that the library would get their bare products.
    compiled = (
        torch.compile(fn, backend="warpweld", dynamic=True, options=options)
        if dynamic
        else without_dynamo(fn, **options)
    )
    where = []
    try:
        with tallied(where):
            got = observe(compiled, twins(args), backward)
    except Exception as error:
        if is_untraceable(error):
            return "skipped: PyTorch cannot trace it", []
        return "failed", [describe(error)]
    for position, wanted in enumerate(differentiable):
        if not wanted:
            got.pop(f"args[{position}].grad", None)
    problems = problems_of(got, want, fn, args, backward, strides=False)
    if problems:
        return "failed", problems
    # Results take their strides from PyTorch's tracer, which does not always agree with its kernels.
    has_other_strides = any("strides" in (difference(got[name], want[name]) or "") for name in want)
    return f"right {where[0]}" + ", but for strides" * has_other_strides, []


def summary(sample):
    def brief(x):
        return f"{name_of(x.dtype)}{list(x.shape)}" if isinstance(x, Tensor) else x

    leaves, structure = leaves_of(sample)
    return f"{sample.name} {pytree.tree_unflatten(list(map(brief, leaves)), structure)}"


def choose(forms, name, options):
    """Edge values first, then the samples in a seeded order, each in so many of its forms."""
    random.Random(f"{options.seed} {name}").shuffle(forms)
    edge_forms, by_sample = [], {}
    for form in forms:
        number, sample, strided, _ = form
        (edge_forms if sample.name == "edges" and not strided else by_sample.setdefault(number, [])).append(
            form
        )
    chosen = list(by_sample.values())[options.after : options.samples]
    return edge_forms * (not options.after) + [form for each in chosen for form in each[: options.forms]]


def run(name, options):
    operator, dtype = name.split()
    op, dtype = OPERATORS[operator], getattr(torch, dtype)
    torch.manual_seed(options.seed)
    chosen = choose(list(variations(op, dtype, options.device)), name, options)
    counts, failures = Counter(), []
    for done, (number, sample, strided, backward) in enumerate(chosen):
        if done == PATIENCE and not any(outcome.startswith("right in kernels") for outcome in counts):
            counts["not run: the operator is not lowered"] = len(chosen) - done
            break
        outcome, problems = try_sample(op, sample, strided, backward, options.dynamic)
        about = f"{dtype} {options.device} {summary(sample)}"
        reasons = [exclusion(operator, about, problem) for problem in problems]
        problems = [problem for problem, reason in zip(problems, reasons, strict=True) if not reason]
        if reasons and not problems:
            outcome = f"excluded: {reasons[0]}"
        counts[outcome] += 1
        counts["of these, with gradients"] += backward and outcome.startswith("right")
        how = ", strided" * strided + ", with gradients" * backward
        failures += [f"sample {number}{how} {summary(sample)}: {problem}" for problem in problems[:1]]
    return counts, failures
