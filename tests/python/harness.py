"""Runs a program compiled and in eager PyTorch, and compares all that a caller can see."""

import contextlib
import math
import os
import subprocess
import sys
import textwrap

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

import warpweld
from warpweld._testing import overrides

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
I8, I16, I32, I64, U8, BOOL = torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.bool
FLOATS = (BF16, F16, F32, F64)
INTEGERS = (U8, I8, I16, I32, I64)
ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")

# An element may be off by this fraction of (its own size + the median size of the non-zero elements).
TOLERANCES = {F64: 1e-11, F32: 2e-5, F16: 4e-3, BF16: 3e-2}


def name_of(value):
    """For the ids of parameters."""
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    return getattr(value, "__name__", None)


class Tensors:
    """Makes tensors on one device. A seed gives the same values on every device."""

    def __init__(self, device, seed=0):
        self.device = device
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape, dtype=F32, offset=0):
        return self._place(torch.randn(shape, generator=self._generator).to(dtype), offset)

    def integers(self, low, high, *shape, dtype=I64, offset=0):
        """Uniform over [low, high)."""
        return self._place(torch.randint(low, high, shape, generator=self._generator).to(dtype), offset)

    def whole(self, *shape, dtype=F32, offset=0):
        """Small whole numbers other than 0. Their sums are exact in any order, and miss no term unseen."""
        return self._place(torch.randint(1, 8, shape, generator=self._generator).to(dtype), offset)

    def channels_last(self, *shape, dtype=F32, offset=0):
        batch, channels, *pixels = shape
        return self.normal(batch, *pixels, channels, dtype=dtype, offset=offset).movedim(-1, 1)

    def of(self, values, dtype=F32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def _place(self, values, offset):
        """At this storage offset, between values that spoil any result that they reach."""
        if not offset:
            return values.to(self.device)
        margin = values.new_full((offset,), math.nan if values.is_floating_point() else 99)
        storage = torch.cat((margin, values.flatten(), margin)).to(self.device)
        return storage[offset:-offset].view(values.shape)


def twins(args):
    """Copies with the same layouts, storage offsets and overlaps."""
    storages, tensors = {}, {}

    def twin(tensor):
        if id(tensor) not in tensors:
            storage = tensor.untyped_storage()
            copy = storages.setdefault(storage.data_ptr() or id(tensor), storage.clone())
            layout = tensor.storage_offset(), tensor.shape, tensor.stride()
            tensors[id(tensor)] = tensor.new_empty(0).set_(copy, *layout)
        return tensors[id(tensor)]

    return pytree.tree_map_only(Tensor, twin, args)


def _named_tensors(prefix, tree):
    leaves = pytree.tree_flatten_with_path(tree)[0]
    return {prefix + pytree.keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def observe(fn, args, backward):
    """Makes one call, and names all that the caller can see afterwards."""
    inputs = _named_tensors("args", args)
    if backward:
        for tensor in inputs.values():
            tensor.requires_grad_(tensor.is_floating_point())
    outputs = _named_tensors("result", fn(*args))
    if backward:
        roots = [output for output in outputs.values() if output.requires_grad]
        new = Tensors(roots[0].device, seed=1)
        upstream = [torch.empty_like(root).copy_(new.normal(*root.shape)) for root in roots]
        torch.autograd.backward(roots, upstream)
    return (
        {name: output.detach() for name, output in outputs.items()}
        | {
            f"the storage of {name}": t.detach().new_empty(0).set_(t.untyped_storage())
            for name, t in inputs.items()
        }
        | {f"{name}.grad": t.grad for name, t in inputs.items() if t.is_leaf and t.grad is not None}
    )


def _layout(tensor, strides):
    matters = [strides and size > 1 and tensor.numel() > 0 for size in tensor.shape]
    stride = tuple(stride if m else None for stride, m in zip(tensor.stride(), matters, strict=True))
    return f"{tensor.dtype} {tuple(tensor.shape)} with strides {stride} on {tensor.device}"


def matching(got, want, exact, tolerance):
    if not want.is_floating_point():
        return got == want
    if want.itemsize == 1:  # ATen has no arithmetic for 8-bit floats.
        got, want, exact = got.float(), want.float(), True
    if exact:
        return (got == want) & (got.signbit() == want.signbit()) | got.isnan() & want.isnan()
    tolerance = TOLERANCES[want.dtype] if tolerance is None else tolerance
    got, want = got.double(), want.double()
    typical = want[want.isfinite() & (want != 0)].abs().median().nan_to_num().item()
    return torch.isclose(got, want, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def difference(got, want, exact=False, tolerance=None, strides=True):
    """Says how two tensors differ, or gives None. `exact` asks for equal bits, but any NaN matches any other."""
    if _layout(got, strides) != _layout(want, strides):
        return f"is {_layout(got, strides)}, expected {_layout(want, strides)}"
    got, want = got.cpu(), want.cpu()
    wrong = (~matching(got, want, exact, tolerance)).nonzero()
    if not len(wrong):
        return None
    first = tuple(wrong[0].tolist())
    return (
        f"differs in {len(wrong)} of {want.numel()} elements; "
        f"at {list(first)} it is {got[first].item()}, expected {want[first].item()}"
    )


def assert_same(got, want, **closeness):
    __tracebackhide__ = True
    if problem := difference(got, want, **closeness):
        raise AssertionError(f"the result {problem}")


@contextlib.contextmanager
def counted(launches=True, fallbacks=0):
    """Fails unless generated kernels did the work. Each count is a number, True for some, or None for any."""
    __tracebackhide__ = True
    before = warpweld.stats()
    before = {"launches": before.launches, "fallbacks": before.fallbacks}
    yield
    for counter, wanted in (("fallbacks", fallbacks), ("launches", launches)):
        count = getattr(warpweld.stats(), counter) - before[counter]
        if wanted is not None and (count == 0 if wanted is True else count != wanted):
            raise AssertionError(
                f"there were {count} {counter}, expected {'some' if wanted is True else wanted}"
            )


@contextlib.contextmanager
def tf32_allowed():
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def compile(fn, dynamic=None, **options):
    torch.compiler.reset()
    return torch.compile(fn, backend="warpweld", fullgraph=True, dynamic=dynamic, options=options or None)


def check_calls(
    fn, calls, *, compiled=None, dynamic=None, backward=False, launches=True, fallbacks=0, **closeness
):
    """Compiles `fn` once and calls it with each tuple of arguments. Outputs, arguments and gradients must be eager's."""
    __tracebackhide__ = True
    compiled = compiled or compile(fn, dynamic)
    # Every call is made before any is compared, so a call that overwrites an earlier result shows.
    wanted = [observe(fn, twins(args), backward) for args in calls]
    with counted(launches, fallbacks):
        seen = [observe(compiled, twins(args), backward) for args in calls]
        problems = []
        for call, (got, want) in enumerate(zip(seen, wanted, strict=True)):
            assert got.keys() == want.keys()
            differences = {name: difference(got[name], want[name], **closeness) for name in want}
            problems += [f"call {call}: {name} {text}" for name, text in differences.items() if text]
        if problems:
            raise AssertionError("\n".join(problems[:12]))


def check(fn, *args, **settings):
    __tracebackhide__ = True
    check_calls(fn, [args], **settings)


def check_against_cpu(fn, *args, **settings):
    """For results on which eager is right and complete only on a CPU. `fn` must not write to its arguments."""
    __tracebackhide__ = True

    def reference(*args):
        results = fn(*pytree.tree_map_only(Tensor, Tensor.cpu, args))
        return pytree.tree_map_only(Tensor, lambda result: result.to(args[0].device), results)

    check(reference, *args, compiled=compile(fn), **settings)


def kernels_of(fn, *args, backward=False, **settings):
    args = pytree.tree_map_only(
        Tensor, lambda t: t.requires_grad_(backward and t.is_floating_point()), twins(args)
    )
    return warpweld.explain(fn, *args, backward=backward, **settings).kernels


def check_every_plan(fn, *args, target="tiny", wide_offsets=False, **settings):
    """`check` under each plan that a step has on this target. Returns the kernels of the plans chosen by default."""
    __tracebackhide__ = True
    with overrides(device=target, wide_offsets=wide_offsets):
        kernels = kernels_of(fn, *args, backward=settings.get("backward", False))
    assert kernels
    for plan in range(max(len(kernel.plans) for kernel in kernels)):
        with overrides(device=target, wide_offsets=wide_offsets, plan=plan):
            try:
                check(fn, *args, **settings)
            except Exception as error:
                plans = [kernel.plans[plan] for kernel in kernels if plan < len(kernel.plans)]
                raise AssertionError(f"under plan {plan} {plans}: {error}") from error
    return kernels


def largest_allocation(step):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True, acc_events=True) as profile:
        step()
    return max(
        max(event.cpu_memory_usage, event.device_memory_usage)
        for event in profile.events()
        if "empty" in event.name or event.name == "[memory]"
    )


def run_python(source, **environment):
    """Runs a script in a process of its own."""
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=240)
