"""The graphs inside regions, branches and loops."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import foreach_map, scan
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import utils as hop_utils

import random_regions
import warpweld
from harness import BOOL, F16, I64, check, check_calls, compile, counted, kernels_of


def block(x, gain):
    return x + (x.sin() * gain).softmax(-1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_region_is_compiled_once_for_all_its_uses_and_trains(new, dynamic):
    region = torch.compiler.nested_compile_region(block)

    def fn(x, first, second):
        return region(region(x, first), second)

    calls = [(new.normal(rows, 9), new.normal(9), new.normal(9)) for rows in ((4, 7) if dynamic else (4,))]
    check_calls(fn, calls, dynamic=dynamic, backward=True)
    assert len(warpweld.explain(fn, *calls[0]).kernels) == 1


def test_a_region_is_traced_as_often_for_many_uses_as_for_few(new):
    region, traces = torch.compiler.nested_compile_region(block), []

    def fn(x, gain, uses):
        for _ in range(uses):
            x = region(x, gain)
        return x

    for uses in (2, 5):
        with mock.patch.object(
            hop_utils, "materialize_as_graph", wraps=hop_utils.materialize_as_graph
        ) as trace:
            warpweld.explain(fn, new.normal(4, 9), new.normal(9), uses, backward=True)
        traces.append(trace.call_count)
    assert traces[0] == traces[1]


def test_attention_in_a_region_is_fused(new):
    region = torch.compiler.nested_compile_region(lambda q: F.scaled_dot_product_attention(q, q, q) + 1)

    def fn(q):
        return region(region(q))

    q = new.normal(1, 2, 20, 16, dtype=F16)
    check(fn, q, tolerance=1e-2)
    assert "attention" in {kernel.scheduler for kernel in warpweld.explain(fn, q).kernels}


@pytest.mark.parametrize("backward", [False, True])
def test_a_mask_from_outside_a_region_is_never_stored(new, backward):
    fn, args = random_regions.program(["causal"] * 2, shares=False), random_regions.arguments(new, 24)
    kernels = kernels_of(fn, *args, backward=backward)
    comparing = [kernel for kernel in kernels if "aten.le.Tensor" in kernel.operators]
    assert comparing and {kernel.scheduler for kernel in comparing} == {"attention"}
    assert [kernel.name for kernel in kernels].count("attention_forward") == 1  # The uses share a body.


def test_a_region_has_a_body_for_each_structure_of_mask(new):
    fn, args = random_regions.program(["window", "padded", "window"]), random_regions.arguments(new, 24)
    check(fn, *args, tolerance=1e-2)
    assert [kernel.name for kernel in kernels_of(fn, *args)].count("attention_forward") == 2


@pytest.mark.parametrize("kind", [pytest.param("padded", marks=pytest.mark.thorough), "padded by a row"])
def test_a_mask_keeps_its_gradients_when_its_source_is_overwritten(new, kind):
    fn = random_regions.program([kind], overwrites=True)
    check(fn, *random_regions.arguments(new, 24), backward=True, tolerance=1e-2)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.thorough) for n in range(1, 12))])
def test_random_masks_of_regions(device, seed):
    assert not random_regions.judge(seed, device)[1]


def test_each_branch_is_a_kernel_and_has_its_gradient(new):
    def fn(taken, x, gain):
        return torch.cond(taken, block, lambda x, gain: x.cos() * gain, (x, gain))

    def in_python(taken, x, gain):
        return block(x, gain) if taken else x.cos() * gain

    calls = [(new.of(taken, BOOL), new.normal(4, 9), new.normal(9)) for taken in (True, False)]
    check_calls(in_python, calls, compiled=compile(fn), backward=True)


def test_a_loop_with_a_branch_inside_runs_in_kernels(new):
    def fn(step, x):
        def body(step, x):
            return step + 1, torch.cond(step % 2 == 0, lambda x: x.softmax(-1), lambda x: x * 3, (x,))

        return torch.while_loop(lambda step, x: step < 3, body, (step, x))

    def in_python(step, x):
        return step + 3, (x.softmax(-1) * 3).softmax(-1)

    check(in_python, new.of(0, I64), new.normal(4, 9), compiled=compile(fn))


def test_the_bodies_of_scan_and_map_run_in_kernels(new):
    def fn(start, xs):
        last, ys = scan(lambda carry, x: (carry * 0.5 + x, carry.sin()), start, xs)
        return last, map_over(lambda y: y.softmax(-1), ys)

    def in_python(start, xs):
        carried = [start]
        for x in xs:
            carried.append(carried[-1] * 0.5 + x)
        return carried[-1], torch.stack(carried[:-1]).sin().softmax(-1)

    check(in_python, new.normal(9), new.normal(3, 9), compiled=compile(fn), backward=True)


def test_what_a_body_leaves_to_aten_is_counted_reported_and_refused_under_strict(new):
    def fn(taken, x):
        return torch.cond(taken, lambda x: x.mode(keepdim=True).values + x, lambda x: x * 2, (x,))

    args = new.of(True, BOOL), new.normal(9)
    with counted(fallbacks=1):
        compile(fn)(*args)
    assert [each.op for each in warpweld.explain(fn, *args).fallbacks] == ["aten.mode.default"]
    with pytest.raises(warpweld.UserError, match=r"aten\.mode"):
        compile(fn, strict=True)(*args)


def test_foreach_map_shares_a_launch_among_its_tensors_and_trains(new):
    def update(x, y):
        return x - 0.1 * y.tanh()

    def in_python(xs, ys):
        return list(map(update, xs, ys))

    xs, ys = ([new.normal(length) for length in (8, 24, 40, 64, 72)] for _ in range(2))
    check(in_python, xs, ys, compiled=compile(lambda xs, ys: foreach_map(update, xs, ys)), launches=1)
    check(in_python, xs, ys, compiled=compile(lambda xs, ys: foreach_map(update, xs, ys)), backward=True)
