"""Tile kernels inside functions that PyTorch traces."""

import copy
import functools
from collections import UserDict

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import warpweld
from harness import assert_same, counted
from warpweld import tile as T

pytestmark = pytest.mark.filterwarnings("ignore::warpweld.OverlapWarning")

n = T.dynamic("n")


@T.jit(out_idx=-1)
def scaling(block, dtype=T.float32, size=n, hints=None):
    @T.prim_func
    def kernel(x: T.Tensor((size,), dtype), by: T.float32, plus: T.int32, y: T.Tensor((size + 1,), dtype)):
        with T.Kernel(T.ceildiv(size + 1, block), threads=32) as b:
            for i in T.Parallel(block, **(hints or {})):
                y[b * block + i] = x[b * block + i] * by + plus

    return kernel


@T.prim_func
def counting(x: T.Tensor((n,), "float32"), last: T.Tensor((1,), "float32"), y: T.Tensor((n,), "float32")):
    with T.Kernel(1, threads=32):
        for i in T.serial(n):
            y[i] = x[i] + 1
        last[0] = y[n - 1]


@T.jit
def transposed(x, block=32, hints=None):
    rows, columns = T.dynamic("rows"), T.const("columns")
    x: T.Tensor((rows, columns), "float32")
    y = T.empty((columns, rows), "float32")
    with T.Kernel(1, threads=block):
        for i, j in T.Parallel(rows, columns, **(hints or {})):
            y[j, i] = x[i, j]
    return y


scale, count = scaling(64), T.compile(counting, out_idx=1)


@pytest.fixture(params=["warpweld", "jit", pytest.param("inductor", marks=pytest.mark.thorough)])
def compile(request):
    if request.param == "jit":
        return lambda fn, dynamic=None: warpweld.jit(fn)
    return lambda fn, dynamic=None: torch.compile(fn, backend=request.param, fullgraph=True, dynamic=dynamic)


def check(compiled, fn, *args):
    ours, theirs = ([each.clone() for each in args] for _ in range(2))
    with counted():
        got = compiled(*ours)
    for mine, reference in zip([got, *ours], [fn(*theirs), *theirs], strict=True):
        assert_same(mine, reference)


def test_outputs_flow_into_the_graph_at_any_size(new, compile):
    def fn(x):
        return scale(x + 1, 2.0, plus=x.shape[0]).relu()

    compiled = compile(fn, dynamic=True)
    for size in (10, 77):
        check(compiled, fn, new.normal(size))


def test_writes_reach_arguments_and_temporaries(new, compile):
    def fn(x, y):
        before, temporary = y * 2, torch.empty_like(x)
        count(x, temporary)
        return before + count(temporary, y) + y

    check(compile(fn), fn, new.normal(9), new.normal(9))


def test_overlapping_views_stay_one_memory(new, compile):
    def fn(x):
        memory = x * 2
        return count(memory[:-1], memory[1:]) + count(x[:-2], x[2:]) + memory

    check(compile(fn), fn, new.whole(12))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "test", [test_writes_reach_arguments_and_temporaries, test_overlapping_views_stay_one_memory]
)
def test_inductor_keeps_writes_on_a_gpu(new, test):
    test(new, functools.partial(torch.compile, fullgraph=True))


@pytest.mark.thorough
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_of_every_kind_are_written_where_they_lie(new, compile, mode):
    def fn(x, y):
        part, same, halves = x * 2, x + 1, (x - 1).view(2, -1)
        count(y[:-2], part[2:])
        count(same, same)
        count(part[:4], halves[1, 1:5].detach())
        count(halves[0], halves[1])
        count(y[1:-1], y[2:])
        return part + same + halves.flatten()

    compiled = compile(fn, dynamic=True)
    with mode():
        for size, offset in ((12, 2), (20, 0), (20, 3)):
            x, ours = new.whole(size), new.whole(size, offset=offset)
            theirs = ours.clone()
            assert_same(compiled(x, ours), fn(x, theirs))
            assert_same(ours, theirs)


def test_kernels_may_be_made_inside_the_function(new, compile):
    def fn(x):
        return scaling(x.shape[0] * 8, T.float32, size=n, hints={"coalesced_width": 4})(
            transposed(x).flatten(), 0.5, 1
        )

    compiled = compile(fn)
    for shape in ((4, 3), (8, 3)):
        check(compiled, fn, new.normal(*shape))


def test_a_module_may_hold_kernels_and_pass_them_its_parameters(new, compile):
    class Module(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.make, self.kernel = scaling, scale
            self.weight = torch.nn.Parameter(new.normal(5))

        def forward(self, x):
            return self.kernel(self.weight, 2.0, 0) + self.make(64)(x, 1.0, 3)

    module = copy.deepcopy(Module())
    check(compile(module), module, new.normal(5))


def test_a_function_of_tensors_is_traced_again_only_for_a_new_constant(new):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: transposed(x), backend=backend, fullgraph=True, dynamic=True)
    for shape in ((4, 3), (5, 3), (6, 3), (6, 2)):
        x = new.normal(*shape)
        assert_same(compiled(x), x.T.contiguous())
    assert len(graphs) == 2


@pytest.mark.thorough
def test_what_dynamo_cannot_take_as_constants_only_breaks_the_graph(new):
    def fn(x):
        @T.prim_func
        def local(x: T.Tensor((4, 3), "float32")):
            with T.Kernel(1):
                x[0, 0] = 9

        T.compile(local)(x)
        return scaling(32, hints=UserDict())(transposed(x + 1, hints=UserDict()).flatten(), 2.0, 0) + 1

    check(torch.compile(fn, backend="warpweld"), fn, new.normal(4, 3))


def test_an_autograd_function_may_use_kernels_both_ways(new, compile):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scale(x, 3.0, 0)

        @staticmethod
        def backward(ctx, gradient):
            return scale(gradient[:-1].contiguous(), 3.0, 0)[:-1]

    x = new.normal(6).requires_grad_()
    compile(lambda x: Triple.apply(x).square().sum())(x).backward()
    assert_same(x.grad, 18 * x.detach())


def test_overlap_that_the_trace_did_not_see_is_still_honoured(new):
    compiled = torch.compile(lambda x, y: count(x, y), backend="warpweld", fullgraph=True)
    compiled(new.normal(7), new.normal(7))
    memory = torch.zeros(8, device=new.device)
    assert compiled(memory[:-1], memory[1:]).item() == 7


def test_any_tracer_sees_a_kernel_and_a_kernel_may_itself_be_compiled(new):
    x, y = new.normal(7), new.normal(7)
    traced = make_fx(lambda x: scale(x, 2.0, 1))(x)
    assert_same(traced(y), scale(y, 2.0, 1))
    assert_same(torch.compile(scale, backend="warpweld", fullgraph=True)(y, 2.0, 1), traced(y))


def test_a_tile_kernel_is_no_fallback(new):
    def fn(x, y):
        return count(scale(x, 1.0, 0), y)

    x, y = new.normal(7), new.normal(8)
    assert not warpweld.explain(fn, x, y).fallbacks
    check(torch.compile(fn, backend="warpweld", fullgraph=True, options={"strict": True}), fn, x, y)


def test_the_core_launches_a_graphs_tile_kernels_without_python(new, monkeypatch):
    def fn(x, y):
        return count(scale(x + 1, 2.0, x.shape[0]), y) + count(y[:-2], y[2:])

    compiled = torch.compile(fn, backend="warpweld", fullgraph=True, dynamic=True)
    for size in (7, 30):
        x, y = new.whole(size), new.whole(size + 1)
        wanted = fn(x, theirs := y.clone())
        with monkeypatch.context() as patch, counted():
            patch.delattr("warpweld.tile.launcher.Launcher.run")
            assert_same(compiled(x, y), wanted)
        assert_same(y, theirs)


def test_overwriting_a_saved_tensor_stops_the_backward_pass(new):
    @T.jit
    def clearing():
        @T.prim_func
        def kernel(source: T.Tensor[(n,), "float"], target: T.Tensor[(n,), "float"]):
            with T.Kernel(n, threads=32) as i:
                target[i] = source[i] * 0

        return kernel

    weight, x = new.normal(8).requires_grad_(), new.normal(8)
    loss = (weight * x).sum()
    clearing()(x, new.normal(8))
    loss.backward(retain_graph=True)
    clearing()(new.normal(8), x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
