"""What goes wrong around a call, or inside the compiler, leaves a right answer or a clear error."""

import ctypes
import gc
import math
import re
import runpy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import warpweld
from attention_harness import operands, relative_error, results_and_gradients
from harness import BF16, F16, assert_same, check, compile, counted, run_python, twins
from warpweld._testing import overrides
from warpweld.frontend import decompositions, faults, passes, placement, translate

# Faults of the compiler's


def two_segments(x, w):
    return (x * 2).sum(1), (x @ w).relu()


@pytest.fixture
def warned():
    """The warnings of faults so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", warpweld.FaultWarning)
        yield lambda: [str(each.message) for each in caught if each.category is warpweld.FaultWarning]


def run_saved_script(message):
    runpy.run_path(re.search(r"report it with (.*\.py), which", message)[1], run_name="__main__")


@pytest.mark.parametrize("make", [compile, warpweld.jit], ids=["compile", "jit"])
def test_a_segment_that_does_not_compile_runs_in_aten_with_one_warning(new, warned, make):
    args = new.whole(9, 40), new.whole(40, 8)
    with overrides(broken_scheduler="reduction"):
        fast = make(two_segments)
        for _ in range(2):
            check(two_segments, *args, compiled=fast, launches=1, fallbacks=2)
    (message,) = warned()
    assert "broken on purpose" in message
    with pytest.raises(warpweld.InternalError, match="broken on purpose"):
        run_saved_script(message)


def test_a_fault_is_an_error_under_strict(new):
    with overrides(broken_scheduler="pointwise"), counted(launches=0):
        fast = compile(lambda x: x + 1, strict=True)
        with pytest.raises(warpweld.InternalError, match=r"broken on purpose.*report it with"):
            fast(new.normal(5))


def test_explain_lists_what_a_fault_leaves_to_aten(new, warned):
    with overrides(broken_scheduler="reduction"):
        report = warpweld.explain(two_segments, new.whole(9, 40), new.whole(40, 8))
    assert [kernel.scheduler for kernel in report.kernels] == ["pointwise"]
    assert [each.reason for each in report.fallbacks] == [translate.AT_FAULT] * 2 and len(warned()) == 1


def test_a_fault_in_a_backward_pass_with_dynamic_sizes(new, warned):
    with overrides(broken_scheduler="reduction"):
        check(
            lambda x, b: x * b, new.whole(50, 24), new.whole(24), backward=True, dynamic=True, fallbacks=True
        )
    (message,) = warned()
    with pytest.raises(warpweld.InternalError, match="broken on purpose"):
        run_saved_script(message)


def test_a_fault_repeats_no_update_and_loses_no_constant(new, warned):
    def fn(x, y):
        return x.add_(1).sum(), y.mul_(torch.tensor([1.0, 2.0, 3.0], device=y.device))

    with overrides(broken_scheduler="pointwise"):
        check(fn, new.whole(70), new.whole(4, 3), exact=True, launches=None, fallbacks=True)
    assert len(warned()) == 1


def test_a_fault_in_attention_runs_the_users_own_code(new, warned):
    with overrides(broken_scheduler="attention"):
        args = [new.normal(1, 1, 16, 64, dtype=BF16) for _ in range(3)]
        check(
            lambda *qkv: F.scaled_dot_product_attention(*qkv),
            *args,
            backward=True,
            launches=0,
            fallbacks=True,
        )
    assert len(warned()) == 1


def with_dropout(rate):
    def attention(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias, rate, enable_gqa=True)

    return attention


@pytest.mark.parametrize(
    "fn",
    [
        with_dropout(0.3),
        pytest.param(with_dropout(0.7), marks=pytest.mark.thorough),
        pytest.param(
            lambda *args: checkpoint(with_dropout(0.5), *args, use_reentrant=False),
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_fault_in_attentions_backward_pass_leaves_it_to_aten(new, warned, break_backward, fn):
    """The kernels' gradients are the reference, since only they drop the same weights."""
    args = *operands(new, 20, 40, key_heads=1), new.normal(20, 40, dtype=F16)
    args[3][7] = -math.inf

    def run(**counts):
        torch.manual_seed(0)
        with counted(**counts):
            return results_and_gradients(compile(fn), twins(args), backward=True)

    wanted = run()
    break_backward()
    assert max(map(relative_error, run(fallbacks=True), wanted)) < 2e-3
    assert len(warned()) == 1


def test_a_fault_under_compiled_autograd(new, warned, monkeypatch):
    x = new.normal(9).requires_grad_()
    loss = x.sin().sum()
    monkeypatch.setattr(faults, "translate", lambda *args: [][0])
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="warpweld")):
        loss.backward()
    assert_same(x.grad, x.detach().cos())
    assert warned()


def test_a_lowering_that_raises_costs_only_its_operator(new, warned, monkeypatch):
    def lowering_of(target, known=translate.lowering_of):
        return (lambda *args: 1 // 0) if target is torch.ops.aten.cos.default else known(target)

    monkeypatch.setattr(translate, "lowering_of", lowering_of)
    check(lambda x: (x * 2).cos() + 1, new.normal(33), launches=2, fallbacks=1)
    (message,) = warned()
    with pytest.raises(ZeroDivisionError):
        run_saved_script(message)


def test_a_fault_in_no_segment_costs_the_graph(new, warned, monkeypatch):
    monkeypatch.setattr(faults, "translate", lambda *args: [][0])
    check(lambda x: x.sin().sum(), new.normal(33), backward=True, launches=0, fallbacks=True)
    assert warned()


# Faults while tracing


@pytest.fixture
def break_cosine(monkeypatch):
    """Its decomposition raises, which PyTorch alone never calls."""
    broken = decompositions.decompositions() | {torch.ops.aten.cos.default: lambda x: [][0]}
    monkeypatch.setattr(passes, "decompositions", lambda: broken)
    monkeypatch.setattr(passes, "_cache_tag", lambda *args: None)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_fault_in_tracing_runs_the_users_own_code(new, warned, break_cosine, monkeypatch, dynamic):
    def fn(x):
        return (x * x.shape[0]).cos().sum(1)

    check(fn, new.normal(5, 7), dynamic=dynamic, backward=True, launches=0, fallbacks=True)
    (message,) = warned()
    monkeypatch.setattr("sys.argv", ["fault.py"])
    with (
        torch._dynamo.config.patch(assume_static_by_default=True),
        pytest.raises(RuntimeError, match=r"FaultWarning.*IndexError"),
    ):
        run_saved_script(message)


def test_a_fault_in_tracing_a_graph_with_subgraphs_is_described(new, warned, break_cosine):
    check(
        lambda x: checkpoint(torch.cos, x * 2, use_reentrant=False), new.normal(5), launches=0, fallbacks=True
    )
    text = Path(re.search(r"report it with (.*), which describes", *warned())[1]).read_text()
    assert "IndexError" in text and "torch.cos" in text


def test_a_fault_in_tracing_is_an_error_under_strict(new, break_cosine):
    with pytest.raises(warpweld.InternalError, match=r"IndexError.*report it with"):
        compile(lambda x: x.cos(), strict=True)(new.normal(5))


def test_explain_lists_a_graph_that_was_not_traced(new, warned, break_cosine):
    report = warpweld.explain(lambda x: x.cos() + 1, new.normal(5))
    assert [(each.op, each.reason) for each in report.fallbacks] == [
        ("cos", translate.AT_FAULT),
        ("add", translate.AT_FAULT),
    ]
    assert __file__ in report.fallbacks[0].location and len(warned()) == 1


@pytest.mark.parametrize("step", ["trace.read", "saving.choose_saved", "seeds.merge_seeds"])
def test_a_fault_at_any_step_of_tracing_falls_back(new, warned, monkeypatch, step):
    monkeypatch.setattr(f"warpweld.frontend.passes.{step}", lambda *args: [][0])
    monkeypatch.setattr(passes, "_cache_tag", lambda *args: None)
    check(lambda x: x.sin() * 2, new.normal(5), backward=True, launches=0, fallbacks=2)
    assert len(warned()) == 1


def test_the_programs_own_error_comes_as_in_eager_and_is_no_fault(new):
    with pytest.warns(warpweld.Notice, match="PyTorch cannot trace it"):
        result = compile(lambda x: x.exp().mul_(2))(new.normal(5).requires_grad_())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


# Limits


@pytest.mark.parametrize(("rank", "fallbacks"), [(48, 0), (49, 1)])
def test_a_tensor_past_the_limit_of_axes_falls_back(new, rank, fallbacks):
    x = new.whole(3, *[1] * (rank - 2), 5)
    check(lambda x, y: (x + 1, y + 1), x, new.whole(7), exact=True, fallbacks=fallbacks)


def test_a_graph_past_the_limit_of_values_runs_in_aten(new, monkeypatch):
    monkeypatch.setattr(placement, "MOST_VALUES", 2)
    with pytest.warns(warpweld.Notice, match="more than 2 values"):
        check(lambda x: x * 2 + 1, new.whole(7), launches=0, fallbacks=2)


@pytest.mark.host
def test_operands_past_the_room_for_parameters_are_split_among_kernels():
    report = warpweld.explain(lambda xs: sum(xs), [torch.empty(8, device="meta") for _ in range(200)])
    assert len(report.kernels) > 1 and not report.fallbacks
    assert max(kernel.ptx.count("\t.param") for kernel in report.kernels) <= 160


@pytest.mark.host
def test_a_grid_past_the_drivers_limit_falls_back(warned):
    report = warpweld.explain(torch.neg, torch.empty(1 << 44, device="meta"))
    assert not report.kernels and len(report.fallbacks) == 1 and "can hold none" in warned()[0]


# Faults around a call


def test_many_threads_call_one_function_from_its_first_call_on(new):
    fast = warpweld.jit(lambda x: (x * 3).sum(1))
    inputs = [new.whole(5, 300, offset=thread % 4) for thread in range(8)]
    with counted(launches=80), ThreadPoolExecutor(8) as pool:
        results = list(pool.map(fast, inputs * 10))
    for got, x in zip(results, inputs * 10, strict=True):
        assert_same(got, (x * 3).sum(1), exact=True)


def test_a_call_that_runs_out_of_memory_spoils_no_later_one(new):
    fast = compile(lambda x: (x + 1).contiguous(), dynamic=True)
    one = new.whole(1, 1)
    fast(one.expand(3, 5))
    with pytest.raises(RuntimeError, match=r"out of memory|allocate memory"):
        fast(one.expand(1 << 20, 1 << 19))
    with counted():
        assert fast(one.expand(3, 5)).eq(one + 1).all()


@pytest.mark.host
def test_forked_children_compile_and_ctrl_c_stops_a_compile(tmp_path):
    script = """
        import os, signal, threading, time, torch, warpweld

        def add(n):
            return torch.equal(warpweld.jit(lambda x: x + n)(torch.ones(n)), torch.ones(n) + n)

        def in_child(n):
            if not os.fork():
                os._exit(0 if add(n) and warpweld.stats().launches else 1)
            return os.wait()[1]

        warpweld.jit
        print(in_child(3), add(4), in_child(5))

        def interrupt(before=warpweld.stats().compiles):
            while warpweld.stats().compiles == before:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        fast, inputs = warpweld.jit(lambda xs: [x.sum() for x in xs]), [torch.ones(9 + i) for i in range(12)]
        threading.Thread(target=interrupt).start()
        try:
            fast(inputs)
        except KeyboardInterrupt:
            print("interrupted early:", warpweld.stats().compiles < 12)
        print([int(total) for total in fast(inputs)] == list(range(9, 21)))
    """
    done = run_python(script, WARPWELD_CACHE_DIR=str(tmp_path), WARPWELD_JOBS="1")
    assert done.stdout == "0 True 0\ninterrupted early: True\nTrue\n", done.stderr


class _MallocInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h")
    )


def memory_in_use(device):
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    heap = mallinfo2()
    used = {"heap bytes": heap.used + heap.mapped, "Python blocks": sys.getallocatedblocks()}
    return used | ({"GPU bytes": torch.cuda.memory_reserved()} if device == "cuda" else {})


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("calls", [5_000, pytest.param(1_000_000, marks=pytest.mark.thorough)])
def test_calls_leave_no_memory_behind(new, device, calls):
    fast = warpweld.jit(lambda x, w: (x @ w).sum(1)[1:])
    args = new.whole(4, 8), new.whole(8, 8)
    for _ in range(100):
        fast(*args)
    before = memory_in_use(device)
    with counted(launches=calls):
        for _ in range(calls):
            fast(*args)
    growth = {name: used - before[name] for name, used in memory_in_use(device).items()}
    # A leak takes a block, of 32 bytes or more, in each call.
    assert growth.pop("Python blocks") < 1000 and max(growth.values()) < 50_000, growth
