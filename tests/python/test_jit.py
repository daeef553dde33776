"""warpweld.jit traces again whenever an old trace would give a wrong answer."""

import collections
import dataclasses
import functools
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import warpweld
from harness import BF16, F64, FLOATS, INTEGERS, assert_same, check, check_calls, counted, name_of
from warpweld import _jit, compat
from warpweld.errors import notify_once


@pytest.fixture
def traces(monkeypatch):
    """The graphs that jit has compiled."""
    graphs = []

    def compile_graph(graph, *rest, stock=_jit.compile_graph, **named):
        graphs.append(graph)
        return stock(graph, *rest, **named)

    monkeypatch.setattr(_jit, "compile_graph", compile_graph)
    return graphs


@pytest.fixture
def quick_traces(monkeypatch):
    """Those graphs, for the tests that make dozens and look only at when. They run in eager."""
    graphs = []
    monkeypatch.setattr(
        _jit, "compile_graph", lambda graph, *rest, **named: graphs.append(graph) or graph.forward
    )
    return graphs


def test_a_second_call_runs_no_python_of_the_function(new):
    def fn(x, y):
        return F.gelu(x + y)

    fast, entered = warpweld.jit(fn), []
    fast(new.normal(4, 9), new.normal(9))
    x, y = new.normal(4, 9), new.normal(9, offset=1)
    with counted(launches=1):
        sys.setprofile(lambda frame, event, _: entered.append(frame.f_code))
        result = fast(x, y)
        sys.setprofile(None)
    assert_same(result, fn(x, y))
    assert fn.__code__ not in entered and not any("_dynamo" in code.co_filename for code in entered)


def test_layouts_dtypes_and_numbers_are_guarded(new):
    def fn(x, y, gain):
        return x * gain + y * gain

    x, y = new.normal(6, 6), new.normal(6, 6)
    tensors = [(x, x), (x, y), (x.t(), y), (x[:3], y[:3]), (x.to(BF16), y)]
    calls = [(*pair, 2) for pair in tensors] + [(x, y, gain) for gain in (2.5, 0.0, -0.0, True)]
    check_calls(fn, calls, compiled=warpweld.jit(fn), exact=True)


def test_arguments_and_results_keep_their_structure(new):
    pair = collections.namedtuple("pair", "low high")

    def fn(bounds, *, named):
        return {"sum": bounds.low + named["x"][0], "rest": (None, 3, [bounds.high * 2])}

    bounds, named = pair(new.normal(5), new.normal(5)), {"x": [new.normal(5)]}
    torch.testing.assert_close(warpweld.jit(fn)(bounds, named=named), fn(bounds, named=named))


def test_gradients_and_grad_mode(new):
    def fn(x, weight):
        return F.layer_norm(x, (33,), weight).tanh()

    fast, args = warpweld.jit(fn), (new.normal(7, 33), new.normal(33))
    check(fn, *args, compiled=fast)
    check(fn, *args, compiled=fast, backward=True)
    with torch.no_grad():
        assert not fast(*(each.requires_grad_() for each in args)).requires_grad


def test_autocast_is_guarded(new, device):
    fast, x = warpweld.jit(lambda x: (x @ x).relu()), new.normal(8, 8)
    assert fast(x).dtype == x.dtype
    with torch.autocast(device, dtype=BF16):
        assert_same(fast(x), (x @ x).relu())


def test_a_module_is_read_anew_on_each_call(new, device):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.SiLU()).to(device, F64)

    model, twin, x = make(), make(), new.normal(9, 6, dtype=F64)
    fast = warpweld.jit(model)
    for step in range(4):
        for each, call in ((model, fast), (twin, twin)):
            each.train(step != 2)
            each[1].weight = nn.Parameter(each[1].weight.detach() + 1)
            call(x).square().sum().backward()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
        torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


def test_a_tensor_in_a_closure_is_read_anew_and_gets_a_gradient(new):
    scale, x = new.normal(5).requires_grad_(), new.normal(5)
    fast = warpweld.jit(lambda x: x * scale)
    fast(x)
    scale.detach().add_(1)
    result = fast(x)
    result.sum().backward()
    assert_same(result.detach(), x * scale.detach())
    assert_same(scale.grad, x)


@pytest.mark.filterwarnings("ignore::warpweld.Notice")
def test_updates_see_an_overlap_that_appears_later(new):
    def fn(written, read):
        written.add_(1)
        return read * 2

    base = new.normal(12)
    calls = [(new.normal(8), new.normal(8)), (base[:8], base[4:])]
    check_calls(fn, calls, compiled=warpweld.jit(fn), fallbacks=True)


def test_it_nests_in_itself_and_in_torch_compile(new):
    inner, x = warpweld.jit(lambda x: x.sin()), new.normal(5)
    for wrap in (warpweld.jit, torch.compile(backend="warpweld", fullgraph=True)):
        with counted(launches=1):
            assert_same(wrap(lambda x: inner(x) + 1)(x), x.sin() + 1)


def test_threads_may_trace_and_call_one_module_at_once(new, device):
    model = nn.LayerNorm(9).to(device).requires_grad_(False)
    fast, inputs = warpweld.jit(model), [new.normal(1 + i % 3, 9) for i in range(12)]
    with ThreadPoolExecutor(4) as pool, counted(launches=len(inputs)):
        results = list(pool.map(fast, inputs))
    torch.testing.assert_close(results, [model(x) for x in inputs])


def test_the_default_device_is_guarded(new):
    fast = warpweld.jit(lambda: torch.ones(3))
    assert not fast().is_meta
    with torch.device("meta"):
        assert fast().is_meta
    with torch.device(new.device), counted():
        assert_same(fast(), new.of([1, 1, 1]))


def test_modes_and_transforms_see_the_operators(new):
    class Cosine(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))

    x, fast = new.normal(4, 4), warpweld.jit(lambda x: torch.sin(x @ x).sum())
    with counted():
        fast(x)
    with Cosine():
        assert_same(fast(x), (x @ x).cos().sum())
    with FlopCounterMode(display=False) as counter:
        fast(x)
    assert counter.get_total_flops() == 2 * 4**3
    assert_same(torch.func.grad(fast)(x), torch.func.grad(fast.__wrapped__)(x))


class Stateful(nn.Module):
    def __init__(self, step, state):
        super().__init__()
        self.step, self.attribute = step, None
        self.register_buffer("buffer", state)

    def forward(self, x):
        return self.step(self, x)


def test_tracing_leaves_no_fake_tensor_in_a_module(new):
    def step(module, x):
        module.attribute = x * 2
        module.buffer += x
        return module.attribute + 1

    x, state = new.whole(3), new.of([0, 0, 0])
    module = Stateful(step, state)
    fast = warpweld.jit(lambda x: module(x))
    with counted():
        assert_same(fast(x) + fast(x), 4 * x + 2)
    assert torch.equal(module.attribute, 2 * x) and module.buffer is state and torch.equal(state, 2 * x)


class Plain:
    pass


def test_stored_tensors_are_stored_on_each_call_with_their_gradients(new):
    plain, totals, last = Plain(), {"sum": new.of([0, 0, 0])}, None

    def step(module, x):
        nonlocal last
        module.attribute, plain.inner.pair, last = x.square().sum(), (x * 2, 7), x
        totals["sum"] += x.detach()
        return x + 1

    module, total = Stateful(step, None), totals["sum"]
    fast, inputs = warpweld.jit(module), [new.whole(3).requires_grad_() for _ in range(3)]
    for i, x in enumerate(inputs):
        if i != 1:
            plain.inner = Plain()
        with counted():
            (fast(x).sum() + module.attribute).backward()
        torch.testing.assert_close((x.grad, plain.inner.pair, last), (1 + 2 * x, (x * 2, 7), x))
    assert totals["sum"] is total and torch.equal(total, sum(inputs))


def test_the_first_call_may_lie_in_a_checkpoint(new):
    def checkpointed(fn):
        return lambda x: checkpoint(fn, x, use_reentrant=False)

    def fn(x):
        return x.sin() * x

    check(checkpointed(fn), new.normal(8), compiled=checkpointed(warpweld.jit(fn)), backward=True)


def test_an_argument_may_also_be_captured(new):
    captured, other = new.whole(4), new.whole(4)
    fast = warpweld.jit(lambda x: x * 2 + captured)
    for x in (captured, other):
        assert_same(fast(x), x * 2 + captured)


def test_the_flag_of_a_module_that_is_never_called_is_guarded(new):
    module, x = nn.Module(), new.whole(4)
    fast = warpweld.jit(lambda x: x * 2 if module.training else x * 3)
    assert_same(fast(x), x * 2)
    module.eval()
    assert_same(fast(x), x * 3)


@dataclasses.dataclass(frozen=True)
class Frozen:
    gain: object


@pytest.mark.parametrize(
    "values", [(Frozen(2.0), Frozen(2)), (numpy.float64(0), numpy.float64(-0.0))], ids=["field", "zero"]
)
def test_arguments_that_only_compare_equal_have_their_own_traces(new, values):
    def fn(x, value):
        return (product := x * getattr(value, "gain", value)), 1 / product

    calls = [(new.integers(1, 9, 4), value) for value in values]
    check_calls(fn, calls, compiled=warpweld.jit(fn))


def test_the_attributes_that_are_read_of_an_argument_are_read_anew(new, traces):
    fast = warpweld.jit(lambda x, given: x * given.gain + given.frozen.gain.bias)
    x, given, inner = new.whole(4), Plain(), Plain()
    given.frozen = Frozen(inner)
    for step, gain in enumerate((2, 3, 2)):
        given.gain, inner.bias, given.unread = gain, new.whole(4), step
        assert_same(fast(x, given), x * gain + inner.bias)
    assert len(traces) == 2


def test_a_call_reads_what_another_kind_of_call_has_stored(new):
    class Cached(nn.Module):
        def forward(self, x, fills):
            if fills:
                self.cache = x * 2, x + 1
                return -x
            return x + self.cache[0] * self.cache[1]

    fast, eager = warpweld.jit(Cached()), Cached()
    with counted():
        for fills in (True, False) * 3:
            x = new.whole(3)
            assert_same(fast(x, fills), eager(x, fills))


def test_a_captured_tensor_may_be_replaced(new):
    scale = kept = new.whole(3)
    bound = functools.partial(torch.add, other=kept)

    def fn(x):
        return bound(x * scale)

    fast, x = warpweld.jit(fn), new.whole(3)
    with counted():
        for _ in range(3):
            assert_same(fast(x), fn(x))
            scale = new.whole(3)


def test_an_argument_may_refer_to_itself(new):
    class Node:
        def __init__(self):
            self.factor, self.ring = 2, [self]

        def __eq__(self, other):
            return self.factor == other.factor

        def __hash__(self):
            return self.factor

    x = new.whole(3)
    with counted():
        assert_same(warpweld.jit(lambda x, node: x * node.factor)(x, Node()), x * 2)


# When it traces


CALLS = 0


def test_counters_and_changing_numbers_stop_the_tracing_soon(new, traces):
    def step(module, x):
        global CALLS
        CALLS, module.attribute = CALLS + 1, module.attribute + 1
        return x * module.attribute * module.rate

    module, x, before = Stateful(step, None), new.whole(4), CALLS
    fast, module.attribute = warpweld.jit(module), 0
    for count in range(1, 13):
        module.rate = count + 0.5
        with counted(launches=1):
            assert_same(fast(x), x * count * module.rate)
    assert before + 12 == CALLS and len(traces) <= 5


def test_a_number_in_a_class_that_is_not_read_may_change(new, traces):
    class Scale:
        steps = 0

        def __call__(self, x):
            return x * 2

    fast, x = warpweld.jit(Scale()), new.whole(4)
    for Scale.steps in range(3):
        with counted(launches=1):
            assert_same(fast(x), x * 2)
    assert len(traces) == 1


def test_a_function_that_keeps_a_log_goes_on_in_kernels(new, traces):
    log, x = [], new.whole(4)

    @warpweld.jit
    def fast(x):
        log.append(len(x))
        return x * 2

    notify_once.cache_clear()
    with pytest.warns(warpweld.Notice, match="cannot make one graph of fast"), counted(launches=12):
        results = [fast(x) for _ in range(12)]
    assert log == [4] * 12 and len(traces) <= 5 and torch.equal(results[-1], x * 2)


def test_a_function_that_spoils_every_trace_ends_in_eager(new, quick_traces, monkeypatch):
    monkeypatch.setattr("warpweld.compat.frames._MOST_VERSIONS", 3)
    state, x = Plain(), new.whole(4)
    state.text = ""

    @warpweld.jit
    def fast(x):
        state.text += "."
        return x * len(state.text)

    for count in range(1, 21):
        assert_same(fast(x), x * count)
    assert len(quick_traces) == _jit._MOST_SPOILED_TRACES + 3


def test_a_first_call_that_breaks_the_graph_does_not_settle_it(new, traces):
    state, x = Plain(), new.whole(4)

    @warpweld.jit
    def fast(x):
        if not hasattr(state, "gain"):
            state.gain = int(numpy.ones(2).sum())
        return x * state.gain

    fast(x), fast(x)
    torch.compiler.reset()
    traces.clear()
    with counted(launches=1):
        assert_same(fast(x), x * 2)
    assert not traces


def doubles(x):
    return x * 2


def doubles_in_pieces(x):
    y = x + 1
    print(end="")
    return y * 2


@pytest.mark.parametrize("fn", [doubles, doubles_in_pieces], ids=name_of)
def test_it_neither_disturbs_torch_compile_nor_is_disturbed(new, quick_traces, fn):
    theirs = []
    compiled = torch.compile(fn, backend=lambda graph, _: theirs.append(graph) or graph.forward)
    fast = warpweld.jit(fn)
    dtypes = (*FLOATS, *INTEGERS)
    assert len(dtypes) > torch._dynamo.config.recompile_limit
    for size, dtype in enumerate(dtypes, 2):
        before = len(quick_traces)
        fast(new.whole(size, dtype=dtype))
        assert len(quick_traces) > before
        if size in (2, len(dtypes)):
            theirs.clear()
            compiled(new.whole(2, dtype=dtype))
            assert theirs and not any(map(compat.is_symbolic, compat.example_tensors(theirs[0])))


def test_objects_that_share_code_keep_their_traces_through_a_reset(new, quick_traces):
    def scaling(gain):
        return warpweld.jit(lambda x: x * gain)

    functions, x, names = [scaling(gain) for gain in range(10)], new.whole(4), set(globals())
    for _ in range(2):
        assert all(torch.equal(fast(x), x * gain) for gain, fast in enumerate(functions))
        torch.compiler.reset()
    assert len(quick_traces) == 10 and set(globals()) == names


def test_no_object_passes_for_a_dead_one_at_its_address(new, quick_traces):
    fast, x = warpweld.jit(lambda x, holder: x * holder[0].gain()), new.whole(4)
    for gain in range(4):
        assert_same(fast(x, [eval(f"type('Class', (), dict(gain=lambda: {gain}))")]), x * gain)
        gc.collect()


def test_it_keeps_no_argument_alive_and_lets_its_module_go(new):
    module, x = nn.LayerNorm(4, device=new.device), new.whole(4)
    fast = warpweld.jit(module)
    fast(x)
    argument, weight = weakref.ref(x), weakref.ref(module.weight)
    del x
    gc.collect()
    assert argument() is None
    del fast, module
    gc.collect()
    assert weight() is None


def test_pieces_nest_in_each_other_and_in_torch_compile(new):
    inner, x = warpweld.jit(doubles_in_pieces), new.whole(4)
    for wrap in (warpweld.jit, torch.compile(backend="warpweld")):
        with counted():
            assert_same(wrap(lambda x: inner(x) + 1)(x), 2 * x + 3)


def test_export_traces_through_it(new):
    fast, x = warpweld.jit(doubles), new.whole(4)
    module = Stateful(lambda module, x: fast(x), None)
    assert_same(torch.export.export(module, (x,)).module()(x + 1), 2 * x + 2)


def test_a_mistake_raises_eagers_error_and_spoils_no_later_call(new):
    state, x = Plain(), new.whole(4)
    fast = warpweld.jit(lambda x: x + state.bias)
    state.bias = new.whole(3)
    for _ in range(3):
        with pytest.raises(RuntimeError, match=r"^The size of tensor a \(4\) must match"):
            fast(x)
    state.bias = x * 2
    with counted(launches=1):
        assert_same(fast(x), x * 3)
